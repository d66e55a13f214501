"""`finetune run`: the pods' own prepare and train code, on this machine."""

import importlib.util
import os
import socket
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_cli.options import ManifestFile, Mounts, parse_mounts
from finetune_cli.output import RunFailed, print_fields, print_note

if TYPE_CHECKING:
    from finetune_api.assignment import Assignment
    from finetune_api.outcome import Outcome

INTERRUPTED_EXIT = 143
_GRACE_SECONDS = 24 * 3600
"""No kubelet follows SIGTERM with SIGKILL here, so the last step and its checkpoint may take their time."""


def run(
    file: ManifestFile,
    processes: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Ranks to start. One for each GPU, or one on CPU, by default.")
    ] = None,
    mount: Mounts = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /progress and /metrics on this port.")
    ] = None,
) -> None:
    """Train on this machine, without a cluster. Run it again to resume.

    SIGTERM or Ctrl-C saves a checkpoint and exits 143. A second Ctrl-C stops at once.
    """
    from finetune_trainer.launch.stopping import Interrupted, interrupt, on_stop_signal

    try:
        with on_stop_signal(interrupt):
            assignment = _assignment(file, mount, port)
            outcome = _prepare_and_train(assignment, processes)
    except Interrupted:
        raise typer.Exit(INTERRUPTED_EXIT) from None
    _conclude(assignment, outcome)


def _assignment(file: ManifestFile, mount: Mounts, port: int | None) -> "Assignment":
    from finetune_api.assignment import Assignment
    from finetune_api.manifest import load_manifest
    from finetune_api.spec.pod import PodSpec

    manifest = load_manifest(file)
    return Assignment(
        name=manifest.name,
        spec=manifest.spec.model_copy(update={"pod": PodSpec()}),
        claims=parse_mounts(mount),
        progress_port=port,
        grace_seconds=_GRACE_SECONDS,
    )


def _prepare_and_train(assignment: "Assignment", processes: int | None) -> "Outcome":
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")  # Only the ranks import it, so name the missing extra now.

    from finetune_cli.local_gpus import local_gpus
    from finetune_operator.placement import LocalMachine, plan_local
    from finetune_trainer.base.limits import usable_memory
    from finetune_trainer.launch.stages import prepare_stage, train_stage
    from finetune_trainer.monitoring.logs import FORMAT_VARIABLE, configure_logs

    os.environ.setdefault(FORMAT_VARIABLE, "text")
    configure_logs()
    outcome = prepare_stage(assignment)
    if outcome.result != "prepared":
        return outcome
    assert outcome.facts is not None
    gpus = () if assignment.spec.resources.gpus == 0 else local_gpus()
    plan = plan_local(assignment.spec, outcome.facts, LocalMachine(gpus, usable_memory()), processes)
    return train_stage(assignment.model_copy(update={"plan": plan, "master_port": _free_port()}), node=0)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _conclude(assignment: "Assignment", outcome: "Outcome") -> None:
    from finetune_api.reasons import BAD_INPUT

    if outcome.failure:
        error = outcome.failure.to_error()
        raise error if error.reason in BAD_INPUT else RunFailed(error)
    if outcome.result == "interrupted":
        checkpoint = outcome.progress and outcome.progress.checkpoint
        saved = f" after saving step {checkpoint.step}" if checkpoint else ""
        print_note(f"Stopped{saved}. Run the same command to resume.")
        raise typer.Exit(INTERRUPTED_EXIT)
    steps = outcome.progress.progress if outcome.progress else None
    output = assignment.spec.output.uri.rstrip("/")
    print_fields(
        {
            "Steps": steps and steps.step,
            "Loss": f"{steps.loss:.4f}" if steps and steps.loss is not None else None,
            "Held-out loss": f"{steps.eval_loss:.4f}" if steps and steps.eval_loss is not None else None,
            "Model": f"{output}/model",
            "Report": f"{output}/report.html",
        }
    )
