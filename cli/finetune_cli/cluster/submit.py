"""`finetune submit`: apply a job, and perhaps watch it."""

from typing import Annotated

import typer

from finetune_cli.cluster.api import Api, ClusterError, Object
from finetune_cli.cluster.options import Context, Kubeconfig, Namespace
from finetune_cli.cluster.watch import follow
from finetune_cli.options import Format, ManifestFile, OutputFormat
from finetune_cli.output import print_change


def submit(
    file: ManifestFile,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow the job, and exit as it ends.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Have the API server check it, and store nothing.")
    ] = False,
    output: OutputFormat = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Create or update the job in a manifest. Other objects in the file are left to kubectl apply."""
    from finetune_api.manifest import load_manifest

    manifest = load_manifest(file)
    if namespace and manifest.namespace not in (None, namespace):
        raise typer.BadParameter(f"the manifest names the namespace {manifest.namespace}", param_hint="--namespace")
    if watch and dry_run:
        raise typer.BadParameter("a dry run leaves nothing to watch", param_hint="--watch")
    api = Api(kubeconfig, context, namespace or manifest.namespace)
    job, change = _apply(api, manifest.name, manifest.document, dry_run=dry_run)
    if output == Format.TEXT or not watch:
        print_change(job, f"{change} (dry run)" if dry_run else change, output)
    if watch:
        follow(api, job, output)


def _apply(api: Api, name: str, document: Object, *, dry_run: bool) -> tuple[Object, str]:
    query = {"fieldManager": "finetune", "fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
    metadata = document.get("metadata") or {}
    if "generateName" in metadata and "name" not in metadata:
        return api.send("POST", api.job_path(), document, **query), "created"
    try:
        before = api.get(api.job_path(name))
    except ClusterError as error:
        if error.status != 404:
            raise
        before = None
    named = document | {"metadata": metadata | {"name": name}}
    job = api.send("PATCH", api.job_path(name), named, "application/apply-patch+yaml", force="true", **query)
    return job, "created" if before is None else "unchanged" if _declared(before) == _declared(job) else "configured"


def _declared(job: Object) -> tuple[object, ...]:
    return job["spec"], job["metadata"].get("labels"), job["metadata"].get("annotations")
