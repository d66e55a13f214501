"""`finetune submit`: applies a job, and watches it if asked."""

from typing import Annotated

import typer

from finetune_cli.cluster.client import ClusterClient, ClusterError, Object, has_ended
from finetune_cli.cluster.options import Connection, connected
from finetune_cli.cluster.watch import follow
from finetune_cli.options import Format, ManifestFile, OutputFormat
from finetune_cli.output import print_change, print_warning

_WRITE = {"field_manager": "finetune", "field_validation": "Strict"}
_DRY_RUN = {"dry_run": "All"}


@connected
def submit(
    connection: Connection,
    file: ManifestFile,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow the job, and exit with its result.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="If the job has ended, delete it and submit it again. Its output is kept.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Have the API server check it, and store nothing.")
    ] = False,
    output: OutputFormat = Format.TEXT,
) -> None:
    """Create or update the job in a manifest. Other objects in the file are left to kubectl apply."""
    from finetune_api.manifest import load_manifest

    manifest = load_manifest(file)
    if connection.namespace and manifest.namespace not in (None, connection.namespace):
        raise typer.BadParameter(f"the manifest names the namespace {manifest.namespace}", param_hint="--namespace")
    if watch and dry_run:
        raise typer.BadParameter("a dry run leaves nothing to watch", param_hint="--watch")
    if manifest.other_objects:
        print_warning(f"the file's {', '.join(manifest.other_objects)} will not be created; use `kubectl apply`")
    cluster = connection.open(manifest.namespace)
    options = _WRITE | (_DRY_RUN if dry_run else {})
    job, change = _submit(cluster, manifest.name, manifest.document, options, replace=replace)
    if output == Format.TEXT or not watch:
        print_change(job, f"{change} (dry run)" if dry_run else change, output)
    if watch:
        follow(cluster, job, output)


def _submit(
    cluster: ClusterClient, name: str, document: Object, options: dict[str, str], *, replace: bool
) -> tuple[Object, str]:
    metadata = document.get("metadata") or {}
    if "generateName" in metadata and "name" not in metadata:
        return cluster.create_job(document, **options), "created"
    document = document | {"metadata": metadata | {"name": name}}
    before = _existing(cluster, name)
    if before and has_ended(before):
        if replace:
            return _replace(cluster, before, document, options), "replaced"
        print_warning(f"{name} has already {before['status']['phase'].lower()}; pass --replace to start it again")
    job = _apply(cluster, document, options)
    if before is None:
        return job, "created"
    return job, "unchanged" if _declared(before) == _declared(job) else "configured"


def _existing(cluster: ClusterClient, name: str) -> Object | None:
    try:
        return cluster.get_job(name)
    except ClusterError as error:
        if error.status != 404:
            raise
        return None


def _apply(cluster: ClusterClient, document: Object, options: dict[str, str]) -> Object:
    name = document["metadata"]["name"]
    return cluster.patch_job(name, document, "application/apply-patch+yaml", force=True, **options)


def _replace(cluster: ClusterClient, old: Object, document: Object, options: dict[str, str]) -> Object:
    name = old["metadata"]["name"]
    # A dry run under another name comes first, so that a refused manifest does not cost the old job's status and logs.
    spare = {key: value for key, value in document["metadata"].items() if key != "name"} | {"generateName": "check-"}
    checked = cluster.create_job(document | {"metadata": spare}, **(options | _DRY_RUN))
    if "dry_run" in options:
        return checked | {"metadata": document["metadata"]}
    cluster.delete_job(name, old["metadata"]["uid"])
    if _existing(cluster, name):
        raise ClusterError(f"{name} is being deleted, but a finalizer holds it; submit again once it is gone")
    return _apply(cluster, document, options)


def _declared(job: Object) -> tuple[object, ...]:
    """The parts of a job that its manifest sets."""
    return job["spec"], job["metadata"].get("labels"), job["metadata"].get("annotations")
