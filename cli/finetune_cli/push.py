"""`finetune push`: publishes a finished result, from this machine."""

from typing import Annotated

import typer

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_cli.cluster.options import Connection, Output, connected
from finetune_cli.options import Mounts
from finetune_cli.output import print_fields, print_trainer_notes


@connected
def push(
    connection: Connection,
    output: Output,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="oci://REGISTRY/REPOSITORY:TAG or hf://OWNER/NAME.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what the target holds.")] = False,
    if_worse: Annotated[bool, typer.Option("--if-worse", help="Publish a result that is worse than its base.")] = False,
    mount: Mounts = None,
) -> None:
    """Publish a finished result to an OCI registry or to the Hugging Face Hub, with this machine's credentials."""
    from finetune_api.uris import DOWNLOADED
    from finetune_client.addresses import output_address
    from finetune_trainer.base.storage.locations import resolve_mounted
    from finetune_trainer.publishing.targets import publish

    print_trainer_notes()
    with connection.files(mount) as access:
        source = output_address(output, access)
        if source.startswith(DOWNLOADED):
            raise JobError(
                Reason.INVALID_SPEC, f"{source} is not an output; name the output first, and then the target"
            )
        folder = access.reading(lambda claims: resolve_mounted(source, claims, {}))
        published = publish(folder, target, overwrite=overwrite, if_worse=if_worse)
    print_fields({"Published": published.uri, "Digest": published.digest, "Commit": published.commit})
