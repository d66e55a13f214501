"""Fine-tunes SmolLM2-135M-Instruct in bf16 and in emulated FP8 on the CPU, and compares the two loss curves.

The layers in FP8 are those that a job chooses in a large model, although it would leave layers this narrow in bf16.
"""

import argparse
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from workloads import BATCH, download_model, rows_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from finetune_trainer.model.transforms import fp8 as transforms_fp8
from support import ranks
from support.engines import Case

HELD_OUT_STEPS = 4
METHODS = {"full": {"training": {"learningRate": 1e-4}}, "lora": {"lora": {}, "training": {"learningRate": 1e-3}}}


def curve(case):
    with mock.patch.object(transforms_fp8, "_LEAST_WIDTH", 0):
        trainer = case.trainer()
    assert ("fp8" in trainer.engine.runtime.fused_layers) == (case.plan["precision"] == "fp8")
    steps = trainer.source.total_steps
    return np.array([trainer.step(step).loss for step in range(1, steps + 1)]), trainer.evaluate(steps).loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with question and answer, such as GSM8K; else random words")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    ranks.DEADLINE_SECONDS = 24 * 3600
    model = download_model()
    rows = rows_of("full", model, arguments.data, arguments.steps + HELD_OUT_STEPS)
    rows = [(np.array(row["input_ids"]), np.array(row["labels"])) for row in rows]
    trained, held_out = rows[: arguments.steps * BATCH], rows[arguments.steps * BATCH :]
    for method in arguments.methods:
        spec = METHODS[method] | {"training": METHODS[method]["training"] | {"batchSize": BATCH, "maxGradNorm": 1}}
        results = []
        for precision in ("bf16", "fp8"):
            plan = {"precision": precision, "microBatchTokens": 2048, "keepGathered": True}
            results += ranks.run_ranks(1, curve, Case(Path(model), trained, spec, plan, held_out))
        (bf16, bf16_held_out), (fp8, fp8_held_out) = results
        gaps = fp8 / bf16 - 1
        print(f"{method}: the loss falls from {bf16[0]:.3f} to {bf16[-5:].mean():.3f} in bf16")
        print(f"  FP8's loss at each step, relative to that: {' '.join(f'{gap:+.2%}' for gap in gaps)}")
        print(f"  mean {gaps.mean():+.2%}, furthest {np.abs(gaps).max():.2%}")
        print(
            f"  held-out loss {bf16_held_out:.4f} and {fp8_held_out:.4f}: {fp8_held_out / bf16_held_out - 1:+.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
