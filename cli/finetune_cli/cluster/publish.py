"""`finetune publish`: has the cluster publish a job's result, without training again."""

from typing import Annotated

import typer

from finetune_cli.cluster.options import Connection, JobName, connected
from finetune_cli.cluster.watch import follow
from finetune_cli.options import Format, OutputFormat


@connected
def publish(
    connection: Connection,
    name: JobName,
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...", help="Addresses to add: oci://registry/repository:tag or hf://owner/name."
        ),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace what the targets hold. Without any, that means all of the job's."),
    ] = False,
    if_worse: Annotated[bool, typer.Option("--if-worse", help="Publish even if it is worse than its base.")] = False,
    output: OutputFormat = Format.TEXT,
) -> None:
    """Publish a job's result from the cluster, with the job's credentials, and try again what has failed.

    Ctrl-C stops watching, and publishing goes on.
    """
    client = connection.open()
    job = client.publish(name, *targets or (), overwrite=overwrite, if_worse=if_worse)
    follow(client.cluster, [job], output, as_list=False)
