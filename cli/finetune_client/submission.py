"""Sends manifests to the cluster. Every job is checked before the first one is made."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple
from urllib.parse import quote

from finetune_api.errors import ClusterError, JobError
from finetune_api.labels import OVERWRITE_ANNOTATION, SUBMITTER_ANNOTATION
from finetune_api.literal_fields import check_literal_fields
from finetune_api.manifest import Manifest
from finetune_api.manifest_errors import invalid
from finetune_api.printable import printable
from finetune_api.reasons import Reason
from finetune_api.status import Phase
from finetune_client.cluster import ClusterClient, Object
from finetune_client.job import Job
from finetune_client.manifest_checks import check_job_conflicts, check_paths
from finetune_client.outputs import Outputs, with_moved_output
from finetune_client.submitter import caller_name, with_submitter

logger = logging.getLogger(__name__)

Change = Literal["created", "configured", "unchanged", "replaced"]

_WRITE = {"field_manager": "finetune", "field_validation": "Strict"}
_DRY_RUN = _WRITE | {"dry_run": "All"}
_NOT_TRAINING_PHASES = (
    Phase.PENDING,
    Phase.PREPARING,
    Phase.QUEUED,
    Phase.SUSPENDED,
    Phase.PUBLISHING,
    Phase.SUCCEEDED,
)
"""The phases in which deleting a job loses no training step."""
_INVALID = 422
_SET_BY_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields")


class Submitted(NamedTuple):
    job: Job
    change: Change


@dataclass(frozen=True)
class _Checked:
    document: Object
    dry_run: Submitted
    replaced: Job | None = None
    """The job to delete first."""


def submit_all(
    cluster: ClusterClient, manifests: Sequence[Manifest], *, replace: bool, new_output: bool, dry_run: bool = False
) -> list[Submitted]:
    check_job_conflicts(manifests)
    for manifest in manifests:
        check_literal_fields(manifest.spec)
        check_paths(cluster, manifest)
    if new_output:
        outputs = Outputs(cluster, manifests, may_move=True)
        manifests = [outputs.with_usable_output(index) for index in range(len(manifests))]
    # Choosing outputs can take minutes, in which a job may start to train. So the jobs are looked up after that.
    existing = [_existing_job(cluster, manifest) for manifest in manifests]
    if not new_output:
        if replace:
            manifests = list(map(with_moved_output, manifests, existing))
        outputs = Outputs(cluster, manifests, may_move=False)
    checked, caller = [], caller_name(cluster)
    for index, (manifest, before) in enumerate(zip(manifests, existing, strict=True)):
        outdated = new_output and outputs.has_stale_preparation(index)
        checked.append(
            _check(cluster, manifest, before, caller, replace=replace, new_output=new_output, is_outdated=outdated)
        )
    for index, job in enumerate(checked):
        if job.replaced:
            outputs.check_replacement(index, job.replaced)
    if dry_run:
        return [job.dry_run for job in checked]
    # Delete all old jobs first, or a new job could start from the old result of its job:// parent.
    for job in checked:
        if job.replaced:
            _delete(cluster, job.replaced)
    return [Submitted(_write(cluster, job.document, _WRITE), job.dry_run.change) for job in checked]


def apply_objects(cluster: ClusterClient, documents: Sequence[Object], *, dry_run: bool) -> Iterator[str]:
    """Applies objects of any kind, as `kubectl apply --server-side` does. Yields the kind and name of each."""
    for document in documents:
        metadata = document.get("metadata")
        name = metadata.get("name") if isinstance(metadata, dict) else None
        if not all(isinstance(text, str) for text in (document.get("apiVersion"), document.get("kind"), name)):
            raise invalid(
                f"the file's {document.get('kind') or 'other object'} needs apiVersion, kind and metadata.name"
            )
    for document in documents:
        _apply_object(cluster, document, dry_run=dry_run)
        yield printable(f"{document['kind'].lower()}/{document['metadata']['name']}")


def _apply_object(cluster: ClusterClient, document: Object, *, dry_run: bool) -> None:
    version, kind, metadata = document["apiVersion"], document["kind"], document["metadata"]
    root = quote(f"/apis/{version}" if "/" in version else f"/api/{version}")
    try:
        resources = cluster.request("GET", root)["resources"]
    except ClusterError as error:
        if error.status != 404:
            raise
        resources = []
    resource = next((found for found in resources if found["kind"] == kind and "/" not in found["name"]), None)
    if resource is None:
        raise ClusterError(f"this cluster has no {kind} in {version}; check the file's apiVersion and kind", 404)
    namespace, name = (
        quote(str(text), safe="") for text in (metadata.get("namespace") or cluster.namespace, metadata["name"])
    )
    scope = f"/namespaces/{namespace}" if resource["namespaced"] else ""
    query = {"fieldManager": "finetune", "fieldValidation": "Strict", "force": "true"}
    if dry_run:
        query["dryRun"] = "All"
    cluster.request("PATCH", f"{root}{scope}/{resource['name']}/{name}", document, **query)


def _existing_job(cluster: ClusterClient, manifest: Manifest) -> Job | None:
    body = None if manifest.has_generated_name else cluster.find_job(manifest.name)
    return Job(body) if body else None


def _check(
    cluster: ClusterClient,
    manifest: Manifest,
    before: Job | None,
    caller: str | None,
    *,
    replace: bool,
    new_output: bool,
    is_outdated: bool,
) -> _Checked:
    if manifest.has_generated_name:
        document = _as_new_job(manifest.document, caller)
        return _Checked(document, Submitted(_write(cluster, document, _DRY_RUN), "created"))
    written = manifest.renamed(manifest.name).document
    document = _as_new_job(written, caller)
    if before and before.awaits_first_step and (is_outdated or (replace and before.phase in _NOT_TRAINING_PHASES)):
        # Even with the same spec, it would train on the files as they were when it read them.
        return _as_replacement(cluster, before, document)
    if before and before.has_ended:
        if replace or new_output:
            return _as_replacement(cluster, before, document)
        advice = "pass --replace to start it again in its output, or --new-output to train on other data or settings"
        logger.warning("%s has already %s; %s", before.name, before.phase.lower(), advice)
    applied = document
    if before:  # An edit leaves the job with the submitter who created it.
        applied = with_submitter(written, before.body["metadata"].get("annotations", {}).get(SUBMITTER_ANNOTATION))
    try:
        job = _write(cluster, applied, _DRY_RUN)
    except ClusterError as error:
        if not (before and error.status == _INVALID):
            raise
        if before.phase in _NOT_TRAINING_PHASES and not before.has_ended:
            replacement = _as_replacement(cluster, before, document)
            if replace:
                return replacement
            raise ClusterError(f"{error}. Or pass --replace, to recreate {before.name}", error.status) from error
        if new_output and before.spec.output.uri != manifest.spec.output.uri:
            message = f"{before.name} is still training another run; let it end, or give the new job another --name"
            raise JobError(Reason.OUTPUT_CONFLICT, message, "metadata.name") from error
        raise
    if before is None:
        return _Checked(applied, Submitted(job, "created"))
    return _Checked(applied, Submitted(job, "unchanged" if _declared(before) == _declared(job) else "configured"))


def _as_new_job(document: Object, caller: str | None) -> Object:
    """Returns the job as the caller's own, without the identity of a job from which `kubectl get` copied it."""
    metadata = {key: value for key, value in document["metadata"].items() if key not in _SET_BY_SERVER}
    if OVERWRITE_ANNOTATION in (annotations := metadata.get("annotations") or {}):  # It was for that job's result.
        metadata["annotations"] = {key: value for key, value in annotations.items() if key != OVERWRITE_ANNOTATION}
    return with_submitter(document | {"metadata": metadata}, caller)


def _as_replacement(cluster: ClusterClient, old: Job, document: Object) -> _Checked:
    """Checks the job that will replace `old`. The dry run uses another name, because `old` still has this one."""
    spare = {key: value for key, value in document["metadata"].items() if key != "name"} | {"generateName": "check-"}
    new = _write(cluster, document | {"metadata": spare}, _DRY_RUN)
    return _Checked(document, Submitted(Job(new.body | {"metadata": document["metadata"]}), "replaced"), old)


def _write(cluster: ClusterClient, document: Object, options: dict[str, str]) -> Job:
    write = cluster.apply_job if "name" in document["metadata"] else cluster.create_job
    return Job(write(document, **options))


def _delete(cluster: ClusterClient, job: Job) -> None:
    cluster.delete_job(job.name, job.uid)
    if cluster.find_job(job.name):
        raise ClusterError(f"{job.name} is being deleted, but a finalizer holds it; submit again once it is gone")


def _declared(job: Job) -> tuple[object, ...]:
    """Returns the parts of a job that its manifest sets."""
    return job.body["spec"], job.body["metadata"].get("labels"), job.body["metadata"].get("annotations")
