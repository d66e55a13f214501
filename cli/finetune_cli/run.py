"""`finetune run`: prepares and trains on this machine, with the same code as the pods."""

import importlib.util
import os
import socket
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from finetune_api.errors import JobError
from finetune_api.reasons import BAD_INPUT, Reason
from finetune_cli.options import ManifestFile, Mounts, NewOutput, Processes, Settings, parse_mounts, read_manifest
from finetune_cli.output import RunFailed, print_fields, print_note, print_warning
from finetune_cli.results import result_fields

if TYPE_CHECKING:
    from finetune_api.assignment import Assignment
    from finetune_api.facts import Facts
    from finetune_api.manifest import Manifest
    from finetune_api.outcome import Failure, Outcome
    from finetune_api.spec.job import FineTuneJobSpec
    from finetune_operator.placement import LocalMachine

INTERRUPTED_EXIT = 143
_GRACE_SECONDS = 24 * 3600
"""The grace period of a local run. No kubelet sends SIGKILL here, so the last step and its save may take long."""


def run(
    file: ManifestFile,
    processes: Processes = None,
    mount: Mounts = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /progress and /metrics on this port.")
    ] = None,
    settings: Settings = None,
    new_output: NewOutput = False,
) -> None:
    """Train on this machine, without a cluster. Run it again to resume.

    SIGTERM or Ctrl-C saves a checkpoint and exits 143. A second Ctrl-C stops at once.
    """
    manifest = read_manifest(file, settings)
    spec, outcome = run_locally(manifest, mount, processes=processes, new_output=new_output, port=port)
    _print_result(spec, outcome)
    _publish(_assignment(manifest, mount, port).with_output(spec.output.uri))


def run_locally(
    manifest: "Manifest", mount: Mounts, *, processes: int | None, new_output: bool, port: int | None = None
) -> tuple["FineTuneJobSpec", "Outcome"]:
    """Runs a job to its end, and returns its spec with the output that it used. Raises unless the job succeeds."""
    from finetune_trainer.launch.stopping import Interrupted, interrupt, on_stop_signal

    try:
        with on_stop_signal(interrupt):
            assignment = _assignment(manifest, mount, port)
            _set_up_trainer()
            if new_output:
                assignment = _with_usable_output(assignment)
            outcome = _prepare_and_train(assignment, processes)
    except Interrupted:
        raise typer.Exit(INTERRUPTED_EXIT) from None
    _require_success(assignment, outcome)
    return assignment.spec, outcome


def _assignment(manifest: "Manifest", mount: Mounts, port: int | None) -> "Assignment":
    from finetune_api.assignment import Assignment
    from finetune_api.spec.pod import PodSpec

    return Assignment(
        name=manifest.name,
        spec=manifest.spec.model_copy(update={"pod": PodSpec()}),
        claims=parse_mounts(mount),
        progress_port=port,
        grace_seconds=_GRACE_SECONDS,
    )


def _set_up_trainer() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")  # Only the ranks import it, so name the missing extra now.

    from finetune_trainer.monitoring.logs import FORMAT_VARIABLE, configure_logs

    os.environ.setdefault(FORMAT_VARIABLE, "text")
    configure_logs()


def _with_usable_output(assignment: "Assignment") -> "Assignment":
    from finetune_api.output_choice import OutputQuestion
    from finetune_trainer.launch.output_choice import choose_output

    answer = choose_output(assignment, OutputQuestion(may_move=True))
    if answer.failure:
        _raise(answer.failure)
    print_note(f"The output is {answer.uri}")
    return assignment.with_output(answer.uri)


def _prepare_and_train(assignment: "Assignment", processes: int | None) -> "Outcome":
    from finetune_cli.local_gpus import local_gpus
    from finetune_client.own_graders import remember_graders
    from finetune_operator.placement import LocalMachine
    from finetune_trainer.base.limits import usable_memory
    from finetune_trainer.launch.stages import prepare_stage

    outcome = prepare_stage(assignment)
    if outcome.result != "prepared":
        return outcome
    assert outcome.facts is not None
    remember_graders(assignment)
    gpus = () if assignment.spec.resources.gpus == 0 else local_gpus()
    trained = _train(assignment, outcome.facts, LocalMachine(gpus, usable_memory()), processes)
    return trained.model_copy(update={"facts": outcome.facts})


