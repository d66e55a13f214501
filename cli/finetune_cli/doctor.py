"""`finetune doctor`: tests this machine's GPUs, or its CPU, with the trainer's own code."""

import os
import platform
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finetune_api.printable import printable
from finetune_cli.options import Format, OutputFormat
from finetune_cli.output import emit, print_fields, print_note, print_table

if TYPE_CHECKING:
    from finetune_api.assignment import Assignment
    from finetune_api.plan import Plan
    from finetune_operator.placement import LocalMachine
    from finetune_trainer.doctor.results import DoctorJobs

_PACKAGES = ("triton", "flash-attn", "flash-attn-3", "flash-attn-4", "mamba-ssm", "causal-conv1d", "fla-core")


def doctor(
    output: OutputFormat = Format.TEXT,
    processes: Annotated[
        int | None, typer.Option(min=1, max=1024, help="The number of ranks. By default, one per GPU, or one on CPU.")
    ] = None,
) -> None:
    """Test this machine's GPUs, or else its CPU. It needs no network, model or data. Exits 1 if a check fails."""
    from finetune_trainer.base.environment import OFFLINE

    os.environ.update(OFFLINE, HF_HUB_DISABLE_PROGRESS_BARS="1")  # transformers reads these as it is imported.
    from finetune_cli.local_gpus import local_gpus
    from finetune_operator.placement import LocalMachine
    from finetune_trainer.base.limits import usable_memory
    from finetune_trainer.doctor.examination import check_device_access, examine

    machine = LocalMachine(local_gpus(), usable_memory())
    with tempfile.TemporaryDirectory(prefix="finetune-doctor-") as scratch:
        print_note("Creating test models with random weights")
        jobs = _plan_jobs(Path(scratch), machine, processes)
        findings, log = examine(jobs, Path(scratch), on_check=lambda name: print_note(f"Checking: {name}"))
    assert jobs.full.plan is not None
    checks = [check_device_access(len(machine.gpus)), *findings.checks]
    passed = all(check.passed for check in checks)
    report = {
        "device": _device(jobs.full.plan, machine),
        "precision": jobs.full.plan.precision,
        "versions": _versions(),
        **findings.model_dump(mode="json", exclude={"running"}),
        "checks": [check.to_wire() for check in checks],
        "log": None if passed else log,
    }
    if output == Format.TEXT:
        _print(report)
    else:
        emit(report, output)
    raise typer.Exit(0 if passed else 1)


def _plan_jobs(folder: Path, machine: "LocalMachine", processes: int | None) -> "DoctorJobs":
    from finetune_operator.placement import plan_local
    from finetune_trainer.doctor.jobs import write_small_jobs, write_speed_job
    from finetune_trainer.doctor.results import DoctorJobs
    from finetune_trainer.preparation.prepare import prepare

    def planned(job: "Assignment") -> "Assignment":
        return job.model_copy(update={"plan": plan_local(job.spec, prepare(job), machine, processes)})

    full, lora = map(planned, write_small_jobs(folder / "small"))
    assert full.plan is not None
    speed = planned(write_speed_job(folder / "wide", full.plan.ranks, on_gpu=bool(machine.gpus)))
    return DoctorJobs(full=full, lora=lora, speed=speed)


def _device(plan: "Plan", machine: "LocalMachine") -> str:
    from finetune_operator.placement.quantities import gib

    if not machine.gpus:
        return "cpu"
    gpu = machine.gpus[0]
    return f"{plan.ranks} x {gpu.name} ({gpu.architecture}, {gib(gpu.memory_bytes)})"


def _versions() -> dict[str, str]:
    from importlib.metadata import distributions

    import torch

    from finetune_trainer.output.record import library_versions

    versions = {"system": platform.platform(), "python": platform.python_version(), **library_versions()}
    versions |= {name: found.version for name in _PACKAGES for found in distributions(name=name)}
    runtimes = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    return versions | {name: version for name, version in runtimes.items() if version}


def _print(report: dict[str, Any]) -> None:
    from finetune_operator.placement.quantities import gib

    speed, mfu, peak = report["tokensPerSecond"], report["mfu"], report["peakMemoryBytes"]
    whose = "of the whole process" if report["device"] == "cpu" else "of tensors"
    print_fields(
        {
            "Device": f"{report['device']}, in {report['precision']}",
            "Versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
            "Not installed": ", ".join(report["notInstalled"]) or None,
            "Tokens/s": f"{speed:,.0f}" if speed else None,
            "MFU": f"{mfu:.0%}" if mfu else None,
            "Peak memory": f"{gib(peak)} {whose}" if peak else None,
            "Estimate": f"{gib(report['estimatedMemoryBytes'])} of tensors" if peak else None,
        }
    )
    print()
    print_table([("ok" if check["passed"] else "FAILED", check["name"], check["detail"]) for check in report["checks"]])
    if report["log"]:
        print(f"\nThe end of the log:\n{printable(report['log'])}")
