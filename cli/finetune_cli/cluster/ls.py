"""`finetune ls`: the outputs in a folder."""

from typing import Annotated, Any

import typer

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_cli.cluster.copy import named_file_errors
from finetune_cli.cluster.options import Connection, connected
from finetune_cli.options import Format, Mounts, OutputFormat
from finetune_cli.output import emit, print_note, print_table


@connected
def ls(
    connection: Connection,
    uri: Annotated[str, typer.Argument(metavar="URI", help="A path, pvc://CLAIM/PATH, s3://BUCKET/KEY or job://NAME.")],
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
) -> None:
    """List the training outputs at or below a URI, with their verdict and size."""
    from rich.filesize import decimal

    from finetune_trainer.base.storage.failures import named_storage_errors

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
        rows = [["OUTPUT", "JOB", "STEPS", "SIZE", "CHECKPOINTS", "VERDICT"]]
        for entry in listed:
            steps = "-" if entry["steps"] is None else f"{entry['steps']}/{entry['totalSteps']}"
            sizes = decimal(entry["sizeBytes"]), decimal(entry["checkpointBytes"])
            rows.append([entry["uri"], entry["name"] or "-", steps, *sizes, entry["verdict"]])
        print_table(rows)
