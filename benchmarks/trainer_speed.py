"""`finetune run` beside TRL's SFTTrainer: the same tokens in the same steps, in alternating runs.

Both start as a user starts them, on this machine's first GPU if it has one. The first step counts as warm-up.
Both get the same matmuls. Figures are medians of the runs, and ours is compared with TRL's fastest mode.

On a GPU the default workloads are `1b-full` and `8b-lora`, whose models and rows are random and need no network. They
take 20 GB in the temporary folder. `tiny-full` and `tiny-lora` run the same code in seconds, also on CPU. On CPU the
default workloads train SmolLM2, which is downloaded.
"""

import argparse
import os
import sys
import tempfile
import timeit
from functools import partial
from statistics import median

import torch
from processor import describe_processor
from random_workloads import RANDOM_WORKLOADS, random_rows, save_random_model
from timed_runs import TRL_MODES, TrlMode, alternate, finetune_command, timed_run, trl_command
from workloads import BATCH, WORKLOADS, add_options, download_model, rows_of, spec_of

from finetune_api.spec.sources import ModelSpec
from finetune_operator.placement.catalogue import Catalogue
from finetune_trainer.data.sources.model_facts import read_model_facts
from finetune_trainer.kernels.cpu.onednn import onednn_is_faster, use_onednn
from finetune_trainer.model.flops import FlopsModel

# torch reads this when it first looks for a GPU.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
ON_GPU = torch.cuda.is_available()
LOSS_TOLERANCE = 0.002  # LoRA's initial values differ.
BF16_LOSS_TOLERANCE = 0.05
SPARE_STEPS = 20


def matmul_flops():
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) if ON_GPU else torch.randn(2048, 2048)
    return 2 * len(square) ** 3 / min(timeit.repeat(lambda: (square @ square)[0, 0].item(), number=1, repeat=8))


def operations_per_token(model, rows, frozen):
    lengths = [len(row["input_ids"]) for row in rows]
    targets = sum(label != -100 for row in rows for label in row["labels"])
    flops = FlopsModel.of(read_model_facts(ModelSpec(uri=model), {}), frozen=frozen)
    return flops.total(sum(lengths), sum(n * (n + 1) / 2 for n in lengths), targets) / sum(lengths)


def peak_flops():
    """The GPU's dense 16-bit peak, which MFU is a share of, if the catalogue has it."""
    model = Catalogue().by_name(torch.cuda.get_device_name()) if ON_GPU else None
    return model.tflops * 1e12 if model and model.tflops else None


def describe(name, runs, per_token):
    speeds = [run.speed for run in runs]
    parts = [f"{median(speeds):.0f} tokens/s ({', '.join(f'{speed:.0f}' for speed in speeds)})"]
    if peak := peak_flops():
        parts.append(f"{median(speeds) * per_token / peak:.1%} MFU")
    if ON_GPU:
        parts.append(f"{median(run.peak_gpu_gigabytes for run in runs):.1f} GB of GPU memory")
    parts += [
        f"{median(run.peak_gigabytes for run in runs):.2f} GB of host memory",
        f"first step from {median(run.startup_seconds for run in runs):.1f} s "
        f"to {median(run.first_step_done_seconds for run in runs):.1f} s",
        f"losses {' '.join(f'{loss:.4f}' for loss in runs[0].losses)}",
    ]
    print(f"  {name}: {', '.join(parts)}", flush=True)
    return median(speeds)