def _train(assignment: "Assignment", facts: "Facts", machine: "LocalMachine", processes: int | None) -> "Outcome":
    """Trains, and plans again as the operator does after a GPU OOM or an fp16 overflow."""
    from finetune_operator.decisions.precision import FP32_DOES_NOT_FIT, in_fp32, should_retry_in_fp32, with_fp32_reason
    from finetune_operator.placement import plan_local
    from finetune_operator.placement.saving import refuse_without_space, with_space_warning
    from finetune_trainer.launch.stages import train_stage

    spec, out_of_memory, fp16_overflowed = assignment.spec, 0, False
    plan = plan_local(spec, facts, machine, processes)
    refuse_without_space(plan, spec, facts)
    for risk in with_space_warning(plan, spec, facts.output, capacity=None).warnings or ():
        print_warning(risk.message)
    while True:
        outcome = train_stage(assignment.model_copy(update={"plan": plan, "master_port": _free_port()}), node_rank=0)
        failure = outcome.failure
        if failure is None:
            return outcome
        if failure.reason == Reason.GPU_OUT_OF_MEMORY:
            out_of_memory += 1
            retry, no_plan_message = "with a plan that needs less memory", "No plan needs less memory."
        elif should_retry_in_fp32(spec, plan, failure):
            spec, fp16_overflowed = in_fp32(spec), True
            retry, no_plan_message = "in fp32", FP32_DOES_NOT_FIT
        else:
            return outcome
        try:
            plan = plan_local(spec, facts, machine, processes, out_of_memory)
        except JobError as error:
            message = f"{failure.to_error().message.rstrip('.')}. {no_plan_message}"
            raise RunFailed(JobError(failure.reason, message, failure.field)) from error
        if fp16_overflowed:
            plan = with_fp32_reason(plan)
        print_warning(f"{failure.reason}: {failure.to_error()}")
        print_note(f"Starting again {retry}.")


def _publish(assignment: "Assignment") -> None:
    """Tries every address of spec.output.publish, and then raises the first failure."""
    from finetune_api.assignment import Publication
    from finetune_trainer.launch.stages import publish_stage

    failures = []
    for uri in assignment.spec.output.publish or ():
        outcome = publish_stage(assignment.model_copy(update={"publication": Publication(uri=uri)}))
        if outcome.published:
            print_note(f"Published to {outcome.published.described}.")
            continue
        print_note(f"Not published to {uri}. The result is kept, and the same command tries again without training.")
        if outcome.failure is None:
            raise typer.Exit(INTERRUPTED_EXIT)
        failures.append(outcome.failure)
    if failures:
        _raise(failures[0])


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _raise(failure: "Failure") -> NoReturn:
    error = failure.to_error()
    raise error if error.reason in BAD_INPUT else RunFailed(error)


def _require_success(assignment: "Assignment", outcome: "Outcome") -> None:
    if outcome.failure:
        _raise(outcome.failure)
    if outcome.result == "interrupted":
        checkpoint = outcome.progress and outcome.progress.checkpoint
        saved = f" after saving step {checkpoint.step}" if checkpoint else ""
        what_next = "start again" if assignment.spec.training.only_evaluates else "resume"
        print_note(f"Stopped{saved}. Run the same command to {what_next}.")
        raise typer.Exit(INTERRUPTED_EXIT)


def _print_result(spec: "FineTuneJobSpec", outcome: "Outcome") -> None:
    steps = outcome.progress.progress if outcome.progress else None
    print_fields(
        {
            "Steps": None if spec.training.only_evaluates else steps and steps.step,
            "Reward": f"{steps.reward:.4f}" if steps and steps.reward is not None else None,
            "Loss": f"{steps.loss:.4f}" if steps and steps.loss is not None else None,
            "Held-out loss": f"{steps.eval_loss:.4f}" if steps and steps.eval_loss is not None else None,
            **result_fields(spec, steps, outcome.facts),
        }
    )
