"""The command: decides where the evaluation runs, and prints its result."""

import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.errors import NEW_OUTPUT_ADVICE, ClusterError, JobError
from finetune_api.reasons import Reason
from finetune_cli.cluster.addresses import job_address
from finetune_cli.cluster.options import Connection, Output, connected
from finetune_cli.cluster.watch import follow_to_success
from finetune_cli.options import Format, Mounts, NewOutput, OutputFormat, Processes, Settings, parse_mounts
from finetune_cli.output import emit, print_fields, print_note, print_warning
from finetune_cli.results import result_fields
from finetune_cli.run import run_locally

if TYPE_CHECKING:
    from finetune_api.manifest import Manifest
    from finetune_api.overrides import Override
    from finetune_api.progress import StepProgress
    from finetune_cli.evaluation.job import Evaluation
    from finetune_cli.evaluation.readings import Reading
    from finetune_cli.evaluation.subject import Subject
    from finetune_client.files.access import FileAccess

_ARGUMENTS = {"spec.model.uri": "OUTPUT", "spec.dataset.uri": "--data", "spec.output.uri": "--to"}


@connected
def evaluate(
    connection: Connection,
    source: Output,
    data: Annotated[str, typer.Option(metavar="URI", help="The rows, at any address that a dataset may have.")],
    to: Annotated[
        str,
        typer.Option(metavar="DIR", help="The folder for predictions.jsonl and the report: a path, pvc:// or s3://."),
    ],
    settings: Settings = None,
    new_output: NewOutput = False,
    trust_code: Annotated[
        bool,
        typer.Option("--trust-remote-code", help="Run the model's own Python code and the run's grader functions."),
    ] = False,
    processes: Processes = None,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
) -> None:
    """Evaluate a result on new rows, with its run's columns, system prompt and graders, or else with exact-match.

    A classifier or a reward model needs no grader, and is judged by its accuracy.

    OUTPUT may also be a checkpoint, an adapter or any model. If an address is in a cluster, the evaluation runs there
    as a job. Otherwise it runs on this machine. --set changes a field of that job, and -o json prints its metrics.
    """
    from finetune_api.overrides import parse_override
    from finetune_client.submission import submit_all

    for hint, address in {"OUTPUT": source, "--data": data, "--to": to}.items():
        if not address:  # An unset variable in a script would otherwise name the current folder.
            raise typer.BadParameter("it is empty", param_hint=hint)
    overrides, mounts = [parse_override(setting) for setting in settings or ()], parse_mounts(mount)
    with _errors_for_this_command():
        with connection.files(mount) as access:
            evaluation = _evaluation(access, mounts, source, data, to, overrides, trust_code=trust_code)
            manifest = _manifest(evaluation, access)
        if evaluation.in_cluster:
            if processes:
                raise typer.BadParameter("in a cluster, use --set resources.gpus=N", param_hint="--processes")
            cluster = access.connect()
            # An ended job is replaced, or its old result would be shown though the rows may have changed since.
            ((job, change),) = submit_all(cluster, [manifest], replace=True, new_output=new_output)
            print_note(f"The evaluation is the job {job.name} ({change}). Ctrl-C leaves it running.")
            job = follow_to_success(cluster, job, output)
            spec, progress, facts = job.spec, job.status.progress, job.status.facts
        else:
            with _standard_output_to_error():
                spec, outcome = run_locally(manifest, mount, processes=processes, new_output=new_output)
            progress, facts = outcome.progress.progress if outcome.progress else None, outcome.facts
    if output == Format.TEXT:
        print_fields(result_fields(spec, progress, facts))
    else:
        emit(_metrics(progress), output)


def _evaluation(
    access: "FileAccess",
    mounts: Mapping[str, str],
    source: str,
    data: str,
    to: str,
    overrides: list["Override"],
    *,
    trust_code: bool,
) -> "Evaluation":
    from finetune_api.uris import parse_uri
    from finetune_cli.evaluation.job import Evaluation

    source = job_address(source, access)
    addresses = {
        name: access.stored_address(address) if "://" in address else str(Path(address).expanduser().absolute())
        for name, address in {"OUTPUT": source, "--data": data, "--to": to.rstrip("/") or to}.items()
    }
    try:
        parsed = [parse_uri(address) for address in addresses.values()]
    except ValueError as error:
        raise JobError(Reason.INVALID_SPEC, str(error)) from error
    in_cluster = any(uri.scheme in ("pvc", "configmap") and uri.root not in mounts for uri in parsed)
    in_cluster |= source.startswith("job://") and all(uri.scheme in ("s3", "hf") for uri in parsed)
    subject = _subject(access, source, addresses["OUTPUT"], in_cluster=in_cluster)
    if in_cluster:
        _refuse_local_paths(addresses, subject)
    return Evaluation(subject, addresses["--data"], addresses["--to"], overrides, trust_code, in_cluster)


def _subject(access: "FileAccess", source: str, address: str, *, in_cluster: bool) -> "Subject":
    from finetune_cli.evaluation.subject import subject_at, subject_of_job
    from finetune_client import Job

    if not source.startswith("job://"):
        return access.reading(lambda claims: subject_at(address, claims))
    name, _, inside = source.removeprefix("job://").partition("/")
    job = Job(access.connect().get_job(name))
    of_job = subject_of_job(access.connect(), job)
    if in_cluster and not inside.strip("/"):
        return of_job
    readable = access.resolve(source)  # This refuses an output that holds another job's work.
    stored = access.reading(lambda claims: subject_at(readable, claims))
    return replace(of_job, uri=address, is_adapter=stored.is_adapter)


