"""Starting either trainer of a speed benchmark in a fresh process, and reading its times, memory and losses."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from workloads import BATCH, write_job

from finetune_api.assignment import Assignment
from finetune_api.manifest import load_manifest
from finetune_trainer.preparation.prepare import prepare

CLOSE_ENOUGH = 0.85  # Runs vary, so one run cannot tell modes apart that are nearer than this.


class TrlMode(NamedTuple):
    micro_batch: int
    padding_free: bool
    weights: str = "float32"
    gpu_kernels: bool = False
    """Whether TRL gets bf16 arithmetic, varlen attention and Liger."""
    checkpointing: bool = False


TRL_MODES = {
    "one-by-one": TrlMode(1, padding_free=False),
    "padded-pairs": TrlMode(2, padding_free=False),
    "padded": TrlMode(BATCH, padding_free=False),
    "padding-free": TrlMode(BATCH, padding_free=True),
}


class OutOfMemory(Exception):
    """The run did not fit the GPU."""


@dataclass
class Run:
    losses: list
    speed: float
    """In tokens a second."""
    startup_seconds: float
    first_step_done_seconds: float
    peak_gigabytes: float
    peak_gpu_gigabytes: float
    """What the driver reports, so it includes the context and the blocks that the allocator caches."""


def _first_runs(contestants):
    """One run of each of TRL's modes that fits the GPU."""
    runs = {}
    for name, run in contestants.items():
        try:
            runs[name] = [run()]
        except OutOfMemory:
            print(f"  {name}: out of memory", flush=True)
    return runs


def alternate(ours, theirs, repeats, last_resorts=None):
    """Every contestant's runs. After the first round, only the modes of TRL that may be its best go on.

    A contestant is a function whose result has a `speed`. `last_resorts` run only if none of `theirs` fits the GPU.
    """
    last_resorts = last_resorts or {}
    our_runs = {name: [run()] for name, run in ours.items()}
    their_runs = _first_runs(theirs) or _first_runs(last_resorts)
    if not their_runs:
        sys.exit("No mode of TRL fits this GPU.")
    contestants, runs = ours | theirs | last_resorts, our_runs | their_runs
    remaining = list(their_runs)
    for _ in range(repeats - 1):
        speeds = {name: max(run.speed for run in runs[name]) for name in remaining}
        remaining = [name for name in remaining if speeds[name] >= CLOSE_ENOUGH * max(speeds.values())]
        for name in [*ours, *remaining]:
            runs[name].append(contestants[name]())
    return runs


def finetune_command(manifest):
    """Prepares the data first, as TRL is given its rows tokenized."""
    prepare(Assignment(name="speed", spec=load_manifest(manifest).spec))
    return [sys.executable, "-m", "finetune_cli", "run", "-f", str(manifest), "--processes", "1"]


def trl_command(mode, manifest):
    spec = json.loads(manifest.read_text())["spec"]
    job = {"spec": spec, "mode": mode._asdict()}
    return [sys.executable, "-c", "import json, sys, trl_run; trl_run.train(json.loads(sys.argv[1]))", json.dumps(job)]


def timed_run(command_for, spec, rows, steps):
    """The run is ended before its last step, so that neither saving nor export is measured."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = command_for(write_job(folder, spec, rows))
        time.sleep(3)  # A virtual machine hands over pages faster while the last run's are still warm.
        metrics, log = folder / "out" / "metrics.jsonl", folder / "log"
        gpu_before = gpu_peak = _gpu_bytes_in_use()
        started, first_step_done, lines = time.perf_counter(), None, []
        with log.open("w") as output:
            process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=Path(__file__).parent)
        try:
            while len(lines) < steps:
                if process.poll() is not None:
                    if "OutOfMemoryError" in log.read_text():
                        raise OutOfMemory(log.read_text())
                    sys.exit(log.read_text())
                time.sleep(0.1)
                gpu_peak = max(gpu_peak, _gpu_bytes_in_use())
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
    speed = tokens / sum(seconds[1:])
    return Run(losses, speed, first_step_done - seconds[0], first_step_done, peak, (gpu_peak - gpu_before) / 1e9)


def run_to_last_step(command, folder, steps):
    """Returns the steps' metrics, the log, the peak memory of all the command's processes, and its seconds."""
    started = time.perf_counter()
    metrics, log = folder / "out/metrics.jsonl", folder / "log"
    with log.open("w") as output:
        environment = os.environ | {"FINETUNE_LOG_FORMAT": "json"}
        process = psutil.Popen(command, stdout=output, stderr=output, cwd=Path(__file__).parent, env=environment)
    lines, peak = [], 0
    try:
        while len(lines) < steps:
            if process.poll() is not None:
                sys.exit(log.read_text())
            peak = max(peak, sum(map(peak_kilobytes, [process, *process.children(recursive=True)])))
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            time.sleep(0.1)
        seconds = time.perf_counter() - started
    finally:
        family = [*process.children(recursive=True), process] if process.poll() is None else []
        for member in family:
            member.kill()
        psutil.wait_procs(family, timeout=10)
    return [json.loads(line) for line in lines[:steps]], log.read_text(), peak / 1e6, seconds


def _gpu_bytes_in_use():
    if not torch.cuda.is_available():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


def peak_kilobytes(process):
    """Zero for a process that has just ended."""
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(status.partition("VmHWM:")[2].split()[0]) if "VmHWM:" in status else 0