def compare(spec, rows, steps, modes, arguments, ceiling):
    def contestant(command, **sections):
        return partial(timed_run, command, spec | sections, rows, steps)

    ours = {"finetune run": contestant(finetune_command)}
    if arguments.compile:
        runtime = spec.get("runtime", {}) | {"compile": True}
        ours["finetune run, compiled"] = contestant(finetune_command, runtime=runtime)
    theirs, last_resorts = {}, {}
    for name, mode in modes.items():
        theirs[f"TRL, {name}"] = contestant(partial(trl_command, mode))
        checkpointed = mode._replace(checkpointing=True)
        last_resorts[f"TRL, {name}, gradient checkpointing"] = contestant(partial(trl_command, checkpointed))
    runs = alternate(ours, theirs, arguments.repeats, last_resorts)
    per_token = operations_per_token(spec["model"]["uri"], rows[BATCH : steps * BATCH], frozen="lora" in spec)
    speeds = {name: describe(name, repeats, per_token) for name, repeats in runs.items()}

    losses = zip(*(repeats[0].losses for repeats in runs.values()), strict=True)
    apart = [abs(loss - step[0]) for step in losses for loss in step]
    in_bf16 = ON_GPU or any(mode.gpu_kernels for mode in modes.values())
    tolerance = BF16_LOSS_TOLERANCE if in_bf16 else LOSS_TOLERANCE
    if not all(distance <= tolerance for distance in apart):
        sys.exit("The losses disagree, so the speeds cannot be compared.")
    speed = speeds["finetune run"]
    best = max(speeds.keys() - ours.keys(), key=speeds.get)
    print(f"  {speed / speeds[best]:.2f} x the best of them ({best}); all losses within {max(apart):.5f}")
    print(f"  {speed * per_token / ceiling:.0%} of the matmul ceiling, {ceiling / per_token:.0f} tokens/s")


def compare_on_smollm(name, model, arguments, ceiling):
    steps = arguments.steps
    modes = {mode: TRL_MODES[mode] for mode in arguments.modes}
    if name == "shared-prefix" and not ON_GPU:  # Its steps are four times as long, and a whole one takes 30 GB.
        steps = max(2, steps // 2)
        modes = {label: mode for label, mode in modes.items() if mode.micro_batch < BATCH} or modes
    rows = rows_of(name, model, arguments.data, steps + 1)
    compare(spec_of(name, model, steps + 1), rows, steps, modes, arguments, ceiling)


def compare_on_random_model(workload, arguments, ceiling):
    tuned = partial(TrlMode, padding_free=True, gpu_kernels=True)
    modes = {f"bf16 weights, {size} rows at once": tuned(size, weights="bfloat16") for size in arguments.micro_batches}
    if not workload.lora:
        # `finetune run` keeps fp32 weights and moments, so this is the mode whose updates and memory are comparable.
        size = max(arguments.micro_batches)
        modes[f"fp32 weights, {size} rows at once"] = tuned(size, weights="float32")
    # The run is ended from outside, and the spare steps keep a fast one from finishing before that.
    all_steps = arguments.steps + SPARE_STEPS
    with tempfile.TemporaryDirectory() as model:
        vocabulary = save_random_model(workload, model)
        torch.cuda.empty_cache()
        spec = spec_of("lora" if workload.lora else "full", model, all_steps) | {"runtime": {"precision": "bf16"}}
        spec["training"]["maxLength"] = workload.mean_length + workload.spread
        compare(spec, random_rows(workload, vocabulary, all_steps), arguments.steps, modes, arguments, ceiling)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser, [*WORKLOADS, *RANDOM_WORKLOADS], default=["1b-full", "8b-lora"] if ON_GPU else WORKLOADS)
    parser.add_argument("--modes", nargs="+", choices=TRL_MODES, default=list(TRL_MODES), help="TRL's, on SmolLM2")
    parser.add_argument(
        "--micro-batches", nargs="+", type=int, choices=[1, 2, 4, 8], default=[1, 2, 8], help="TRL's, on random models"
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also measure runtime.compile")
    arguments = parser.parse_args()
    smollm = download_model() if set(arguments.workloads) & set(WORKLOADS) else None
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    if not ON_GPU and onednn_is_faster():
        use_onednn()
    ceiling = matmul_flops()
    print(f"{describe_processor()}; a large matmul runs at {ceiling / 1e9:.0f} GFLOP/s")
    for name in arguments.workloads:
        print(name, flush=True)
        if name in RANDOM_WORKLOADS:
            compare_on_random_model(RANDOM_WORKLOADS[name], arguments, ceiling)
        else:
            compare_on_smollm(name, smollm, arguments, ceiling)


if __name__ == "__main__":
    main()
