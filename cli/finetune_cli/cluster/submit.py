"""`finetune submit`: applies a file's jobs, and watches them if asked."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finetune_cli.cluster.options import Connection, connected
from finetune_cli.cluster.watch import follow
from finetune_cli.options import Format, ManifestFile, NewOutput, OutputFormat, Settings
from finetune_cli.output import emit_objects, print_change, print_note

if TYPE_CHECKING:
    from finetune_api.manifest import Manifest

Sweeps = Annotated[
    list[str] | None,
    typer.Option(
        "--sweep", metavar="PATH=A,B,C", help="Create a job for each value. Repeat it to get all combinations."
    ),
]
Replace = Annotated[
    bool,
    typer.Option(
        "--replace", help="Recreate a job that has ended, or a waiting job that cannot be edited. Its output is kept."
    ),
]


@connected
def submit(
    connection: Connection,
    file: ManifestFile,
    name: Annotated[str | None, typer.Option(help="The job's name, instead of the manifest's.")] = None,
    settings: Settings = None,
    sweeps: Sweeps = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow the jobs, and exit with their result.")] = False,
    replace: Replace = False,
    new_output: NewOutput = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Validate the file with the API server, but create nothing.")
    ] = False,
    output: OutputFormat = Format.TEXT,
) -> None:
    """Create or update the jobs in a file, and its other objects, such as a claim or a ConfigMap.

    With --new-output, a job of the same name that has ended is replaced.
    """
    from finetune_api.manifest import read_objects, to_manifest
    from finetune_api.overrides import overridden, parse_override, parse_sweep
    from finetune_client.submission import apply_objects, submit_all
    from finetune_client.sweeps import sweep_selector, swept

    if watch and dry_run:
        raise typer.BadParameter("a dry run leaves nothing to watch", param_hint="--watch")
    jobs, others = read_objects(file)
    if name and len(jobs) > 1:
        raise typer.BadParameter(
            f"the file holds {len(jobs)} jobs, so one name cannot apply to all", param_hint="--name"
        )
    overrides = [parse_override(setting) for setting in settings or ()]
    values = [parse_sweep(sweep) for sweep in sweeps or ()]
    # Validate with the first swept values applied, because the manifest may leave out a required field that is swept.
    first_values = [first for first, *_ in values]
    written = _validated([overridden(job, [*overrides, *first_values]) for job in jobs], file)
    if name:
        written = [written[0].renamed(name)]
    manifests = [to_manifest(job, file) for job in swept(written, values)] if values else written
    cluster = connection.open(_namespace(manifests, connection)).cluster

    suffix = " (dry run)" if dry_run else ""
    for applied in apply_objects(cluster, others, dry_run=dry_run):
        show = print if output == Format.TEXT else print_note
        show(f"{applied} applied{suffix}")
    submitted = submit_all(cluster, manifests, replace=replace, new_output=new_output, dry_run=dry_run)
    is_several = len(jobs) > 1 or bool(values)
    if output == Format.TEXT:
        for job, change in submitted:
            print_change(job.name, change + suffix)
    elif not watch:
        emit_objects([job.body for job, _ in submitted], output, as_list=is_several)
    if values and not dry_run:
        print_note(f"To compare them: kubectl finetune report -n {cluster.namespace} -l '{sweep_selector(written)}'")
    if watch:
        follow(cluster, [job for job, _ in submitted], output, as_list=is_several)


def _validated(jobs: list[dict[str, Any]], file: Path) -> list["Manifest"]:
    from finetune_api.errors import JobError
    from finetune_api.manifest import to_manifest

    manifests = []
    for number, job in enumerate(jobs, start=1):
        try:
            manifests.append(to_manifest(job, file))
        except JobError as error:
            where = f" (in job {number} of the file)" if len(jobs) > 1 else ""
            raise JobError(error.reason, error.message + where, error.field) from error
    return manifests


def _namespace(manifests: list["Manifest"], connection: Connection) -> str | None:
    """Returns the namespace that the manifests name, or None if none of them names one."""
    named = sorted({manifest.namespace for manifest in manifests if manifest.namespace})
    if len(named) > 1:
        raise typer.BadParameter(f"its jobs are in {' and '.join(named)}; use a file for each", param_hint="--filename")
    if named and connection.namespace not in (None, named[0]):
        raise typer.BadParameter(f"the manifest names the namespace {named[0]}", param_hint="--namespace")
    return named[0] if named else None
