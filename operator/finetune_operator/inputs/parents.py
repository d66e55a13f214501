"""Adds to a job's spec what its status has resolved: the parent job's output and the base model's claims."""

from finetune_api.assignment import CLAIMS_FOLDER
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import PodSpec, Volume, VolumeMount
from finetune_api.status import FineTuneJobStatus


def with_parent(spec: FineTuneJobSpec, status: FineTuneJobStatus) -> FineTuneJobSpec:
    if status.parent_uri:
        spec = spec.model_copy(update={"model": spec.model.model_copy(update={"uri": status.parent_uri})})
    for number, claim in enumerate(status.base_claims or ()):
        spec = spec.model_copy(update={"pod": _with_claim(spec.pod, claim, f"finetune-base-{number}")})
    return spec


def _with_claim(pod: PodSpec, claim: str, volume: str) -> PodSpec:
    """Mounts a claim read-only.

    The kubelet never starts a pod that lists one claim as two volumes, so a declared volume is reused.
    """
    volumes = pod.volumes
    if claim not in pod.claim_volumes:
        source = {"claimName": claim, "readOnly": True}
        volumes = [*volumes, Volume.model_validate({"name": volume, "persistentVolumeClaim": source})]
    name = pod.claim_volumes.get(claim, volume)
    mount = VolumeMount(name=name, mount_path=str(CLAIMS_FOLDER / claim), read_only=True)
    return pod.model_copy(update={"volumes": volumes, "volume_mounts": [*pod.volume_mounts, mount]})
