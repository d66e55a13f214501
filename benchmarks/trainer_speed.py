"""`finetune run` beside TRL's SFTTrainer: the same tokens in the same steps, in alternating runs.

Both start as a user starts them, on this machine's first GPU if it has one. The first step counts as warm-up.
"""

import argparse
import json
import os
import random
import sys
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import torch
from huggingface_hub import snapshot_download
from timed_runs import BATCH, TRL_MODES, finetune_command, timed_run, trl_command
from transformers import AutoTokenizer

from finetune_api.spec.sources import ModelSpec
from finetune_trainer.cpu_matmul import onednn_pays, use_onednn
from finetune_trainer.modeling.work import Work
from finetune_trainer.sources.model_facts import read_model_facts

WORKLOADS = ("full", "lora", "shared-prefix")
WORDS = ("apples", "cost", "each", "she", "buys", "twice", "as", "many", "and", "sells", "half", "so", "total", "is")
ON_GPU = torch.cuda.is_available()
LOSS_TOLERANCE = 0.05 if ON_GPU else 0.002  # LoRA's initial values differ, and so does bf16's rounding.


def words(count):
    return " ".join(random.choices(WORDS, k=count))


def tokenized_rows(tokenizer, pairs, system):
    for question, answer in pairs:
        chat = [*system, {"role": "user", "content": question}]
        prompt = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": answer}])["input_ids"]
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def rows_of(workload, model, pairs):
    tokenizer = AutoTokenizer.from_pretrained(model)
    system = []
    if workload == "shared-prefix":
        bare = [len(row["input_ids"]) for row in tokenized_rows(tokenizer, pairs, [{"role": "system", "content": ""}])]
        system = [{"role": "system", "content": words(3 * sum(bare) // len(bare))}]
    return list(tokenized_rows(tokenizer, pairs, system))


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


def best_mode(spec, rows, modes):
    """By one short run each."""
    if len(modes) == 1:
        return modes[0]
    trials = {mode: timed_run(partial(trl_command, mode), spec, rows, steps=2) for mode in modes}
    return max(modes, key=lambda mode: describe(f"trial of TRL, {mode}", [trials[mode]]))


def compare(workload, model, pairs, arguments, ceilings):
    rows, steps, modes = rows_of(workload, model, pairs), arguments.steps, arguments.modes
    if workload == "shared-prefix" and not ON_GPU:  # Its steps are four times as long, and a whole one takes 30 GB.
        steps, modes = max(2, steps // 2), [mode for mode in modes if TRL_MODES[mode][0] < BATCH] or modes
    training = {"batchSize": BATCH, "maxSteps": steps + 1, "shuffle": False, "schedule": "constant"}
    training |= {"warmupRatio": 0, "learningRate": 2e-4 if workload == "lora" else 2e-5}
    spec = {"model": {"uri": model}, "training": training} | ({"lora": {}} if workload == "lora" else {})

    print(workload, flush=True)
    mode = best_mode(spec, rows, modes)
    commands = {"finetune run": partial(finetune_command, {}), f"TRL, {mode}": partial(trl_command, mode)}
    if "oneDNN" in ceilings:
        commands[f"TRL, {mode}, given oneDNN too"] = partial(trl_command, mode, onednn=True)
    if arguments.compile:
        commands["finetune run, compiled"] = partial(finetune_command, {"compile": True})
    rounds = [[timed_run(each, spec, rows, steps) for each in commands.values()] for _ in range(arguments.repeats)]
    runs = dict(zip(commands, zip(*rounds, strict=True), strict=True))
    speeds = {name: describe(name, repeats) for name, repeats in runs.items()}

    ours = speeds.pop("finetune run")
    for name, speed in speeds.items():
        apart = max(abs(a - b) for a, b in zip(runs[name][0].losses, runs["finetune run"][0].losses, strict=True))
        print(f"  {ours / speed:.2f} x {name}; losses within {apart:.5f}")
        if not apart <= LOSS_TOLERANCE:
            sys.exit("The losses disagree, so the speeds cannot be compared.")
    per_token = operations_per_token(model, rows[BATCH : steps * BATCH], frozen=workload == "lora")
    for library, flops in ceilings.items():
        print(f"  {ours * per_token / flops:.0%} of {library}'s matmul ceiling, {flops / per_token:.0f} tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with question and answer, such as GSM8K; else random words")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--modes", nargs="+", choices=TRL_MODES, default=list(TRL_MODES))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also measure runtime.compile")
    arguments = parser.parse_args()
    random.seed(0)
    count = BATCH * (arguments.steps + 1)
    pairs = [(words(random.randint(30, 100)), words(random.randint(60, 200))) for _ in range(count)]
    if arguments.data:
        lines = arguments.data.read_text().splitlines()[:count]
        pairs = [(row["question"], row["answer"]) for row in map(json.loads, lines)]
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]
    )
    os.environ.update(
        HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO", CUDA_VISIBLE_DEVICES=os.getenv("CUDA_VISIBLE_DEVICES", "0")
    )
    ceilings = {"torch": matmul_flops()}
    if not ON_GPU and onednn_pays():
        use_onednn()
        ceilings["oneDNN"] = matmul_flops()
    print(", ".join(f"{library}'s matmul: {flops / 1e9:.0f} GFLOP/s" for library, flops in ceilings.items()))
    for workload in arguments.workloads:
        compare(workload, model, pairs, arguments, ceilings)


if __name__ == "__main__":
    main()
