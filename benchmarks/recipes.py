"""Converts the example recipes of axolotl and LLaMA-Factory, and checks that no key of theirs is lost in silence.

    python benchmarks/recipes.py AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT

It uses only the command's exit code, its printed report and the manifest, and reads the recipes with plain PyYAML:

- every key of the recipe, and of the dataset_info.json entries that it names, must be in the report;
- a key that is planted in any mapping of a converted recipe must stop the conversion, or reach the manifest;
- changing a value that is reported as carried over must change the spec, or stop the conversion;
- removing all keys that are reported as not needed must leave the spec as it is.
"""

import argparse
import io
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest
from finetune_cli.init import init

GPUS = 16
"""The number of GPUs for every recipe, which each degree of parallelism in them divides."""
CARRIED, NOT_NEEDED, BLOCKING = "Carried over:", "Not needed:", "Not expressible:"
PLANTED = "planted_key"
KeyPath = tuple[Any, ...]


class Outcome(NamedTuple):
    spec: Any
    """The validated spec, or None if the command refused the recipe."""
    report: dict[str, tuple[str, str]]
    """The heading and the explanation of each key."""
    error: str = ""


def convert(recipe: Path, scratch: Path) -> Outcome:
    manifest, printed, error = scratch / "job.yaml", io.StringIO(), ""
    manifest.unlink(missing_ok=True)
    try:
        with redirect_stdout(printed), redirect_stderr(io.StringIO()):
            init(name="job", file=manifest, recipe=recipe, gpus=GPUS)
    except JobError as refusal:
        error = refusal.message
    assert manifest.exists() != bool(error), recipe
    report, heading = {}, ""
    for line in printed.getvalue().splitlines():
        if line.startswith(" "):
            report[line.split()[0].removesuffix(":")] = heading, line.rpartition("  # ")[2]
        else:
            heading = line
    return Outcome(None if error else load_manifest(manifest).spec, report, error)


def walk(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from walk(inner, (*path, key))
    elif isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
        for index, inner in enumerate(value):
            yield from walk(inner, (*path, index))


def leaves(values: Any) -> dict[str, KeyPath]:
    paths = [path for path, inner in walk(values) if len(list(walk(inner))) == 1]
    return {"".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path)[1:]: path for path in paths}


def at(values: Any, path: KeyPath) -> Any:
    return at(values[path[0]], path[1:]) if path else values


def changed(value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 2 if value else 1
    return [*value, "embed_other"] if isinstance(value, list) else f"{value}1"


def faults(values: dict[str, Any], outcome: Outcome, checkout: Path, scratch: Path) -> Iterator[str]:
    def converted(edited: Any) -> Outcome:
        (scratch / "recipe.json").write_text(json.dumps(edited))
        return convert(scratch / "recipe.json", scratch)

    keys = leaves(values)
    expected = list(keys)
    if values.get("dataset") and "dataset_dir" not in values:
        index = json.loads((checkout / "data/dataset_info.json").read_text())
        names = [name.strip() for name in values["dataset"].split(",")]
        expected += [f"dataset_info.json:{key}" for name in index.keys() & names for key in leaves({name: index[name]})]
    yield from (f"{key} is not reported" for key in expected if key not in outcome.report)
    if outcome.spec is None:
        return
    for path in [path for path, inner in walk(values) if isinstance(inner, dict)]:
        edited = deepcopy(values)
        at(edited, path)[PLANTED] = 1
        result = converted(edited)
        is_reported = any(key.endswith(PLANTED) for key in result.report)
        if not is_reported or result.spec == outcome.spec:
            yield f"a key planted in {path} is lost"
    stripped = deepcopy(values)
    for key, path in keys.items():
        heading, value = outcome.report.get(key, ("", ""))[0], at(values, path)
        if heading == NOT_NEEDED:
            del at(stripped, path[:-1])[path[-1]]
        elif value is not None:
            edited = deepcopy(values)
            at(edited, path[:-1])[path[-1]] = changed(value)
            if converted(edited).spec == outcome.spec:
                yield f"{key} is said to be carried over, but its value has no effect"
    if converted(stripped).spec != outcome.spec:
        yield "a key is said to be not needed, but has an effect"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="*", type=Path, help="The folders that hold each project's examples/.")
    parser.add_argument("--list", action="store_true", help="Also print each recipe with what blocks it.")
    arguments = parser.parse_args()
    if not arguments.checkouts:
        print("Skipped: pass the paths of a checkout of axolotl and of LLaMA-Factory.")
        return 0
    blocked, alone, found, total = Counter[str](), Counter[str](), [], 0
    for checkout in map(Path.resolve, arguments.checkouts):
        counts = Counter[str]()
        with tempfile.TemporaryDirectory() as scratch, chdir(checkout):
            for recipe in sorted(Path("examples").rglob("*.y*ml")):
                values = yaml.safe_load(recipe.read_text())
                if "base_model" not in values and not {"model_name_or_path", "dataset"} <= values.keys():
                    counts["other files"] += 1
                    continue
                outcome = convert(recipe, Path(scratch))
                counts.update({"recipes": 1, "converted": outcome.spec is not None, "keys": len(leaves(values))})
                found += [f"{recipe}: {fault}" for fault in faults(values, outcome, checkout, Path(scratch))]
                causes = {cause(key) for key, (heading, _) in outcome.report.items() if heading == BLOCKING}
                causes = causes or set(filter(None, [outcome.error]))
                blocked.update(causes)
                alone.update(causes if len(causes) == 1 else ())
                if arguments.list:
                    print(recipe, *sorted(causes))
        total += counts["converted"]
        print(f"{checkout.name}: {', '.join(f'{count:,} {name}' for name, count in counts.most_common())}")
    print(f"\n{'Blocking key':48}{'Recipes':>8}{'Only cause':>12}")
    for name, count in blocked.most_common():
        print(f"{name:48}{count:8}{alone[name]:12}")
    print(f"\n{total} converted, and {len(found)} keys lost or sorted wrongly.", *found, sep="\n")
    return int(bool(found))


def cause(key: str) -> str:
    """Counts a section's keys as one, except in the description of a dataset."""
    key = re.sub(r"\[\d+]", "[]", re.sub(r"^dataset_info\.json:[^.]+", "dataset_info[]", key))
    return key if "[]." in key and not key.startswith("pretraining") else re.split(r"[.\[]", key)[0]


if __name__ == "__main__":
    sys.exit(main())
