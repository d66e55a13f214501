"""`finetune suspend`, `resume` and `stop`, each of which sets one field."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from finetune_cli.cluster.options import Connection, JobName, connected
from finetune_cli.options import Format, OutputFormat
from finetune_cli.output import emit, print_change

if TYPE_CHECKING:
    from finetune_client import Job


@connected
def suspend(connection: Connection, name: JobName, output: OutputFormat = Format.TEXT) -> None:
    """Save a checkpoint and free the job's GPUs."""
    client = connection.open()
    _switch(client.get(name), client.suspend, "suspended", output)


@connected
def resume(connection: Connection, name: JobName, output: OutputFormat = Format.TEXT) -> None:
    """Resume from the last checkpoint. The job is planned again, so it may get other GPUs."""
    client = connection.open()
    _switch(client.get(name), client.resume, "resumed", output)


@connected
def stop(connection: Connection, name: JobName, output: OutputFormat = Format.TEXT) -> None:
    """End the job early, at its current step. The job exports the model and succeeds."""
    client = connection.open()
    _switch(client.get(name), client.stop, "stopping", output)


def _switch(before: "Job", change: Callable[[str], "Job"], description: str, output: Format) -> None:
    job = change(before.name)
    if output == Format.TEXT:
        print_change(job.name, "unchanged" if job.body["spec"] == before.body["spec"] else description)
    else:
        emit(job.body, output)
