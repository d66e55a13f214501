"""`finetune submit`: apply a job, and perhaps watch it."""

from typing import Annotated

import typer

from finetune_cli.cluster.api import Api, ClusterError, Object, has_ended
from finetune_cli.cluster.options import Connection, connected
from finetune_cli.cluster.watch import follow
from finetune_cli.options import Format, ManifestFile, OutputFormat
from finetune_cli.output import print_change, print_warning

_WRITE = {"fieldManager": "finetune", "fieldValidation": "Strict"}
_DRY_RUN = {"dryRun": "All"}


@connected
def submit(
    connection: Connection,
    file: ManifestFile,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow the job, and exit as it ends.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="If the job has ended, delete it and start anew. Its output is kept.")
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
    api = connection.open(manifest.namespace)
    query = _WRITE | (_DRY_RUN if dry_run else {})
    job, change = _submit(api, manifest.name, manifest.document, query, replace=replace)
    if output == Format.TEXT or not watch:
        print_change(job, f"{change} (dry run)" if dry_run else change, output)
    if watch:
        follow(api, job, output)


def _submit(api: Api, name: str, document: Object, query: dict[str, str], *, replace: bool) -> tuple[Object, str]:
    metadata = document.get("metadata") or {}
    if "generateName" in metadata and "name" not in metadata:
        return api.send("POST", api.job_path(), document, **query), "created"
    document = document | {"metadata": metadata | {"name": name}}
    before = _existing(api, name)
    if before and has_ended(before):
        if replace:
            return _replace(api, before, document, query), "replaced"
        print_warning(f"{name} has already {before['status']['phase'].lower()}; pass --replace to start it again")
    job = _apply(api, document, query)
    return job, "created" if before is None else "unchanged" if _declared(before) == _declared(job) else "configured"


def _existing(api: Api, name: str) -> Object | None:
    try:
        return api.get(api.job_path(name))
    except ClusterError as error:
        if error.status != 404:
            raise
        return None


def _apply(api: Api, document: Object, query: dict[str, str]) -> Object:
    path = api.job_path(document["metadata"]["name"])
    return api.send("PATCH", path, document, "application/apply-patch+yaml", force="true", **query)


def _replace(api: Api, old: Object, document: Object, query: dict[str, str]) -> Object:
    name = old["metadata"]["name"]
    # Checked under a spare name first, so that a refused manifest does not cost the old job's status and logs.
    spare = {key: value for key, value in document["metadata"].items() if key != "name"} | {"generateName": "check-"}
    checked = api.send("POST", api.job_path(), document | {"metadata": spare}, **(query | _DRY_RUN))
    if _DRY_RUN.items() <= query.items():
        return checked | {"metadata": document["metadata"]}
    api.send("DELETE", api.job_path(name), {"preconditions": {"uid": old["metadata"]["uid"]}})
    if _existing(api, name):
        raise ClusterError(f"{name} is being deleted, but a finalizer holds it; submit again once it is gone")
    return _apply(api, document, query)


def _declared(job: Object) -> tuple[object, ...]:
    return job["spec"], job["metadata"].get("labels"), job["metadata"].get("annotations")
