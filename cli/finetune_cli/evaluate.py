"""`finetune evaluate`: judges a result on new rows, with a job of no steps."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from finetune_api.errors import NEW_OUTPUT_ADVICE, JobError
from finetune_cli.cluster.options import Connection, Output, connected
from finetune_cli.cluster.watch import follow_to_success
from finetune_cli.options import Format, Mounts, NewOutput, OutputFormat, Processes, Settings
from finetune_cli.output import emit, print_fields
from finetune_cli.results import result_fields
from finetune_cli.run import run_locally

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
    from finetune_client.evaluation.request import evaluation_manifest, plan_evaluation, submit_evaluation

    overrides = [parse_override(setting) for setting in settings or ()]
    with _errors_for_this_command():
        with connection.files(mount) as access:
            evaluation = plan_evaluation(access, source, data, to, overrides, trust_code=trust_code)
            manifest = evaluation_manifest(evaluation, access)
        if evaluation.in_cluster:
            if processes:
                raise typer.BadParameter("in a cluster, use --set resources.gpus=N", param_hint="--processes")
            cluster = access.connect()
            job = follow_to_success(cluster, submit_evaluation(cluster, manifest, new_output=new_output), output)
            spec, progress, facts = job.spec, job.status.progress, job.status.facts
        else:
            with _standard_output_to_error():
                spec, outcome = run_locally(manifest, mount, processes=processes, new_output=new_output)
            progress, facts = outcome.progress.progress if outcome.progress else None, outcome.facts
    if output == Format.TEXT:
        print_fields(result_fields(spec, progress, facts))
    else:
        emit(progress.held_out_metrics if progress else {}, output)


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
