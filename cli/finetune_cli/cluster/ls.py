"""`finetune ls`: the jobs in a namespace, or the outputs in a folder."""

from typing import Annotated, Any

import typer

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_cli.cluster.copy import named_file_errors
from finetune_cli.cluster.options import Connection, connected
from finetune_cli.options import Format, Mounts, OutputFormat
from finetune_cli.output import emit, print_note, print_table
from finetune_cli.results import print_jobs


@connected
def ls(
    connection: Connection,
    uri: Annotated[
        str | None, typer.Argument(metavar="[URI]", help="A path, pvc://CLAIM/PATH, s3://BUCKET/KEY or job://NAME.")
    ] = None,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
) -> None:
    """List the training outputs at or below a URI, with their submitter, verdict and size.

    Without a URI, list the namespace's jobs. That reads only their status, so the view role is enough.
    """
    if uri is None:
        _list_jobs(connection, output)
    else:
        _list_outputs(connection, uri, mount, output)


def _list_jobs(connection: Connection, output: Format) -> None:
    client = connection.open()
    jobs = client.jobs()
    if output != Format.TEXT:
        emit({"jobs": [job.summary() for job in jobs]}, output)
    elif jobs:
        print_jobs(jobs)
    else:
        print_note(f"The namespace {client.cluster.namespace} has no jobs.")


def _list_outputs(connection: Connection, uri: str, mount: Mounts, output: Format) -> None:
    from rich.filesize import decimal

    from finetune_trainer.base.storage.failures import named_storage_errors
    from finetune_trainer.monitoring.report.tables import submitters_text

    with connection.files(mount) as access, named_file_errors(), named_storage_errors(uri):
        folder, path = access.locate_outputs(uri)
        if folder.entry(path) is None:
            raise JobError(Reason.INVALID_SPEC, f"{uri} does not exist")
        found = folder.outputs(path)
        root = access.stored_address(uri).rstrip("/")
    listed: list[dict[str, Any]] = [entry | {"uri": f"{root}/{entry['uri']}".rstrip("/")} for entry in found]
    if output != Format.TEXT:
        emit({"outputs": listed}, output)
    elif not listed:
        print_note(f"{uri} holds no outputs.")
    else:
        rows = [["OUTPUT", "JOB", "STEPS", "SIZE", "CHECKPOINTS", "SUBMITTER", "VERDICT"]]
        for entry in listed:
            steps = "-" if entry["steps"] is None else f"{entry['steps']}/{entry['totalSteps']}"
            sizes = decimal(entry["sizeBytes"]), decimal(entry["checkpointBytes"])
            submitters = submitters_text(entry.get("submitter"), entry.get("resumedBy")) or "-"
            rows.append([entry["uri"], entry["name"] or "-", steps, *sizes, submitters, entry["verdict"]])
        print_table(rows)
