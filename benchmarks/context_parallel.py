"""Each rank's activation memory and attention work on one long document, without and with context parallelism."""

import argparse
import ctypes
import os
import re
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from finetune_trainer.checks import kernel_choice as choice
from support.engines import Case
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.stock import random_rows

SHAPE = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8, "num_attention_heads": 4}
M_MMAP_THRESHOLD = -3


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case):
    """The peak of the second step above the memory at rest, and the query-key pairs that this rank attends to."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 * 1024)  # So that a freed tensor leaves the process at once.
    pairs, kernel = [], choice.ADAPTERS["sdpa"]

    def counted(q, k, v, segments, scoring):
        pairs.append(segments.attention_area())
        return kernel(q, k, v, segments, scoring)

    choice.ADAPTERS["sdpa"] = counted
    trainer = case.trainer()
    trainer.step(1)
    pairs.clear()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    at_rest = resident_megabytes("VmRSS")
    trainer.step(2)
    return resident_megabytes("VmHWM") - at_rest, sum(pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4095)
    tokens = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as name:
        folder = save_tiny_model(Path(name), max_position_embeddings=tokens, **SHAPE)
        alone = None
        for ranks in (1, 2, 4):
            case = Case(folder, random_rows([tokens]), {"training": {"epochs": 2}}, {"contextParallel": ranks})
            memory, pairs = zip(*run_ranks(ranks, measure, case), strict=True)
            alone = alone or max(memory)
            print(
                f"CP {ranks}: {max(memory):.0f} MB on the fullest rank, {max(memory) / alone:.0%} of CP 1; "
                f"attention work differs by {max(pairs) / min(pairs) - 1:.1%} across ranks"
            )


if __name__ == "__main__":
    main()
