"""`finetune export`: makes a model from a checkpoint, on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from finetune_cli.cluster.copy import copy
from finetune_cli.cluster.options import Connection, Output, connected
from finetune_cli.options import Mounts, TrustCode
from finetune_cli.output import print_fields, print_trainer_notes


@connected
def export(
    connection: Connection,
    output: Output,
    to: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder: a path, pvc:// or job://.")],
    step: Annotated[
        int | None, typer.Option(min=1, help="The step to export. By default, the newest checkpoint.")
    ] = None,
    base: Annotated[str | None, typer.Option(help="The new location of the base model, if it has moved.")] = None,
    trust_code: TrustCode = False,
    mount: Mounts = None,
) -> None:
    """Export a checkpoint as a model, or as an adapter for a LoRA run. Only one tensor is in memory at a time."""
    from finetune_cli.export_target import move_into, require_empty_target, scratch_folder
    from finetune_client.addresses import output_address
    from finetune_client.files.copying import Place
    from finetune_trainer.base.storage.failures import named_storage_errors
    from finetune_trainer.preparation.export_command import export_step

    print_trainer_notes()
    with connection.files(mount) as access, named_storage_errors("--to", writing=True):
        source = output_address(output, access)
        base_uri = output_address(base, access) if base else None
        require_empty_target(Place(*access.locate(to, writable=True), to))
        is_local = "://" not in to
        # A local export is staged on the target's own disk, because the temporary folder may be small or in memory.
        target = Path(to).expanduser().absolute()
        nearest = next(folder for folder in (target, *target.parents) if folder.is_dir()) if is_local else None
        with scratch_folder(nearest) as scratch:
            draft = scratch / "model"
            exported = access.reading(
                lambda claims: export_step(source, step, draft, claims, base_uri=base_uri, trust_code=trust_code)
            )
            require_empty_target(Place(*access.locate(to, writable=True), to), draft)
            if is_local:
                move_into(draft, target)
            else:
                copy(access, str(draft), to.rstrip("/"), overwrite=False)
    print_fields({"Step": exported, "Model": to})
