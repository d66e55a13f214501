"""Kills `finetune run` at random moments, and checks that every run still ends as the uninterrupted one does."""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil

from support.runs import Processes, TinyJob

STEPS = 24
MODEL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
"""Large enough for a save and an export to be caught in the act."""


class Victim:
    """One start of a job, seen from outside through its log and its output folder."""

    def __init__(self, job: TinyJob, processes: Processes, ranks: int) -> None:
        self.output = Path(job.output)
        self.attempt = len(list(self.output.glob(".attempts/*.json"))) + 1
        self.process = processes.start(job.command("--processes", str(ranks)))
        self.first_step_at: float | None = None

    def steps(self) -> int:
        steps = self.process.log().count(" tokens/s")
        if steps and self.first_step_at is None:
            self.first_step_at = time.monotonic()
        return steps

    def activity(self) -> str:
        if (self.output / f".attempts/{self.attempt}/model").exists() or (self.output / "model").exists():
            return "exporting"
        saves = self.output.glob(f"checkpoints/*-attempt-{self.attempt}")
        if any(not (folder / "manifest.json").exists() for folder in saves):
            return "saving"
        return "stepping" if self.steps() else "starting"

    def run_until(self, moment: str, chance: random.Random) -> bool:
        """False if the job ended first."""
        steps, started, delay = chance.randint(1, 10), time.monotonic(), chance.uniform(0, 6)
        reached = {
            "starting": lambda: time.monotonic() - started > delay,
            "stepping": lambda: self.steps() >= steps,
            "saving": lambda: self.steps() >= steps and self.activity() == "saving",
            "exporting": lambda: False,
        }[moment]
        while self.process.poll() is None:
            # Whatever the moment, half of the runs that reach their export die in it.
            if reached() or (self.activity() == "exporting" and steps % 2):
                time.sleep(chance.uniform(0, 0.02))
                return self.process.poll() is None
            time.sleep(0.005)
        return False

    def kill(self, chance: random.Random) -> None:
        """The launcher or one of the ranks."""
        launcher = psutil.Process(self.process.pid)
        with suppress(psutil.NoSuchProcess):
            chance.choice([launcher, *launcher.children()]).kill()
        self.process.wait()


def check_whole(job: TinyJob, reference: TinyJob) -> None:
    """Holds at every moment: no step twice or wrong, and no model but the right one."""
    curve = job.curve()
    assert curve == reference.curve()[: len(curve)], "the metrics differ from the uninterrupted run's"
    if (job.output / "model").exists():
        weights = "model/model.safetensors"
        assert (job.output / weights).read_bytes() == (reference.output / weights).read_bytes(), "the export differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    kills: Counter[str] = Counter()
    recoveries, finished = [], 0
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder), print_logs=False) as processes:
        sections = {"training": {"maxSteps": STEPS}, "checkpoint": {"everySteps": 3}}
        reference = TinyJob.create(Path(folder), model_settings=MODEL, **sections)
        assert processes.finish(Victim(reference, processes, options.processes).process) == 0
        job, killed_at = reference.variant("victim"), None
        while kills.total() < options.kills or job.output.exists():
            victim = Victim(job, processes, options.processes)
            moment = chance.choices(["starting", "stepping", "saving", "exporting"], [1, 3, 4, 2])[0]
            due = kills.total() < options.kills and victim.run_until(moment, chance)
            if killed_at and victim.first_step_at:
                recoveries.append(victim.first_step_at - killed_at)
            killed_at = time.monotonic() if due else None
            if due:
                activity = victim.activity()
                victim.kill(chance)
                kills[activity] += 1
                check_whole(job, reference)
                continue
            assert processes.finish(victim.process) == 0, victim.process.log()
            assert len(job.metrics()) == STEPS
            assert job.record()["export"]
            check_whole(job, reference)
            finished += 1
            shutil.rmtree(job.output)
    print(f"{kills.total()} kills: " + ", ".join(f"{count} while {doing}" for doing, count in kills.most_common()))
    print(f"{finished} runs, each ending with the uninterrupted run's metrics and weights, bit for bit")
    if recoveries:
        print(f"from a kill to the next step: median {median(recoveries):.1f} s, longest {max(recoveries):.1f} s")


if __name__ == "__main__":
    main()