def _refuse_local_paths(addresses: Mapping[str, str], subject: "Subject") -> None:
    volumes = [mount.mount_path for mount in subject.run.pod.volume_mounts] if subject.run else []
    for name, address in addresses.items():
        is_jobs_own = name == "OUTPUT" and subject.uri.startswith("job://")
        if "://" not in address and not is_jobs_own and not any(map(PurePosixPath(address).is_relative_to, volumes)):
            message = (
                f"{address} is on this machine, and another address is in a cluster. To evaluate in the cluster, give "
                "only pvc:// or s3:// addresses (`kubectl finetune cp` copies files there). To evaluate here, copy the "
                "other files to this machine, or pass --mount CLAIM=FOLDER"
            )
            raise JobError(Reason.INVALID_SPEC, message, name)


def _manifest(evaluation: "Evaluation", access: "FileAccess") -> "Manifest":
    from finetune_cli.evaluation.readings import possible_readings

    readings = possible_readings(evaluation.subject, has_graders=not evaluation.removes_graders)
    evaluation.require_consent(evaluation.manifest(readings[0]).spec)
    reading = readings[0]
    if obstacle := _why_rows_are_not_read_here(evaluation):
        print_note(f"The job reads the rows as the run did, from the default split, since {obstacle}.")
    else:
        try:
            evaluation, reading = access.reading(lambda claims: _fitted_to_rows(evaluation, readings, claims))
        except ClusterError as error:
            if error.status != 403:
                raise
            print_note(f"The job reads the rows as the run did, from the default split, since {error}.")
    manifest = evaluation.manifest(reading)
    evaluation.require_consent(manifest.spec)
    if note := evaluation.system_prompt_note(reading):
        print_warning(note)
    _describe(evaluation, manifest, is_as_trained=reading == readings[0])
    return manifest


def _why_rows_are_not_read_here(evaluation: "Evaluation") -> str | None:
    if not evaluation.in_cluster:
        return None
    if not evaluation.data.startswith("pvc://"):
        return "only the cluster may have access to them"
    return None if importlib.util.find_spec("pyarrow") else "looking at them first needs finetune-operator[trainer]"


def _fitted_to_rows(
    evaluation: "Evaluation", readings: list["Reading"], claims: Mapping[str, str]
) -> tuple["Evaluation", "Reading"]:
    """Returns the evaluation with its split, and the first reading that the rows fit."""
    from finetune_cli.evaluation.readings import held_out_split, why_rows_do_not_fit
    from finetune_trainer.objectives.objective import find_objective

    evaluation = replace(evaluation, split=held_out_split(evaluation.manifest(readings[0]).spec, claims))
    problems = []
    for reading in readings:
        try:
            problem = why_rows_do_not_fit(evaluation.manifest(reading).spec, claims)
        except JobError as error:
            if error.reason != Reason.INVALID_SPEC:
                raise
            problem = error  # A --set that suits the run's own columns may contradict those of this reading.
        if problem is None:
            return evaluation, reading
        problems.append(problem)
    first = problems[0]
    if "column" not in f"{first.field} {first.message}":
        raise first
    example = find_objective(evaluation.manifest(readings[0]).spec.training).encoder.shapes.example_columns
    advice = f"To name the columns, pass --set 'dataset.columns={example}'"
    raise JobError(first.reason, f"{first.message.rstrip('.')}. {advice}", "--data")


def _describe(evaluation: "Evaluation", manifest: "Manifest", *, is_as_trained: bool) -> None:
    """Says what the command has chosen that neither the run nor the user did."""
    from finetune_api.spec.training import objective_to_evaluate_pairs

    spec, run = manifest.spec, evaluation.subject.run
    if run is None:
        print_note("No run.json comes with this model, so no run's columns, system prompt or graders are applied.")
    if evaluation.split:
        print_note(f"Evaluating the {evaluation.split} split. To choose another, pass --set dataset.split=NAME.")
    if run and not is_as_trained:
        columns = spec.dataset.columns
        named = ", ".join(f"{role}: {name}" for role, name in columns.to_wire().items()) if columns else None
        print_note(f"The rows are read with {f'the columns {{{named}}}' if named else 'the columns that they have'}.")
    for_pairs, note = objective_to_evaluate_pairs(run.training.objective if run else None)
    if note and spec.training.objective == for_pairs:
        print_note(note)


def _metrics(progress: "StepProgress | None") -> dict[str, float]:
    if progress is None:
        return {}
    return ({} if progress.eval_loss is None else {"evalLoss": progress.eval_loss}) | (progress.eval_metrics or {})


@contextmanager
def _errors_for_this_command() -> Iterator[None]:
    """Words an error about a field of the job in terms of the command line, since the user wrote no manifest."""
    try:
        yield
    except JobError as error:
        message = error.message.replace(NEW_OUTPUT_ADVICE, "pass --new-output or another --to")
        message = message.replace("remove spec.graders", "pass --set graders=null to measure only the loss")
        field = _ARGUMENTS.get(error.field or "", error.field)
        if "--set" not in message and ("spec." in message or (field or "").startswith("spec.")):
            message = f"{message.rstrip('.')}. This command takes a field of spec as --set PATH=VALUE"
        raise JobError(error.reason, message, field) from error


@contextmanager
def _standard_output_to_error() -> Iterator[None]:
    """Keeps what the ranks and a model's own code print out of the result, which a script may parse."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
