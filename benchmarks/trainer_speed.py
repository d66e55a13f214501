"""`finetune run` beside TRL's SFTTrainer: the same tokens in the same steps, in alternating runs.

Both start as a user starts them, on this machine's first GPU if it has one. The first step counts as warm-up.
"""

import argparse
import os
import sys
import timeit
from functools import partial
from statistics import median

import torch
from timed_runs import TRL_MODES, finetune_command, timed_run, trl_command
from workloads import BATCH, add_options, download_model, rows_of, spec_of

from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.sources.model_facts import read_model_facts
from finetune_trainer.kernels.cpu.onednn import onednn_pays, use_onednn
from finetune_trainer.model.flops import Work

ON_GPU = torch.cuda.is_available()
LOSS_TOLERANCE = 0.05 if ON_GPU else 0.002  # LoRA's initial values differ, and so does bf16's rounding.
CLOSE_ENOUGH = 0.85  # Runs vary, so one run cannot tell modes apart that are nearer than this.


def matmul_flops():
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) if ON_GPU else torch.randn(2048, 2048)
    return 2 * len(square) ** 3 / min(timeit.repeat(lambda: (square @ square)[0, 0].item(), number=1, repeat=8))


def operations_per_token(model, rows, frozen):
    lengths = [len(row["input_ids"]) for row in rows]
    targets = sum(label != -100 for row in rows for label in row["labels"])
    work = Work.of(read_model_facts(ModelSpec(uri=model), {}), frozen=frozen)
    return work.total(sum(lengths), sum(n * (n + 1) / 2 for n in lengths), targets) / sum(lengths)


def describe(name, runs):
    speeds = [run.tokens_per_second for run in runs]
    print(
        f"  {name}: {median(speeds):.0f} tokens/s ({', '.join(f'{speed:.0f}' for speed in speeds)}), "
        f"{median(run.peak_gigabytes for run in runs):.2f} GB of host memory, "
        f"first step from {median(run.startup_seconds for run in runs):.1f} s "
        f"to {median(run.first_step_done_seconds for run in runs):.1f} s, "
        f"losses {' '.join(f'{loss:.4f}' for loss in runs[0].losses)}",
        flush=True,
    )
    return median(speeds)


def alternate(ours, theirs, repeats):
    """Every contestant's runs. After the first round, only the modes of TRL that may be its best go on."""
    runs = {name: [] for name in ours | theirs}
    for _ in range(repeats):
        for name, run in (ours | theirs).items():
            runs[name].append(run())
        speeds = {name: max(run.tokens_per_second for run in runs[name]) for name in theirs}
        theirs = {name: run for name, run in theirs.items() if speeds[name] >= CLOSE_ENOUGH * max(speeds.values())}
    return runs


def compare(workload, model, arguments, ceilings):
    steps, modes = arguments.steps, arguments.modes
    if workload == "shared-prefix" and not ON_GPU:  # Its steps are four times as long, and a whole one takes 30 GB.
        steps, modes = max(2, steps // 2), [mode for mode in modes if TRL_MODES[mode][0] < BATCH] or modes
    rows, spec = rows_of(workload, model, arguments.data, steps + 1), spec_of(workload, model, steps + 1)

    def contestant(command, **sections):
        return partial(timed_run, command, spec | sections, rows, steps)

    ours = {"finetune run": contestant(finetune_command)}
    if arguments.compile:
        ours["finetune run, compiled"] = contestant(finetune_command, runtime={"compile": True})
    theirs = {f"TRL, {mode}": contestant(partial(trl_command, mode)) for mode in modes}
    if "oneDNN" in ceilings:
        theirs |= {f"TRL, {mode}, given oneDNN": contestant(partial(trl_command, mode, onednn=True)) for mode in modes}
    print(workload, flush=True)
    runs = alternate(ours, theirs, arguments.repeats)
    speeds = {name: describe(name, repeats) for name, repeats in runs.items()}

    losses = zip(*(repeats[0].losses for repeats in runs.values()), strict=True)
    apart = [abs(loss - step[0]) for step in losses for loss in step]
    if not all(distance <= LOSS_TOLERANCE for distance in apart):
        sys.exit("The losses disagree, so the speeds cannot be compared.")
    speed, best = speeds["finetune run"], max(theirs, key=speeds.get)
    print(f"  {speed / speeds[best]:.2f} x the best of them ({best}); all losses within {max(apart):.5f}")
    per_token = operations_per_token(model, rows[BATCH : steps * BATCH], frozen=workload == "lora")
    for library, flops in ceilings.items():
        print(f"  {speed * per_token / flops:.0%} of {library}'s matmul ceiling, {flops / per_token:.0f} tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--modes", nargs="+", choices=TRL_MODES, default=list(TRL_MODES))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also measure runtime.compile")
    arguments, model = parser.parse_args(), download_model()
    os.environ.update(
        HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO", CUDA_VISIBLE_DEVICES=os.getenv("CUDA_VISIBLE_DEVICES", "0")
    )
    ceilings = {"torch": matmul_flops()}
    if not ON_GPU and onednn_pays():
        use_onednn()
        ceilings["oneDNN"] = matmul_flops()
    print(", ".join(f"{library}'s matmul: {flops / 1e9:.0f} GFLOP/s" for library, flops in ceilings.items()))
    for workload in arguments.workloads:
        compare(workload, model, arguments, ceilings)


if __name__ == "__main__":
    main()
