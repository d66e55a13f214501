"""Checks that the GPUs can be opened, and runs the doctor's ranks, which may crash or hang."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from finetune_trainer.base import devices
from finetune_trainer.doctor.results import CheckResult, DoctorJobs, Findings
from finetune_trainer.launch.node import rank_environment

SECONDS_FOR_A_CHECK = 600
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_LOG_LINES = 30


def check_device_access(gpus: int) -> CheckResult:
    """Checks that torch can use the machine's GPUs. A machine without GPUs passes."""
    present = [file for name in ("nvidiactl", "kfd") if (file := devices.DEVICE_FOLDER / name).exists()]
    masks = [name for name in _MASKS if name in os.environ]
    if gpus:
        passed, detail = True, f"torch sees {gpus} GPU(s)"
    elif problem := devices.device_access_problem():
        passed, detail = False, problem
    elif present and not masks:
        advice = "Check the driver, and that torch is built for this vendor."
        passed, detail = False, f"{present[0]} exists, but torch {torch.__version__} sees no GPU. {advice}"
    else:
        passed, detail = True, f"{masks[0]} hides the GPUs" if present else "this machine has no GPU"
    return CheckResult(name="device access", passed=passed, detail=detail)


def examine(jobs: DoctorJobs, folder: Path, on_check: Callable[[str], None]) -> tuple[Findings, str]:
    """Returns the findings, and the end of the ranks' log. `on_check` is told the name of each check as it begins."""
    plan = jobs.full.plan
    assert plan is not None
    (folder / "jobs.json").write_text(jobs.model_dump_json())
    Findings().save(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # -P keeps files in the user's folder from shadowing libraries.
    python = [sys.executable, "-P", "-m"]
    torchrun = ["torch.distributed.run", f"--nproc-per-node={plan.ranks}", f"--master-port={port}", "--no-python"]
    command = [*python, *torchrun, *python, "finetune_trainer.doctor.rank", str(folder)]
    environment = rank_environment(jobs.full, plan)
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT) as agent,
    ):
        try:
            ending = _follow(agent, folder, on_check)
        finally:
            agent.terminate()
    findings = Findings.load(folder)
    if findings.running is not None:
        unfinished = CheckResult(name=findings.running, passed=False, detail=f"{ending}, so later checks did not run")
        findings = findings.model_copy(update={"checks": [*findings.checks, unfinished]})
    lines = (folder / "log").read_text(errors="replace").splitlines()
    return findings, "\n".join(lines[-_LOG_LINES:])


def _follow(agent: "subprocess.Popen[bytes]", folder: Path, on_check: Callable[[str], None]) -> str:
    """Waits until the ranks exit or hang, and returns the explanation to give if a check was left unfinished."""
    running, deadline = None, time.monotonic() + SECONDS_FOR_A_CHECK
    while agent.poll() is None:
        if (now_running := Findings.load(folder).running) and now_running != running:
            running, deadline = now_running, time.monotonic() + SECONDS_FOR_A_CHECK
            on_check(now_running)
        if time.monotonic() > deadline:
            return f"it hung for {SECONDS_FOR_A_CHECK} s"
        time.sleep(0.1)
    return "a rank crashed"
