"""A reward model by `finetune run` beside TRL's RewardTrainer: the same chats in the same steps, from the same head.

Each trainer tokenizes the chats itself, and both get the same matmuls. A run's time is that of its steps. A second
figure counts from the start of the process to the end of the last step. Figures are medians of the runs, and ours is
compared with TRL's fastest mode.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from processor import describe_processor
from timed_runs import alternate, finetune_command, run_to_last_step
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from workloads import download_model, words, write_job

BATCH = 4
TOLERANCES = {"full": 1e-3, "lora": 0.02}
"""LoRA's initial values differ."""


class Run(NamedTuple):
    speed: float
    """In pairs a second."""
    seconds_with_startup: float
    gigabytes: float
    losses: list
    tokens: int


def as_chats(prompt, chosen, rejected):
    turns = {"prompt": ("user", prompt), "chosen": ("assistant", chosen), "rejected": ("assistant", rejected)}
    return {column: [{"role": role, "content": text}] for column, (role, text) in turns.items()}


def pairs_of(data, count):
    """A seeded sample of the file or, without one, random words of which three quarters are the prompt."""
    random.seed(0)
    if data:
        rows = random.sample([json.loads(line) for line in data.read_text().splitlines()], count)
        return [as_chats(row["prompt"], row["chosen"], row["rejected"]) for row in rows]
    sizes = [random.randint(50, 110) for _ in range(count)]
    return [as_chats(words(3 * size - 28), words(size), words(size)) for size in sizes]


def save_with_head(model, folder):
    """Each trainer would draw a head of its own, so both start from a model that has one."""
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def timed(micro_batch, spec, rows, steps):
    """The run has one step more, on the same pairs, so that it can be ended before it saves anything."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest = write_job(folder, spec, rows)
        if micro_batch is None:
            lines, _, gigabytes, whole = run_to_last_step(finetune_command(manifest), folder, steps)
            seconds = sum(line["tokens"] / line["tokensPerSecond"] for line in lines)
            tokens = sum(line["tokens"] for line in lines)
        else:
            job = json.dumps({"spec": json.loads(manifest.read_text())["spec"], "micro_batch": micro_batch})
            program = "import json, sys, trl_reward_run; trl_reward_run.train(json.loads(sys.argv[1]))"
            lines, _, gigabytes, whole = run_to_last_step([sys.executable, "-c", program, job], folder, steps)
            seconds, tokens = sum(line["seconds"] for line in lines), int((folder / "out/tokens").read_text())
    return Run(len(rows) / seconds, whole, gigabytes, [line["loss"] for line in lines], tokens)


def compare(method, model, rows, arguments):
    training = {"objective": "reward", "batchSize": BATCH, "shuffle": False}
    training |= {"maxSteps": arguments.steps + 1, "schedule": "constant", "warmupRatio": 0}
    training["learningRate"] = 1e-5 if method == "lora" else 1e-6
    spec = {"model": {"uri": model}, "training": training} | ({"lora": {}} if method == "lora" else {})
    run = partial(timed, spec=spec, rows=rows, steps=arguments.steps)
    theirs = {f"TRL, {pairs} at a time": partial(run, pairs) for pairs in arguments.micro_batches}
    runs = alternate({"finetune run": partial(run, None)}, theirs, arguments.repeats)
    speeds = {name: median(run.speed for run in own) for name, own in runs.items()}
    seconds = {name: median(run.seconds_with_startup for run in own) for name, own in runs.items()}
    for name, own in runs.items():
        each = ", ".join(f"{run.speed:.3f}" for run in own)
        losses = " ".join(f"{loss:.5f}" for loss in own[0].losses)
        print(
            f"  {name}: {speeds[name]:.3f} pairs/s ({each}), {seconds[name]:.1f} s with start-up, "
            f"{median(run.gigabytes for run in own):.2f} GB, {own[0].tokens:,} tokens, losses {losses}"
        )
    ours = runs["finetune run"][0].losses
    apart = max(abs(loss / own - 1) for (run, *_) in runs.values() for loss, own in zip(run.losses, ours, strict=True))
    ratio = speeds.pop("finetune run") / max(speeds.values())
    our_seconds = seconds.pop("finetune run")
    print(f"  {ratio:.2f} x TRL's best, and {min(seconds.values()) / our_seconds:.2f} x with start-up")
    print(f"  The losses differ by at most {apart:.1e} of their value", flush=True)
    if apart > TOLERANCES[method] or len({own[0].tokens for own in runs.values()}) > 1:
        sys.exit("The losses or the tokens disagree, so the speeds cannot be compared.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with prompt, chosen and rejected; else long random prompts")
    parser.add_argument("--methods", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--micro-batches", nargs="+", type=int, choices=(1, 2, 4), default=[1, 2], help="TRL's pairs")
    parser.add_argument("--model", help="a folder; by default SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = arguments.model or download_model()
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    rows = pairs_of(arguments.data, BATCH * arguments.steps)
    print(describe_processor())
    with tempfile.TemporaryDirectory() as folder:
        save_with_head(model, folder)
        for method in arguments.methods:
            print(f"{method}, {len(rows)} pairs", flush=True)
            compare(method, folder, rows, arguments)


if __name__ == "__main__":
    main()
