"""Distillation by `finetune run` beside TRL: its GKDTrainer on the rows' answers, its DistillationTrainer on samples.

The teacher is SmolLM2-135M-Instruct, and the student is the same model with only some of its layers, trained in full.
On samples TRL generates answers of its own, which are timed, and then trains on ours, so that the losses can be
compared. Both trainers get the same matmuls. Figures are medians of the runs, and ours is compared with TRL's fastest
mode.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from processor import describe_processor
from timed_runs import alternate, finetune_command, run_to_last_step
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import BATCH, download_model, rows_of, spec_of, words, write_job

TRL_MODES = {f"{count} at a time": {"micro_batch": count} for count in (1, 2, 4, 8)}
WORKLOADS = ("answers", "samples")
TOLERANCE = 2e-3


class Run(NamedTuple):
    speed: float
    """In steps a second. The tokens are the same on both sides."""
    gigabytes: float
    lines: list


def save_student(teacher, folder, layers):
    """Keeps evenly spaced layers, including the first and the last."""
    model = AutoModelForCausalLM.from_pretrained(teacher)
    blocks = model.model.layers
    kept = [round(index * (len(blocks) - 1) / (layers - 1)) for index in range(layers)]
    model.model.layers = type(blocks)(blocks[index] for index in kept)
    model.config.num_hidden_layers = layers
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(teacher).save_pretrained(folder)


def job_of(workload, student, teacher, arguments):
    """The run has one step more than is timed, so that it can be ended before it saves anything."""
    steps = arguments.steps + 1
    spec = spec_of("full", student, steps) | {"teacher": {"uri": teacher}}
    spec["training"] |= {"objective": "distillation", "distillation": {"onPolicy": workload == "samples"}}
    if workload == "answers":
        return spec, rows_of("full", teacher, arguments.data, steps)
    lines = arguments.data.read_text().splitlines()[: BATCH * steps] if arguments.data else ()
    questions = [json.loads(line)["question"] for line in lines] or [words(55) for _ in range(BATCH * steps)]
    spec |= {"generation": {"maxNewTokens": 64}, "monitoring": {"samplesPerStep": BATCH}}
    return spec, [{"prompt": [{"role": "user", "content": question}]} for question in questions]


def timed(mode, spec, rows, steps, samples):
    """Our run leaves its samples in the file `samples`, and TRL's reads them there."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        manifest = write_job(folder, spec, rows)
        if mode is None:
            command = finetune_command(manifest)
        else:
            job = json.dumps({"spec": json.loads(manifest.read_text())["spec"], "mode": mode, "samples": str(samples)})
            program = "import json, sys, trl_distillation_run as run; run.train(json.loads(sys.argv[1]))"
            command = [sys.executable, "-c", program, job]
        lines, _, gigabytes, _ = run_to_last_step(command, folder, steps)
        if (own := folder / "out/samples.jsonl").exists():
            samples.write_bytes(own.read_bytes())
    seconds = sum(line.get("seconds") or line["tokens"] / line["tokensPerSecond"] for line in lines)
    return Run(steps / seconds, gigabytes, lines)


def compare(spec, rows, samples, arguments):
    run = partial(timed, spec=spec, rows=rows, steps=arguments.steps, samples=samples)
    theirs = {f"TRL, {name}": partial(run, TRL_MODES[name]) for name in arguments.modes}
    runs = alternate({"finetune run": partial(run, None)}, theirs, arguments.repeats)
    ours = runs["finetune run"][0].lines
    tokens = sum(line["tokens"] for line in ours) / len(ours)
    speeds = {name: tokens * median(run.speed for run in own) for name, own in runs.items()}
    for name, own in runs.items():
        each = ", ".join(f"{tokens * run.speed:.0f}" for run in own)
        losses = " ".join(f"{line['loss']:.4f}" for line in own[0].lines)
        gigabytes = median(run.gigabytes for run in own)
        print(f"  {name}: {speeds[name]:.0f} tokens/s ({each}), {gigabytes:.2f} GB, losses {losses}")
    pairs = (pair for run, *_ in runs.values() for pair in zip(run.lines, ours, strict=True))
    apart = max(abs(line["loss"] / own["loss"] - 1) for line, own in pairs)
    print(f"  {speeds.pop('finetune run') / max(speeds.values()):.2f} x TRL's best")
    print(f"  The losses differ by at most {apart:.1e} of their value", flush=True)
    if apart > TOLERANCE:
        sys.exit("The losses disagree, so the speeds cannot be compared.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with question and answer, such as GSM8K; else random words")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--modes", nargs="+", choices=TRL_MODES, default=list(TRL_MODES))
    parser.add_argument("--layers", type=int, default=8, help="the student's layers, of the teacher's 30")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    teacher = download_model()
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    print(describe_processor())
    with tempfile.TemporaryDirectory() as folder:
        save_student(teacher, student := f"{folder}/student", arguments.layers)
        for workload in arguments.workloads:
            print(workload, flush=True)
            compare(*job_of(workload, student, teacher, arguments), Path(folder) / "samples.jsonl", arguments)


if __name__ == "__main__":
    main()
