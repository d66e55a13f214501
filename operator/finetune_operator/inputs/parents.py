"""Adds to a job's spec what its status has resolved: the outputs of other jobs, and the base models' claims."""

from collections.abc import Mapping

from finetune_api.assignment import CLAIMS_FOLDER
from finetune_api.named_models import MODEL_FIELD, awaited_jobs, with_job_outputs
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import PodSpec, Volume, VolumeMount
from finetune_api.status import FineTuneJobStatus


def with_parent(spec: FineTuneJobSpec, status: FineTuneJobStatus) -> FineTuneJobSpec:
    spec = with_job_outputs(spec, status.job_outputs or {})
    if status.parent_uri:
        spec = spec.model_copy(update={"model": spec.model.model_copy(update={"uri": status.parent_uri})})
    for number, claim in enumerate(status.base_claims or ()):
        spec = spec.model_copy(update={"pod": _with_claim(spec.pod, claim, f"finetune-base-{number}")})
    return spec


def with_outputs_of_jobs(
    status: FineTuneJobStatus, spec: FineTuneJobSpec, outputs: Mapping[str, str | None]
) -> FineTuneJobStatus:
    """Records the output of each job that the spec names, as far as `outputs` has one under the job's name."""
    awaited = awaited_jobs(spec)
    parent = awaited.pop(MODEL_FIELD, None)
    others = {name: output for name in awaited.values() if (output := outputs[name])}
    return status.model_copy(update={"parent_uri": outputs[parent] if parent else None, "job_outputs": others or None})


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
