"""`finetune run` beside TRL's SFTTrainer: the same tokens in the same steps, in alternating runs.

Both start as a user starts them, on this machine's first GPU if it has one. The first step counts as warm-up.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from finetune_api.spec.sources import ModelSpec
from finetune_trainer.modeling.work import Work
from finetune_trainer.sources.model_facts import read_model_facts

BATCH = 8
TRL_MODES = {
    "one-by-one": (1, False),
    "padded-pairs": (2, False),
    "padded": (BATCH, False),
    "padding-free": (BATCH, True),
}
WORKLOADS = ("full", "lora", "shared-prefix")
WORDS = ("apples", "cost", "each", "she", "buys", "twice", "as", "many", "and", "sells", "half", "so", "total", "is")


@dataclass
class Run:
    losses: list
    tokens_per_second: float
    startup_seconds: float
    first_step_done_seconds: float
    peak_gigabytes: float


def words(count):
    return " ".join(random.choices(WORDS, k=count))


def tokenized_rows(tokenizer, pairs, system):
    for question, answer in pairs:
        chat = [*system, {"role": "user", "content": question}]
        prompt = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": answer}])["input_ids"]
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def run(spec, rows, mode=None, runtime=None):
    """Ours, or TRL in a mode. It is ended one step early, so that neither saving nor export is measured."""
    steps = spec["training"]["maxSteps"] - 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        spec = spec | {"dataset": {"uri": f"{folder}/rows.jsonl"}, "output": {"uri": f"{folder}/out"}}
        metrics, log = folder / "out" / "metrics.jsonl", folder / "log"
        started, first_step_done, lines = time.perf_counter(), None, []
        with log.open("w") as output:
            command = command_for(spec, mode, runtime or {}, folder)
            process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=Path(__file__).parent)
        try:
            while len(lines) < steps:
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
                lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
                first_step_done = first_step_done or (lines and time.perf_counter() - started)
            peak = sum(map(peak_kilobytes, [process, *process.children(recursive=True)])) / 1e6
        finally:
            family = [*process.children(recursive=True), process] if process.poll() is None else []
            for member in family:
                member.kill()
            psutil.wait_procs(family, timeout=10)
    lines = [json.loads(line) for line in lines[:steps]]
    seconds = [line.get("seconds") or line["tokens"] / line["tokensPerSecond"] for line in lines]
    tokens = sum(len(row["input_ids"]) for row in rows[BATCH : steps * BATCH])
    losses = [line["loss"] for line in lines]
    return Run(losses, tokens / sum(seconds[1:]), first_step_done - seconds[0], first_step_done, peak)


def command_for(spec, mode, runtime, folder):
    if mode:
        job = dict(zip(("microBatch", "paddingFree"), TRL_MODES[mode], strict=True), spec=spec)
        return [
            sys.executable,
            "-c",
            "import json, sys, trl_run; trl_run.train(json.loads(sys.argv[1]))",
            json.dumps(job),
        ]
    manifest = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": "speed"}}
    (folder / "job.yaml").write_text(json.dumps(manifest | {"spec": spec | {"runtime": runtime}}))
    return [sys.executable, "-m", "finetune_cli", "run", "-f", f"{folder}/job.yaml", "--processes", "1"]


def peak_kilobytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def matmul_flops():
    on_gpu = torch.cuda.is_available()
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) if on_gpu else torch.randn(2048, 2048)
    return 2 * len(square) ** 3 / min(timeit.repeat(lambda: (square @ square)[0, 0].item(), number=1, repeat=8))


def ceiling(model, rows, frozen):
    """Tokens a second if every operation of these rows ran at the speed of one large matmul."""
    lengths = [len(row["input_ids"]) for row in rows]
    targets = sum(label != -100 for row in rows for label in row["labels"])
    work = Work.of(read_model_facts(ModelSpec(uri=model), {}), frozen=frozen)
    return sum(lengths) * matmul_flops() / work.total(sum(lengths), sum(n * (n + 1) / 2 for n in lengths), targets)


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


def compare(workload, model, pairs, arguments):
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = list(tokenized_rows(tokenizer, pairs, [{"role": "system", "content": ""}]))
    prefix = 3 * sum(len(row["input_ids"]) for row in rows) // len(rows)
    system = [{"role": "system", "content": words(prefix)}] if workload == "shared-prefix" else []
    rows = list(tokenized_rows(tokenizer, pairs, system))
    training = {"batchSize": BATCH, "maxSteps": arguments.steps + 1, "shuffle": False, "schedule": "constant"}
    training |= {"warmupRatio": 0, "learningRate": 2e-4 if workload == "lora" else 2e-5}
    spec = {"model": {"uri": model}, "training": training} | ({"lora": {}} if workload == "lora" else {})

    print(workload, flush=True)
    tried = {mode: [run(spec, rows, mode)] for mode in arguments.modes}
    best = max(tried, key=lambda mode: tried[mode][0].tokens_per_second)
    ours = [run(spec, rows)]
    while len(ours) < arguments.repeats:
        tried[best].append(run(spec, rows, best))
        ours.append(run(spec, rows))
    theirs = {mode: describe(f"TRL, {mode}", runs) for mode, runs in tried.items()}
    speed = describe("finetune run", ours)
    if arguments.compile:
        describe("finetune run, compiled", [run(spec, rows, runtime={"compile": True})])
    limit = ceiling(model, rows[BATCH : arguments.steps * BATCH], frozen=workload == "lora")
    print(f"  {speed / theirs[best]:.2f} x TRL's best; {speed / limit:.0%} of the matmul ceiling, {limit:.0f} tokens/s")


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
        pairs = [
            (row["question"], row["answer"]) for row in map(json.loads, arguments.data.read_text().splitlines()[:count])
        ]
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]
    )
    os.environ.update(
        HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO", CUDA_VISIBLE_DEVICES=os.getenv("CUDA_VISIBLE_DEVICES", "0")
    )
    for workload in arguments.workloads:
        compare(workload, model, pairs, arguments)


if __name__ == "__main__":
    main()
