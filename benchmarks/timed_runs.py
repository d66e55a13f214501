"""Starting either trainer of `trainer_speed.py` in a fresh process, and reading its times, memory and losses."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from workloads import BATCH, write_job

from finetune_api.assignment import Assignment
from finetune_api.manifest import load_manifest
from finetune_trainer.training.prepare import prepare

TRL_MODES = {
    "one-by-one": (1, False),
    "padded-pairs": (2, False),
    "padded": (BATCH, False),
    "padding-free": (BATCH, True),
}


@dataclass
class Run:
    losses: list
    tokens_per_second: float
    startup_seconds: float
    first_step_done_seconds: float
    peak_gigabytes: float


def finetune_command(manifest):
    """Prepares the data first, as TRL is given its rows tokenized."""
    prepare(Assignment(name="speed", spec=load_manifest(manifest).spec))
    return [sys.executable, "-m", "finetune_cli", "run", "-f", str(manifest), "--processes", "1"]


def trl_command(mode, manifest, onednn=False):
    spec = json.loads(manifest.read_text())["spec"]
    job = dict(zip(("microBatch", "paddingFree"), TRL_MODES[mode], strict=True), spec=spec, onednn=onednn)
    return [sys.executable, "-c", "import json, sys, trl_run; trl_run.train(json.loads(sys.argv[1]))", json.dumps(job)]


def timed_run(command_for, spec, rows, steps):
    """The run is ended before its last step, so that neither saving nor export is measured."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = command_for(write_job(folder, spec, rows))
        time.sleep(3)  # A virtual machine hands over pages faster while the last run's are still warm.
        metrics, log = folder / "out" / "metrics.jsonl", folder / "log"
        started, first_step_done, lines = time.perf_counter(), None, []
        with log.open("w") as output:
            process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=Path(__file__).parent)
        try:
            while len(lines) < steps:
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
                lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
                first_step_done = first_step_done or (lines and time.perf_counter() - started)
            peak = sum(map(_peak_kilobytes, [process, *process.children(recursive=True)])) / 1e6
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


def _peak_kilobytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
