"""LoRA on SmolVLM by `finetune run` beside TRL's SFTTrainer: the same chats in the same steps, with the tower frozen.

A step's time includes making its pixels. The first step counts as warm-up. Both trainers get the same matmuls.
Figures are medians of the runs, and ours is compared with TRL's fastest mode.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from huggingface_hub import snapshot_download
from PIL import Image
from processor import describe_processor
from timed_runs import alternate, finetune_command, run_to_last_step
from workloads import words, write_job

BATCH = 2
LOSS_TOLERANCE = 0.02
"""LoRA's initial values differ."""


class Run(NamedTuple):
    speed: float
    """In examples a second."""
    gigabytes: float
    losses: list


def write_rows(data, folder, count):
    """The file's first rows or, without one, words about noise. Both trainers get them as prompt and completion."""
    rows = [json.loads(line) for line in data.read_text().splitlines()[:count]] if data else []
    for row in rows:
        for name in row["images"]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(data.parent / name, folder / name)
    random.seed(0)  # Every run writes its own rows, and all must get the same ones.
    for number in range(len(rows), count):
        Image.frombytes("L", (400, 100), random.randbytes(400 * 100)).save(folder / f"{number}.png")
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": words(15)}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": words(3)}]}
        rows.append({"messages": [question, answer], "images": [f"{number}.png"]})
    return [
        {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "images": row["images"]} for row in rows
    ]


def timed(mode, model, data, steps):
    training = {"batchSize": BATCH, "maxSteps": steps + 1, "shuffle": False, "schedule": "constant", "warmupRatio": 0}
    spec = {"model": {"uri": model}, "lora": {}, "training": training | {"learningRate": 1e-5}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest = write_job(folder, spec, write_rows(data, folder, BATCH * (steps + 1)))
        if mode is None:
            command = finetune_command(manifest)
        else:
            job = json.dumps({"spec": json.loads(manifest.read_text())["spec"], "mode": mode})
            program = "import json, sys, trl_image_run; trl_image_run.train(json.loads(sys.argv[1]))"
            command = [sys.executable, "-c", program, job]
        lines, _, gigabytes, _ = run_to_last_step(command, folder, steps)
    seconds = [line.get("seconds") or line["tokens"] / line["tokensPerSecond"] for line in lines]
    return Run(BATCH * (steps - 1) / sum(seconds[1:]), gigabytes, [line["loss"] for line in lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with messages and images, such as NLVR; else noise")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", help="a folder; by default SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    model = arguments.model or snapshot_download(
        "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]
    )
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    print(describe_processor(), flush=True)
    run = partial(timed, model=model, data=arguments.data, steps=arguments.steps)
    theirs = {f"TRL, {size} at once": partial(run, {"micro_batch": size}) for size in (1, BATCH)}
    runs = alternate({"finetune run": partial(run, None)}, theirs, arguments.repeats)
    speeds = {label: median(run.speed for run in own) for label, own in runs.items()}
    for label, own in runs.items():
        each = ", ".join(f"{run.speed:.3f}" for run in own)
        gigabytes = median(run.gigabytes for run in own)
        print(f"{label}: {speeds[label]:.3f} examples/s ({each}), {gigabytes:.2f} GB, losses {own[0].losses}")
    print(f"{speeds.pop('finetune run') / max(speeds.values()):.2f} x TRL's best")
    ours = runs["finetune run"][0].losses
    apart = (abs(loss / own - 1) for (run, *_) in runs.values() for loss, own in zip(run.losses, ours, strict=True))
    if max(apart) > LOSS_TOLERANCE:
        sys.exit("The losses disagree, so the speeds cannot be compared.")


if __name__ == "__main__":
    main()
