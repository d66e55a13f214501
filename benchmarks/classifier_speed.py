"""A classifier by `finetune run` beside transformers' Trainer with padded batches, from the same weights and tokens.

A run's time is the wall time from the end of its first step to the end of its last but one, so it includes all that
happens between steps. Dropout is off, so that the losses can be compared. Both trainers get the same matmuls. Figures
are medians of the runs. Grouping by length pads least, but puts other rows into each step, so that mode is compared
only by its accuracy.
"""

import argparse
import csv
import json
import os
import random
import sys
import tempfile
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from processor import describe_processor
from timed_runs import alternate, finetune_command, run_to_last_step
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from workloads import words, write_job

BATCH = 32
MODES = {
    "padded": {"parts": 1, "sampling": "sequential"},
    "sorted-halves": {"parts": 2, "sampling": "sequential"},
    "sorted-quarters": {"parts": 4, "sampling": "sequential"},
    "grouped-by-length": {"parts": 1, "sampling": "group_by_length"},
}
COMPARED_STEPS, TOLERANCE = 10, 2e-4
"""Rounding differences grow with every update, so only the first losses are compared."""
OURS = "finetune run"


class Run(NamedTuple):
    speed: float
    """In rows a second."""
    gigabytes: float
    losses: list
    accuracy: float


def split_rows(data, tokenizer):
    """Shuffles the rows, and holds a fifth out. Without a file, a row's label is the first of its random words."""
    random.seed(0)
    if data:
        with data.open(newline="") as file:
            rows = [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]
    else:
        texts = (words(4 + int(random.expovariate(1 / 8))) for _ in range(2000))
        rows = [{"text": text, "label": text.split()[0]} for text in texts]
    # `finetune run` would leave out a held-out row whose tokens are also trained.
    rows = list({tuple(tokenizer(row["text"])["input_ids"]): row for row in rows}.values())
    random.shuffle(rows)
    trained = len(rows) * 4 // 5 // BATCH * BATCH
    return rows[:trained], rows[trained:]


def save_start(model, labels, folder):
    """Saves the model with a new head, so that both trainers start from the same one."""
    names = {"id2label": dict(enumerate(labels)), "label2id": {name: number for number, name in enumerate(labels)}}
    config = AutoConfig.from_pretrained(model, **names)
    config.update({name: 0.0 for name in config.to_dict() if "dropout" in name})
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(model, config=config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def timed(mode, spec, rows, held_out):
    steps = spec["training"]["maxSteps"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest = write_job(folder, spec, rows)
        job = json.loads(manifest.read_text())
        job["spec"]["dataset"]["evalUri"] = str(held_out)
        manifest.write_text(json.dumps(job))
        if mode is None:
            lines, log, gigabytes, _ = run_to_last_step(finetune_command(manifest), folder, steps)
            entries = [json.loads(line) for line in log.splitlines() if '"gradNorm"' in line]
            ends = [datetime.fromisoformat(entry["timestamp"]).timestamp() for entry in entries]
        else:
            program = "import json, sys, trainer_classifier_run as run; run.train(json.loads(sys.argv[1]))"
            command = [sys.executable, "-c", program, json.dumps({"spec": job["spec"], "mode": mode})]
            lines, _, gigabytes, _ = run_to_last_step(command, folder, steps)
            ends = [line["time"] for line in lines]
    speed = BATCH * (steps - 2) / (ends[steps - 2] - ends[0])
    return Run(speed, gigabytes, [line["loss"] for line in lines], lines[-1]["evalAccuracy"])


def compare(run, modes, repeats):
    runs = alternate({OURS: partial(run, None)}, {name: partial(run, MODES[name]) for name in modes}, repeats)
    speeds = {name: median(run.speed for run in own) for name, own in runs.items()}
    for name, own in runs.items():
        each = ", ".join(f"{run.speed:.1f}" for run in own)
        print(
            f"  {name if name == OURS else f'Trainer, {name}'}: {speeds[name]:.1f} rows/s ({each}), "
            f"{median(run.gigabytes for run in own):.2f} GB, accuracy {own[0].accuracy:.1%}, "
            f"loss {own[0].losses[0]:.5f} to {own[0].losses[-1]:.5f}"
        )
    print(f"  {speeds[OURS] / max(speeds[name] for name in modes):.2f} x the Trainer's best")
    if same_steps := [name for name in modes if MODES[name]["sampling"] == "sequential"]:
        print(
            f"  {speeds[OURS] / max(speeds[name] for name in same_steps):.2f} x its best with the same rows in a step"
        )
        ours = runs[OURS][0].losses[:COMPARED_STEPS]
        apart = max(abs(runs[name][0].losses[step] / own - 1) for name in same_steps for step, own in enumerate(ours))
        print(f"  The first {len(ours)} losses differ by at most {apart:.1e} of their value", flush=True)
        if apart > TOLERANCE:
            sys.exit("The losses disagree, so the speeds cannot be compared.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="CSV with text and category, such as banking77; else random words")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder or a hub model")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = arguments.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns=["*/*"])
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows, held_out = split_rows(arguments.data, tokenizer)
    labels = sorted({row["label"] for row in rows})
    tokens = sum(len(tokenizer(row["text"])["input_ids"]) for row in rows)
    print(describe_processor())
    print(f"{len(rows):,} rows of {tokens:,} tokens, {len(held_out):,} held out, {len(labels)} labels", flush=True)
    with tempfile.TemporaryDirectory() as name:
        start, held_out_file = Path(name) / "start", Path(name) / "held-out.jsonl"
        save_start(model, labels, start)
        held_out_file.write_text("".join(json.dumps(row) + "\n" for row in held_out))
        training = {"objective": "classification", "batchSize": BATCH, "shuffle": False, "maxSteps": arguments.steps}
        training |= {"learningRate": arguments.learning_rate, "schedule": "constant", "warmupRatio": 0}
        spec = {"model": {"uri": str(start)}, "training": training, "monitoring": {"evalEverySteps": arguments.steps}}
        compare(partial(timed, spec=spec, rows=rows, held_out=held_out_file), arguments.modes, arguments.repeats)


if __name__ == "__main__":
    main()
