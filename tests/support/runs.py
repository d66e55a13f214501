"""A tiny job on disk, and ways to run it: in forked ranks, or as the real commands."""

import json
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch.distributed as dist
import yaml
from safetensors.torch import load

from finetune_api.assignment import Assignment
from finetune_api.manifest import load_manifest
from finetune_operator.placement import LocalMachine, plan_local
from finetune_trainer.base.mailbox import Mailbox, RankChannel
from finetune_trainer.base.storage.locations import resolve, resolve_mounted
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.monitoring.report.page import page_template
from finetune_trainer.monitoring.utilization import measure_cpu_flops
from finetune_trainer.output.files import list_names
from finetune_trainer.output.ownership import acquire_output, heartbeating
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.training.loop import train
from support.forked_runs import start_command
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.tokenizers import save_tiny_tokenizer

DEADLINE_SECONDS = 300


def write_rows(path, count, seed=0):
    chance = random.Random(seed)
    pairs = [[chance.randrange(10 ** chance.randint(1, 9)) for _ in range(2)] for _ in range(count)]
    rows = [{"prompt": f"What is {a} and {b}?", "completion": f"It is {a + b}."} for a, b in pairs]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


@dataclass(frozen=True)
class TinyJob:
    """14 rows in steps of 4, so each epoch has 4 steps and the last is short."""

    manifest: Path

    @classmethod
    def create(cls, folder, family="llama", model_settings=None, **sections):
        save_tiny_tokenizer(save_tiny_model(folder / "base", family, **model_settings or {}))
        write_rows(folder / "rows.jsonl", 14)
        spec = {
            "model": {"uri": "base"},
            "dataset": {"uri": "rows.jsonl"},
            "training": {"batchSize": 4, "learningRate": 3e-3},
        }
        return cls.write(folder, "job", spec).variant("job", **sections)

    def variant(self, name, **sections):
        """The same model and data, with changed settings and an output of its own."""
        spec = yaml.safe_load(self.manifest.read_text())["spec"]
        spec["output"] = spec.get("output", {}) | {"uri": f"{name}-output"}
        changed = {section: spec.get(section, {}) | fields for section, fields in sections.items()}
        return self.write(self.manifest.parent, name, spec | changed)

    @classmethod
    def write(cls, folder, name, spec):
        document = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": name}}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(document | {"spec": spec}))
        return cls(folder / f"{name}.yaml")

    @property
    def base(self):
        return self.manifest.parent / "base"

    @property
    def output(self):
        return resolve_mounted(load_manifest(self.manifest).spec.output.uri, {}, {})

    def metrics(self):
        path = self.output / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def curve(self):
        """The metrics that must not depend on timing."""
        return [{k: v for k, v in line.items() if k not in ("tokensPerSecond", "mfu")} for line in self.metrics()]

    def record(self):
        return json.loads((self.output / "run.json").read_text())

    def weights(self):
        files = (self.output / "model").glob("*.safetensors")
        return {name: tensor for file in files for name, tensor in load(file.read_bytes()).items()}

    def checkpoints(self):
        return list_names(self.output / "checkpoints")

    def planned(self, ranks=1, **fields):
        """A prepared assignment with its plan."""
        manifest = load_manifest(self.manifest)
        assignment = Assignment(name=manifest.name, spec=manifest.spec, **fields)
        plan = plan_local(manifest.spec, prepare(assignment), LocalMachine(), ranks)
        return assignment.model_copy(update={"plan": plan})

    def train(self, ranks=1, before=lambda phase, step, channel: None, after=lambda: None, plan=None, **fields):
        """Runs the loop in forked ranks, which call `before` ahead of each piece of work and `after` at the end.

        `plan` changes fields of the plan. Returns rank 0's result, its progress and what `after` gave.
        """
        # Both are cached, so the forked ranks of every job inherit the results.
        measure_cpu_flops()
        page_template()
        assignment = self.planned(ranks, **fields)
        assignment = assignment.model_copy(update={"plan": assignment.plan.model_copy(update=plan)})
        attempt = acquire_output(resolve(assignment.spec.output.uri, assignment), assignment)
        try:
            with tempfile.TemporaryDirectory() as folder:
                return run_ranks(ranks, _train_rank, assignment, attempt, Mailbox(Path(folder)), before, after)[0]
        finally:
            with heartbeating(attempt, lambda: False, lambda: None):
                pass

    def run(self, *options):
        """Runs `finetune run` to its end in forked processes, and returns what it printed."""
        with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
            run = processes.fork("run", "-f", self.manifest, *options)
            assert processes.finish(run) == 0
            return run.log()

    def command(self, *options):
        return [sys.executable, "-m", "finetune_cli", "run", "-f", str(self.manifest), *options]


def _train_rank(assignment, attempt, mailbox, before, after):
    class Hooked(RankChannel):
        def begin(self, phase, step):
            before(phase, step, self)

    progress_state = ProgressState()
    # A connection to S3 does not survive a fork.
    attempt = type(attempt)(resolve(assignment.spec.output.uri, assignment), attempt.number)
    return (
        train(assignment, attempt, Hooked(mailbox, dist.get_rank()), progress_state),
        progress_state.progress,
        after(),
    )


class Killed(Exception):
    """Ends forked ranks with no chance to save."""


def kill_at(step, phase="stepping"):
    def before(current_phase, current_step, _):
        if (current_phase, current_step) == (phase, step):
            raise Killed

    return before


class Processes:
    """Starts commands, and ends those that a failed test leaves."""

    def __init__(self, folder, print_logs=True):
        self._folder, self._print_logs, self._started = folder, print_logs, []

    def start(self, command, **options):
        log = self._folder / f"process-{len(self._started)}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(command, stdout=stream, stderr=stream, **options)
        process.log = log.read_text
        self._started.append(process)
        return process

    def fork(self, *arguments, temporary_folder=None):
        """Starts `finetune` with these arguments, without its imports."""
        log = self._folder / f"process-{len(self._started)}.log"
        process = start_command(arguments, log, temporary_folder)
        process.log = log.read_text
        self._started.append(process)
        return process

    def finish(self, process):
        return process.wait(DEADLINE_SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.send_signal(signal.SIGKILL)
            process.wait()
            if self._print_logs:
                print(process.log())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def contents(folder):
    """Every result in an output. `.work` is a cache, and `.attempts` is each attempt's own."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not {".work", ".attempts"} & set(path.parts)}
