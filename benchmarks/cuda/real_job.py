"""`finetune run` trains a real model with LoRA in bf16 through the CUDA path, is stopped, resumes and exports.

Its losses are compared with those of the same job on the CPU in fp32, and the exit code is 1 if they differ by more
than rounding. That is twice the distance between the losses of stock transformers in bf16 and in fp32 on the same rows.
Run it as `hack/standin.sh python benchmarks/cuda/real_job.py`.
"""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import torch
from transformers import AutoModelForCausalLM

from finetune_cli.run import INTERRUPTED_EXIT
from finetune_trainer.preparation.records import open_prepared
from support.runs import Processes, TinyJob, wait_until
from support.stock import stock_loss

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_ROWS = [
    {"question": "A box holds 6 eggs. How many are in 7 boxes?", "answer": "7 boxes hold 7 * 6 = 42 eggs.\n#### 42"},
    {"question": "Mia has $20 and spends $13. How much is left?", "answer": "She has 20 - 13 = $7 left.\n#### 7"},
    {"question": "4 friends share 36 plums. How many does each get?", "answer": "Each gets 36 / 4 = 9 plums.\n#### 9"},
    {"question": "A bus has 18 riders, and 9 get on. How many ride now?", "answer": "Now 18 + 9 = 27 ride.\n#### 27"},
]
EPOCHS, STOP_AFTER_STEP = 3, 4


def write_jobs(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    training = {"epochs": EPOCHS, "batchSize": 1, "shuffle": False, "schedule": "constant", "warmupRatio": 0}
    training |= {"learningRate": 2e-4}
    spec = {"model": {"uri": MODEL}, "dataset": {"uri": "rows.jsonl"}, "lora": {}, "training": training}
    job = TinyJob.write(folder, "job", spec)
    return job.variant("cuda", runtime={"precision": "bf16"}), job.variant("cpu", resources={"gpus": 0})


def run_stopped_and_resumed(job, processes):
    first = processes.start(job.command())
    wait_until(lambda: len(job.metrics()) >= STOP_AFTER_STEP or first.poll() is not None, "the first steps")
    first.send_signal(signal.SIGTERM)
    assert processes.finish(first) == INTERRUPTED_EXIT, first.log()
    second = processes.start(job.command())
    assert processes.finish(second) == 0, second.log()


def run_without_standin(job, processes):
    environment = {name: value for name, value in os.environ.items() if name not in ("LD_PRELOAD", "LD_LIBRARY_PATH")}
    paths = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if Path(path).name != "standin"]
    process = processes.start(job.command(), env=environment | {"PYTHONPATH": os.pathsep.join(paths)})
    assert processes.finish(process) == 0, process.log()


@torch.no_grad()
def stock_losses(prepared, dtype):
    """The base model's loss on each row, on the CPU.

    Training stock PEFT in bf16 would allow several times as much. It adds an adapter's output to a result that is
    already rounded, which loses most of a young adapter, and so it falls behind its own run in fp32.
    """
    model = AutoModelForCausalLM.from_pretrained(prepared.model_dir, dtype=dtype)
    return torch.stack([stock_loss(model, [[part.tolist() for part in sequence]]) for (sequence,) in prepared.train])


def losses_of(job):
    return torch.tensor([line["loss"] for line in job.metrics() if "loss" in line])


def distance(losses, reference):
    return float((losses - reference).square().mean().sqrt())


def describe(job):
    record = job.record()
    runtime, resumed_from = record["runtime"], record["starts"][-1]["fromStep"]
    assert 0 < resumed_from < record["totalSteps"], "the job was not stopped between its first and last steps"
    assert record["plan"]["vendor"] == "nvidia", "the job did not take the CUDA path"
    speed = statistics.median(line["tokensPerSecond"] for line in job.metrics() if "loss" in line)
    print(f"{runtime['attention']}, with fused {', '.join(runtime['fusedLayers'])}; {speed:.0f} tokens/s")
    print(f"resumed from step {resumed_from} of {record['totalSteps']}; export check: {record['exportChecks']}")


def run(on_cuda, on_cpu, logs):
    with Processes(logs, print_logs=False) as processes:
        run_stopped_and_resumed(on_cuda, processes)
        run_without_standin(on_cpu, processes)


def losses_agree(on_cuda, on_cpu):
    prepared = open_prepared(on_cpu.planned())
    rounding = distance(stock_losses(prepared, torch.bfloat16), stock_losses(prepared, torch.float32))
    cuda, cpu = losses_of(on_cuda), losses_of(on_cpu)
    print("CUDA path, bf16:", *(f"{loss:.4f}" for loss in cuda))
    print("CPU, fp32:      ", *(f"{loss:.4f}" for loss in cpu))
    print(f"root mean square distance: {distance(cuda, cpu):.4f}; stock transformers' bf16 to fp32: {rounding:.4f}")
    return distance(cuda, cpu) <= 2 * rounding


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help=f"a JSON Lines file, whose {len(OWN_ROWS)} shortest rows are trained")
    parser.add_argument("--keep", type=Path, help="a new folder in which the jobs and their logs stay")
    options = parser.parse_args()
    rows = OWN_ROWS
    if options.data:
        lines = sorted(filter(str.strip, options.data.read_text().split("\n")), key=len)
        rows = [json.loads(line) for line in lines[: len(OWN_ROWS)]]
    if options.keep:
        options.keep.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        on_cuda, on_cpu = write_jobs(folder, rows)
        run(on_cuda, on_cpu, logs=folder)
        describe(on_cuda)
        if not losses_agree(on_cuda, on_cpu):
            sys.exit("The losses differ by more than rounding.")


if __name__ == "__main__":
    main()
