"""Manifests that the API server would accept, but whose jobs could only fail."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from finetune_api.chains import refuse_loop, refuse_parent_without_model
from finetune_api.errors import JobError
from finetune_api.manifest import Manifest, plain_paths
from finetune_api.manifest_errors import invalid
from finetune_api.named_models import awaited_jobs
from finetune_api.reasons import Reason
from finetune_client.cluster import ClusterClient
from finetune_client.pod_settings import published_settings
from finetune_operator.inputs.defaults import merged_pod
from finetune_operator.inputs.settings import Settings

_ONE_PUBLISHER = "give each its own address, or leave it out and `kubectl finetune publish` the best job later"


def check_job_conflicts(manifests: Sequence[Manifest]) -> None:
    awaited = {manifest.name: awaited_jobs(manifest.spec) for manifest in manifests}
    names: set[str] = set()
    outputs: dict[str, str] = {}
    publishers: dict[str, str] = {}
    for manifest in manifests:
        refuse_loop(manifest.name, lambda name: awaited.get(name, {}))
        for field, name in awaited_jobs(manifest.spec).items():
            for parent in (other for other in manifests if other.name == name):
                refuse_parent_without_model(name, parent.spec, field)
        if manifest.name in names and not manifest.has_generated_name:
            raise invalid(f"two jobs are named {manifest.name}; give each its own name", "metadata.name")
        output = manifest.spec.output.uri.rstrip("/")
        if output in outputs:
            message = f"{outputs[output]} and {manifest.name} both write to {output}; give each its own output"
            raise JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
        for address in manifest.spec.output.publish or ():
            if address in publishers:
                message = f"{publishers[address]} and {manifest.name} both publish to {address}; {_ONE_PUBLISHER}"
                raise JobError(Reason.PUBLISH_CONFLICT, message, "spec.output.publish")
            publishers[address] = manifest.name
        names.add(manifest.name)
        outputs[output] = manifest.name


def check_paths(cluster: ClusterClient, manifest: Manifest) -> None:
    """Refuses a plain path that the pods cannot see. In a pod, it has to be on a mounted volume or in the image."""
    resolved = {field: section[key] for field, section, key in plain_paths(manifest.spec.to_wire())}
    if not resolved:
        return
    settings = published_settings(cluster) or Settings()
    pod = merged_pod(manifest.spec.pod, settings.defaults_in(cluster.namespace).pod)
    for field, section, key in plain_paths(manifest.document["spec"]):
        written = PurePosixPath(section[key])
        if any(written.is_relative_to(mount.mount_path) for mount in pod.volume_mounts):
            continue
        is_local = Path(resolved[field]).exists()
        may_be_in_image = pod.image is not None or written.is_absolute()
        if is_local or not may_be_in_image:
            raise invalid(f"{section[key]} is a path on this machine, which the pods cannot see; {_fix(field)}", field)


def _fix(field: str) -> str:
    if field.startswith(("spec.output", "spec.model.cacheUri")):
        return "write pvc://CLAIM/PATH or s3://BUCKET/KEY, or train here with `finetune run`"
    return "copy it with `kubectl finetune cp FILE pvc://CLAIM/PATH` and write that address, or use `finetune run`"
