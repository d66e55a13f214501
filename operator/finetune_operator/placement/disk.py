"""Estimates a pod's ephemeral storage. Files on S3 pass through /tmp, and files on a volume are used in place."""

import math

from finetune_api.facts import Facts, ModelFacts, NamedModelFacts, RewardModelFacts
from finetune_api.named_models import MODEL_FIELD, TEACHER_FIELD, named_models
from finetune_api.spec.hardware import Precision
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.uris import DOWNLOADED
from finetune_operator.placement.quantities import GIB
from finetune_operator.placement.queues import Queue

SCRATCH = "/tmp"
DISK_RESOURCE = "ephemeral-storage"

_CACHES = GIB
"""The disk space for compiled kernels and logs."""
_USUAL_WEIGHT_BYTES = 2
_STORED_TOKEN_BYTES = 8


def trainer_disk(spec: FineTuneJobSpec, facts: NamedModelFacts | ModelFacts) -> int:
    """Returns the bytes that each trainer pod needs, or 0 if it copies nothing to the node's disk."""
    if isinstance(facts, Facts) and facts.scratch_bytes is not None:
        copied = facts.scratch_bytes
    else:
        copied = _USUAL_WEIGHT_BYTES * _parameters_on_s3(spec, facts)
        if isinstance(facts, Facts) and _on_s3(spec.output.uri):
            copied += _STORED_TOKEN_BYTES * facts.data.tokens
    return with_caches(copied) if copied and not _mounts_scratch(spec) else 0


def disk_with_vllm(trainer_bytes: int, spec: FineTuneJobSpec, model: ModelFacts, precision: Precision) -> int:
    """Adds vLLM's compiled kernels and, without LoRA, the whole model, which it loads from the disk in each step."""
    weights = 0 if spec.lora else model.parameters * (2 if precision == "bf16" else 4)
    return 0 if _mounts_scratch(spec) else with_caches(max(trainer_bytes, _CACHES) + weights)


def prepare_uses_disk(spec: FineTuneJobSpec) -> bool:
    return not _mounts_scratch(spec) and (_on_s3(spec.output.uri) or bool(_fields_on_s3(spec)))


def with_caches(size: int) -> int:
    """Adds room for caches and rounds up to whole GiB, so that similar jobs request the same amount."""
    return math.ceil((size + _CACHES) / GIB) * GIB


def may_request_disk(spec: FineTuneJobSpec, queue: Queue | None) -> bool:
    """Returns whether the operator may add a request for ephemeral storage.

    The job's own request or limit wins, and Kueue would never admit a request that the queue does not cover.
    """
    asked = spec.pod.resources
    return DISK_RESOURCE not in asked.requests | asked.limits and (queue is None or queue.covers(DISK_RESOURCE))


def _parameters_on_s3(spec: FineTuneJobSpec, facts: NamedModelFacts | ModelFacts) -> int:
    """The facts have only the sum over all reward models, so all of them count if one is on S3."""
    models, fields = facts if isinstance(facts, NamedModelFacts) else NamedModelFacts(model=facts), _fields_on_s3(spec)
    copied: list[ModelFacts | RewardModelFacts | None] = [
        models.model if MODEL_FIELD in fields else None,
        models.teacher if TEACHER_FIELD in fields else None,
        models.reward_models if fields - {MODEL_FIELD, TEACHER_FIELD} else None,
    ]
    return sum(model.parameters for model in copied if model)


def _fields_on_s3(spec: FineTuneJobSpec) -> set[str]:
    """Returns the fields of the models that the trainer pods read from S3."""
    cache = spec.model.cache_uri or spec.output.uri
    models = named_models(spec).items()
    return {field for field, model in models if _on_s3(cache if model.uri.startswith(DOWNLOADED) else model.uri)}


def _on_s3(uri: str) -> bool:
    return uri.startswith("s3://")


def _mounts_scratch(spec: FineTuneJobSpec) -> bool:
    """Returns whether the job mounts a volume at /tmp that does not use the node's disk."""
    on_disk = {volume.name for volume in spec.pod.volumes if volume.empty_dir and not volume.empty_dir.medium}
    mounts = [mount for mount in spec.pod.volume_mounts if mount.mount_path.rstrip("/") == SCRATCH]
    return any(mount.name not in on_disk for mount in mounts)
