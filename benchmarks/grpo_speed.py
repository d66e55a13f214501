"""GRPO with LoRA by `finetune run` beside TRL's GRPOTrainer, on the same prompts and reward, sampling included.

Each step takes 2 prompts and samples 8 answers to each. The two trainers draw other answers, so their losses cannot be
compared here; tests/trainer/rollouts compares their gradients. Both get the same matmuls. Figures are medians of the
runs, and ours is compared with TRL's fastest mode.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from processor import describe_processor
from timed_runs import alternate, finetune_command, run_to_last_step
from workloads import download_model, words, write_job

from support import giving_task

TRL_MODES = {f"{count} at a time": {"micro_batch": count} for count in (16, 8, 4, 2)}
NEVER_TIES = """
def position(completions, **columns):
    return [float(index % 8) for index in range(len(completions))]
"""


class Workload(NamedTuple):
    rows: list
    rewards: str
    settings: dict
    steps: int


class Run(NamedTuple):
    speed: float
    """In steps a second."""
    gigabytes: float
    lines: list


def workload(name, data):
    if name == "giving":
        return Workload(list(giving_task.rows(18)), giving_task.REWARDS, giving_task.SETTINGS, steps=8)
    lines = data.read_text().splitlines()[:8] if data else ()
    questions = [json.loads(line)["question"] for line in lines] or [words(55) for _ in range(8)]
    settings = {"graders": [{"function": "rewards:position"}], "generation": {"maxNewTokens": 64}}
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    return Workload(rows, NEVER_TIES, giving_task.SETTINGS | settings, steps=3)


def timed(mode, model, work):
    """The run has one step more, so that it can be ended before it saves anything."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rewards.py").write_text(work.rewards)
        training = giving_task.TRAINING | {"maxSteps": work.steps + 1, "shuffle": False}
        spec = {"model": {"uri": model}, "code": {"uri": f"{folder}/rewards.py"}, "training": training}
        manifest = write_job(folder, spec | work.settings, work.rows)
        if mode is None:
            command = finetune_command(manifest)
        else:
            job = json.dumps({"spec": json.loads(manifest.read_text())["spec"], "mode": mode})
            command = [
                sys.executable,
                "-c",
                "import json, sys, trl_grpo_run as r; r.train(json.loads(sys.argv[1]))",
                job,
            ]
        lines, _, gigabytes, _ = run_to_last_step(command, folder, work.steps)
    seconds = sum(line.get("seconds") or line["tokens"] / line["tokensPerSecond"] for line in lines)
    return Run(work.steps / seconds, gigabytes, lines)


def compare(model, work, arguments):
    run = partial(timed, model=model, work=work)
    theirs = {f"TRL, {name}": partial(run, TRL_MODES[name]) for name in arguments.modes}
    runs = alternate({"finetune run": partial(run, None)}, theirs, arguments.repeats)
    speeds = {name: median(run.speed for run in own) for name, own in runs.items()}
    for name, own in runs.items():
        each = ", ".join(f"{1 / run.speed:.2f}" for run in own)
        print(f"  {name}: {1 / speeds[name]:.2f} s a step ({each}), {median(run.gigabytes for run in own):.2f} GB")
    ours = runs["finetune run"][0].lines
    tied, length = (fmean(line[name] for line in ours) for name in ("tiedGroups", "answerLength"))
    print(f"  Of our groups {tied:.0%} tied, and our answers had {length:.1f} tokens")
    print(f"  {speeds.pop('finetune run') / max(speeds.values()):.2f} x TRL's best", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with a question in each row; else random words")
    parser.add_argument("--workloads", nargs="+", choices=("giving", "questions"), default=["giving", "questions"])
    parser.add_argument("--modes", nargs="+", choices=TRL_MODES, default=list(TRL_MODES))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = download_model()
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    print(describe_processor())
    for name in arguments.workloads:
        print(name, flush=True)
        compare(model, workload(name, arguments.data), arguments)


if __name__ == "__main__":
    main()
