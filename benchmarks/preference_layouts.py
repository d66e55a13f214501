"""Every loss on pairs, on a dense, a windowed and a hybrid model, in each layout. The tests run a fifth of these."""

import itertools
import runpy
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))


def main():
    runpy.run_path(str(TESTS / "conftest.py"))
    test = runpy.run_path(str(TESTS / "trainer/objectives/test_preference.py"))
    for case in itertools.product(test["LOSSES"], ("llama", "mistral", "nemotron_h"), test["LAYOUTS"]):
        with tempfile.TemporaryDirectory() as folder:
            test["compare"](Path(folder), *case)
        print(*case, "matches stock", flush=True)


if __name__ == "__main__":
    main()
