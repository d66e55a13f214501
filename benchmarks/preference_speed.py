"""DPO by `finetune run` beside TRL's DPOTrainer: the same token ids in the same steps, the reference included.

A run's time is that of its steps and of scoring their pairs with the reference. A second figure counts from the start
of the process to the end of the last step. Both trainers get the same matmuls. Figures are medians of the runs, and
ours is compared with TRL's fastest mode.
"""

import argparse
import json
import os
import random
import re
import sys
import tempfile
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from processor import describe_processor
from timed_runs import alternate, finetune_command, run_to_last_step
from transformers import AutoTokenizer
from workloads import download_model, words, write_job

BATCH = 4
TRL_MODES = {
    "one pair at a time": {"micro_batch": 1, "precompute": False},
    "one pair at a time, reference first": {"micro_batch": 1, "precompute": True},
    "two pairs at a time": {"micro_batch": 2, "precompute": False},
    "two pairs at a time, reference first": {"micro_batch": 2, "precompute": True},
}
TOLERANCES = {"full": 2e-4, "lora": 0.01}
"""LoRA's initial values differ."""


class Run(NamedTuple):
    speed: float
    """In pairs a second."""
    seconds_with_startup: float
    gigabytes: float
    losses: list


def tokenized(tokenizer, prompt, chosen, rejected):
    chat = [{"role": "user", "content": prompt}]
    prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    chosen_ids, rejected_ids = ([*tokenizer.encode(text), tokenizer.eos_token_id] for text in (chosen, rejected))
    return {"prompt_ids": prompt_ids, "chosen_ids": chosen_ids, "rejected_ids": rejected_ids}


def pairs_of(data, tokenizer, count):
    """A seeded sample of the file or, without one, random words of which three quarters are the prompt."""
    random.seed(0)
    if data:
        rows = random.sample([json.loads(line) for line in data.read_text().splitlines()], count)
        return [tokenized(tokenizer, row["prompt"], row["chosen"], row["rejected"]) for row in rows]
    sizes = [random.randint(50, 110) for _ in range(count)]
    return [tokenized(tokenizer, words(3 * size - 28), words(size), words(size)) for size in sizes]


def timed(mode, spec, rows, steps):
    """The run has one step more, on the same pairs, so that it can be ended before it saves anything."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest = write_job(folder, spec, rows)
        if mode is None:
            lines, log, gigabytes, whole = run_to_last_step(finetune_command(manifest), folder, steps)
            seconds = reference_seconds(log) + sum(line["tokens"] / line["tokensPerSecond"] for line in lines)
        else:
            job = json.dumps({"spec": json.loads(manifest.read_text())["spec"], "mode": mode})
            program = "import json, sys, trl_dpo_run; trl_dpo_run.train(json.loads(sys.argv[1]))"
            lines, _, gigabytes, whole = run_to_last_step([sys.executable, "-c", program, job], folder, steps)
            seconds = float((folder / "out/reference_seconds").read_text()) + sum(line["seconds"] for line in lines)
    return Run(len(rows) / seconds, whole, gigabytes, [line["loss"] for line in lines])


def reference_seconds(log):
    entries = [json.loads(line) for line in log.splitlines() if re.search("with the reference model", line)]
    first, *_, last = (datetime.fromisoformat(entry["timestamp"]) for entry in entries)
    return (last - first).total_seconds()


def compare(method, model, rows, arguments):
    training = {"objective": "dpo", "preference": {"loss": arguments.loss}, "batchSize": BATCH, "shuffle": False}
    training |= {"maxSteps": arguments.steps + 1, "schedule": "constant", "warmupRatio": 0}
    training["learningRate"] = 1e-5 if method == "lora" else 1e-6
    spec = {"model": {"uri": model}, "training": training} | ({"lora": {}} if method == "lora" else {})
    run = partial(timed, spec=spec, rows=rows, steps=arguments.steps)
    theirs = {f"TRL, {name}": partial(run, TRL_MODES[name]) for name in arguments.modes}
    runs = alternate({"finetune run": partial(run, None)}, theirs, arguments.repeats)
    speeds = {name: median(run.speed for run in own) for name, own in runs.items()}
    seconds = {name: median(run.seconds_with_startup for run in own) for name, own in runs.items()}
    for name, own in runs.items():
        each = ", ".join(f"{run.speed:.3f}" for run in own)
        losses = " ".join(f"{loss:.5f}" for loss in own[0].losses)
        print(
            f"  {name}: {speeds[name]:.3f} pairs/s ({each}), {seconds[name]:.1f} s with start-up, "
            f"{median(run.gigabytes for run in own):.2f} GB, losses {losses}"
        )
    ours = runs["finetune run"][0].losses
    apart = max(abs(loss / own - 1) for (run, *_) in runs.values() for loss, own in zip(run.losses, ours, strict=True))
    ratio = speeds.pop("finetune run") / max(speeds.values())
    our_seconds = seconds.pop("finetune run")
    print(f"  {ratio:.2f} x TRL's best, and {min(seconds.values()) / our_seconds:.2f} x with start-up")
    print(f"  The losses differ by at most {apart:.1e} of their value", flush=True)
    if apart > TOLERANCES[method]:
        sys.exit("The losses disagree, so the speeds cannot be compared.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with prompt, chosen and rejected; else long random prompts")
    parser.add_argument("--methods", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--modes", nargs="+", choices=TRL_MODES, default=list(TRL_MODES))
    parser.add_argument("--loss", choices=("sigmoid", "ipo", "hinge"), default="sigmoid")
    parser.add_argument("--model", help="a folder; by default SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = arguments.model or download_model()
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    rows = pairs_of(arguments.data, AutoTokenizer.from_pretrained(model), BATCH * arguments.steps)
    prompts, total = (sum(len(row[key]) for row in rows for key in keys) for keys in (["prompt_ids"], rows[0]))
    print(describe_processor())
    print(
        f"{len(rows)} pairs of {prompts + total:,} tokens, of which {2 * prompts / (prompts + total):.0%} are prompts"
    )
    for method in arguments.methods:
        print(method, flush=True)
        compare(method, model, rows, arguments)


if __name__ == "__main__":
    main()
