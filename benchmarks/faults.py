"""Kills `finetune run` at seeded moments, and checks that every run still ends as the undisturbed one does."""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
# The ranks are forked, so they get the settings with which this process imports the libraries.
os.environ.update(OMP_NUM_THREADS="1", USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import peft.tuners.lora.bnb  # noqa: F401
import psutil

from finetune_trainer.base.mailbox import Mailbox
from finetune_trainer.output.checkpoints.catalog import committed_checkpoints
from support.forked_runs import start_command
from support.runs import DEADLINE_SECONDS, TinyJob, write_rows

STEPS = 16
MODEL = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 2}
"""Large enough for a save and an export to be caught in the act."""
HELD_OUT = {"dataset": {"evalUri": "held-out.jsonl"}, "output": {"select": "best"}}
WORKLOADS = {
    "full": HELD_OUT,
    "lora": {"lora": {"rank": 16, "dropout": 0.1}, "output": {"merged": True}},
    "dpo": {"dataset": {"uri": "pairs.jsonl"}, "training": {"objective": "dpo", "learningRate": 1e-4}},
}
MOMENTS = {"loading": 1, "scoring": 4, "stepping": 3, "saving": 4, "exporting": 3}
"""How often each is aimed at. A start that will not come to the chosen one is killed in its next step or its export."""


class Start:
    """One start of a job, seen from outside through its output folder and its ranks' heartbeats."""

    def __init__(self, job, ranks):
        self.job, self.output, self.log = job, job.output, job.manifest.with_suffix(".log")
        self.attempt = len(list(self.output.glob(".attempts/*.json"))) + 1
        self.temporary = job.manifest.with_suffix(".tmp")
        shutil.rmtree(self.temporary, ignore_errors=True)
        self.temporary.mkdir()
        self.began = time.monotonic()
        arguments = ["run", "-f", str(job.manifest), "--processes", str(ranks)]
        self.process = start_command(arguments, self.log, self.temporary)

    def watch(self):
        """Yields what the job does, and at which step, until it ends."""
        while self.process.poll() is None:
            assert time.monotonic() - self.began < DEADLINE_SECONDS, f"the job hangs:\n{self.log.read_text()}"
            with suppress(FileNotFoundError):  # The launcher removes its mailbox as it ends.
                yield self._activity()
            time.sleep(0.01)

    def _activity(self):
        heartbeats = (Mailbox(folder).heartbeats().get(0) for folder in self.temporary.glob("finetune-*"))
        heartbeat = next(filter(None, heartbeats), None)
        if heartbeat is None:
            return "loading", 0
        saves = self.output.glob(f"checkpoints/*-attempt-{self.attempt}")
        is_saving = any(not (folder / "manifest.json").exists() for folder in saves)
        return "saving" if is_saving else heartbeat.activity, heartbeat.step

    def finish(self):
        """Returns the seconds that each activity took."""
        seconds, before = Counter(), self.began
        for activity, _ in self.watch():
            seconds[activity] += time.monotonic() - before
            before = time.monotonic()
        assert self.process.poll() == 0, self.log.read_text()
        return seconds

    def kill_at_random(self, seconds, chance):
        """Kills the launcher or a rank. Returns what the job was doing, or None if it ended first."""
        moments = {moment: weight for moment, weight in MOMENTS.items() if moment in seconds}
        (moment,) = chance.choices(list(moments), list(moments.values()))
        from_step = newest_step(self.job) + chance.randint(1, 4) if moment in ("stepping", "saving") else 0
        share, victim, due = chance.random(), chance.random(), None
        for activity, step in self.watch():
            has_passed = activity == "exporting" or (moment == "scoring" and step)
            if due is None and ((activity == moment and step >= from_step) or has_passed):
                # The kill falls anywhere within the activity. A step or a save lasts a few hundredths of a second.
                span = 0.02 if activity in ("stepping", "saving", "evaluating") else seconds[activity]
                due = time.monotonic() + share * span
            if due and time.monotonic() >= due and self._kill(victim):
                return activity
        return None

    def _kill(self, choice):
        try:
            launcher = psutil.Process(self.process.pid)
            processes = [launcher, *launcher.children()]
            processes[int(choice * len(processes))].kill()
        except psutil.NoSuchProcess:
            return False
        # The next start does not wait for the ranks of a killed launcher, as a user's would not.
        return self.process.wait(DEADLINE_SECONDS) != 0


def newest_step(job):
    return max((checkpoint.step for checkpoint in committed_checkpoints(job.output)), default=0)


def exported_weights(job, folder):
    return {file.name: file.read_bytes() for file in (job.output / folder).glob("*.safetensors")}


def check_whole(job, reference):
    """Holds at every moment: no step twice or wrong, and no export but the right one."""
    curve = job.curve()
    assert curve == reference.curve()[: len(curve)], "the metrics differ from the undisturbed run's"
    for folder in ("model", "merged"):
        if (job.output / folder).exists():
            assert exported_weights(job, folder) == exported_weights(reference, folder), f"{folder}/ differs"


def check_finished(job, reference):
    check_whole(job, reference)
    assert len(job.metrics()) == STEPS
    assert job.record()["export"].keys() == reference.record()["export"].keys()
    assert all((job.output / name).exists() for name in job.record()["export"])


def survive(reference, count, ranks, chance):
    """Kills runs of one job `count` times, and finishes each. Returns the kills by activity, and the number of runs."""
    seconds = Start(reference, ranks).finish()
    job, kills, runs = reference.variant("victim"), Counter(), 0
    while kills.total() < count or job.output.exists():
        saved, start = newest_step(job), Start(job, ranks)
        if kills.total() < count and (activity := start.kill_at_random(seconds, chance)):
            kills[activity] += 1
            assert newest_step(job) >= saved, "a committed checkpoint is lost"
            check_whole(job, reference)
            continue
        start.finish()
        check_finished(job, reference)
        runs += 1
        shutil.rmtree(job.output)
    return kills, runs


def write_data(folder):
    write_rows(folder / "held-out.jsonl", 4, seed=1)
    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "It is unknown."} for row in rows]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="in all, divided evenly over the workloads")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # A failed assertion leaves this folder, with the output and the log of the start that failed.
    folder = Path(tempfile.mkdtemp(prefix="faults-"))
    sections = {"training": {"maxSteps": STEPS}, "checkpoint": {"everySteps": 2}}
    common = TinyJob.create(folder, model_settings=MODEL, **sections)
    write_data(folder)
    for name in options.workloads:
        count, chance = -(-options.kills // len(options.workloads)), random.Random(f"{options.seed} {name}")
        kills, runs = survive(common.variant(name, **WORKLOADS[name]), count, options.processes, chance)
        moments = ", ".join(f"{times} while {activity}" for activity, times in kills.most_common())
        print(f"{name}: {kills.total()} kills in {runs} runs: {moments}", flush=True)
    print("Every run ended with the undisturbed run's metrics and weights, bit for bit.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
