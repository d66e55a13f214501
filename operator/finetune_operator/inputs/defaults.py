"""The chart's defaults for jobs, and how a job's own settings override them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from pydantic import Field, field_validator

from finetune_api.base import ApiModel
from finetune_api.named_models import named_models
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import LabelValue, PodResources, PodSpec
from finetune_api.uris import DOWNLOADED, parse_uri

T = TypeVar("T")

_NO_POD_SETTINGS = PodSpec()


class JobDefaults(ApiModel):
    pod: PodSpec = PodSpec()
    cache_uri: str | None = Field(default=None, min_length=1)
    """The model cache for jobs with an hf:// or oci:// model, or a job:// model, whose base may be one of those."""
    queue: LabelValue | None = None
    """The Kueue LocalQueue of jobs that name none."""
    pod_security_context: dict[str, Any] = {}
    """Fields that override trainer.podSecurityContext. A job cannot set its user or groups itself."""

    @field_validator("cache_uri")
    @classmethod
    def _writable(cls, uri: str | None) -> str | None:
        if uri is not None:
            parse_uri(uri, ("pvc", "s3", "path"))
        return uri

    @field_validator("pod")
    @classmethod
    def _names_no_queue(cls, pod: PodSpec) -> PodSpec:
        if "kueue.x-k8s.io/queue-name" in pod.labels:
            raise ValueError("set the default queue with `queue`; in pod.labels it would replace a job's own")
        return pod

    def over(self, general: "JobDefaults") -> "JobDefaults":
        return JobDefaults(
            pod=merged_pod(self.pod, general.pod),
            cache_uri=self.cache_uri or general.cache_uri,
            queue=general.queue if self.queue is None else self.queue,
            pod_security_context=general.pod_security_context | self.pod_security_context,
        )


def with_defaults(spec: FineTuneJobSpec, pod: PodSpec, cache_uri: str | None) -> FineTuneJobSpec:
    may_download = (model.uri.startswith((*DOWNLOADED, "job://")) for model in named_models(spec).values())
    if cache_uri and spec.model.cache_uri is None and any(may_download):
        spec = spec.model_copy(update={"model": spec.model.model_copy(update={"cache_uri": cache_uri})})
    if pod != _NO_POD_SETTINGS:
        spec = spec.model_copy(update={"pod": merged_pod(spec.pod, pod)})
    return spec


def merged_pod(own: PodSpec, defaults: PodSpec) -> PodSpec:
    """Merges two pod specs. Where both name the same key, variable, volume or path, `own` wins."""
    merged = {
        "labels": defaults.labels | own.labels,
        "annotations": defaults.annotations | own.annotations,
        "node_selector": defaults.node_selector | own.node_selector,
        "env": _merged_list(defaults.env, own.env, lambda variable: variable.name),
        "env_from": _merged_list(defaults.env_from, own.env_from, lambda source: source),
        "tolerations": _merged_list(defaults.tolerations, own.tolerations, lambda toleration: toleration),
        "volumes": _merged_list(defaults.volumes, own.volumes, lambda volume: volume.name),
        "volume_mounts": _merged_list(
            defaults.volume_mounts, own.volume_mounts, lambda mount: mount.mount_path.rstrip("/")
        ),
        "image_pull_secrets": _merged_list(
            defaults.image_pull_secrets, own.image_pull_secrets, lambda secret: secret.name
        ),
        "resources": _merged_resources(own.resources, defaults.resources),
    }
    unset = {name: getattr(defaults, name) for name, value in own if value is None}
    return own.model_copy(update=unset | merged)


def _merged_list(defaults: Sequence[T], own: Sequence[T], key: Callable[[T], Hashable]) -> list[T]:
    """Joins two lists, with the defaults first, because Kubernetes takes the later of two sources of a variable."""
    replaced = {key(item) for item in own}
    return [*(item for item in defaults if key(item) not in replaced), *own]


def _merged_resources(own: PodResources, defaults: PodResources) -> PodResources:
    """Merges the job's requests and limits with the defaults.

    A resource that the job names gets neither the default request nor the default limit, because a request above its
    limit would be refused.
    """
    named = own.requests.keys() | own.limits.keys()
    requests = {name: amount for name, amount in defaults.requests.items() if name not in named}
    limits = {name: amount for name, amount in defaults.limits.items() if name not in named}
    return PodResources(requests=requests | own.requests, limits=limits | own.limits)
