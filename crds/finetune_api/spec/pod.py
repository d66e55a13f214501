"""The pod settings that a job may give. Each has the same form as in a Pod, and no others are accepted."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from finetune_api.base import ApiModel, cel_rules

ObjectName = Annotated[str, Field(min_length=1, max_length=253)]
VolumeName = Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
FilePath = Annotated[str, Field(min_length=1, max_length=1024)]
LabelValue = Annotated[str, Field(max_length=63)]
Text = Annotated[str, Field(max_length=32_768)]
Quantity = int | Annotated[str, Field(max_length=32, pattern=r"^[0-9]+(\.[0-9]+)?(m|k|[MGTPE]|[KMGTPE]i)?$")]

_VOLUME_SOURCES = ("persistentVolumeClaim", "configMap", "secret", "emptyDir", "csi", "hostPath")
_ONE_VOLUME_SOURCE = f"give exactly one of {', '.join(_VOLUME_SOURCES)}"


class Reference(ApiModel):
    """An object in the job's namespace."""

    name: ObjectName
    """The object's name."""


class OptionalReference(Reference):
    """An object in the job's namespace."""

    optional: bool | None = None
    """Start the pod even if the object does not exist."""


class KeyReference(OptionalReference):
    """One key of an object in the job's namespace."""

    key: ObjectName
    """The key."""


class FieldReference(ApiModel):
    """A field of the pod."""

    field_path: FilePath
    """Its path, such as spec.nodeName."""


class VariableSource(ApiModel):
    """Where the value comes from: a Secret, a ConfigMap or the pod."""

    secret_key_ref: KeyReference | None = None
    config_map_key_ref: KeyReference | None = None
    field_ref: FieldReference | None = None


class Variable(ApiModel):
    name: ObjectName
    """The variable's name."""
    value: Text | None = None
    """Its value, taken literally: $(NAME) is not expanded."""
    value_from: VariableSource | None = None


class VariableSet(ApiModel):
    prefix: ObjectName | None = None
    """A prefix for each variable's name."""
    secret_ref: OptionalReference | None = None
    config_map_ref: OptionalReference | None = None


class Toleration(ApiModel):
    key: Annotated[str, Field(max_length=317)] | None = None
    """The taint's key. An empty key with the operator Exists matches all taints."""
    operator: Literal["Equal", "Exists"] | None = None
    """Equal (the default) requires the taint's value to match, and Exists accepts any value."""
    value: LabelValue | None = None
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. An empty effect matches all effects."""
    toleration_seconds: int | None = None
    """How many seconds a pod stays on a node after a NoExecute taint is added."""


class KeyFile(ApiModel):
    key: ObjectName
    """The key."""
    path: FilePath
    """The relative path of the file that holds its value."""


class ClaimSource(ApiModel):
    """A PersistentVolumeClaim."""

    claim_name: ObjectName
    """The object's name."""
    read_only: bool | None = None
    """Attach the volume read-only."""


class KeyFiles(ApiModel):
    items: list[KeyFile] | None = Field(default=None, max_length=64)
    """The keys to mount. By default, all of them."""
    default_mode: int | None = Field(default=None, ge=0, le=0o777)
    """The files' permission bits."""
    optional: bool | None = None
    """Start the pod even if the object does not exist."""


class ConfigMapSource(KeyFiles):
    """A ConfigMap's keys as files."""

    name: ObjectName
    """The object's name."""


class SecretSource(KeyFiles):
    """A Secret's keys as files."""

    secret_name: ObjectName
    """The object's name."""


class EmptyDirSource(ApiModel):
    """A temporary folder that is deleted with the pod."""

    medium: Literal["", "Memory"] | None = None
    """Memory, or empty for the node's disk."""
    size_limit: Quantity | None = None
    """The volume's size limit."""


class CsiSource(ApiModel):
    """An inline volume of a CSI driver, such as a mounted bucket with a model or data. Most cannot hold an output."""

    driver: ObjectName
    """The driver's name."""
    read_only: bool | None = None
    """Attach the volume read-only."""
    volume_attributes: dict[str, FilePath] | None = Field(default=None, max_length=32)
    """The driver's own settings."""
    node_publish_secret_ref: Reference | None = None


class HostPathSource(ApiModel):
    """A folder on the node. The job is refused unless the chart's security.allowedHostPaths allows the path."""

    path: FilePath
    """The path on the node."""
    type: LabelValue | None = None
    """The type that the path must have, such as Directory."""


class Volume(ApiModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (f"[{', '.join(f'has(self.{name})' for name in _VOLUME_SOURCES)}].exists_one(x, x)", _ONE_VOLUME_SOURCE)
        )
    )

    name: VolumeName
    """The name that volumeMounts uses."""
    persistent_volume_claim: ClaimSource | None = None
    config_map: ConfigMapSource | None = None
    secret: SecretSource | None = None
    empty_dir: EmptyDirSource | None = None
    csi: CsiSource | None = None
    host_path: HostPathSource | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if len(self.to_wire().keys() & _VOLUME_SOURCES) != 1:
            raise ValueError(_ONE_VOLUME_SOURCE)
        return self


class VolumeMount(ApiModel):
    name: VolumeName
    """The name of an entry in spec.pod.volumes."""
    mount_path: FilePath
    """The path in the container."""
    sub_path: FilePath | None = None
    """Mount only this folder or file of the volume."""
    read_only: bool | None = None
    """Mount the volume read-only."""


class PodResources(ApiModel):
    """The host resources of each trainer pod, which override the planned ones. Request GPUs in spec.resources."""

    requests: dict[str, Quantity] = Field(default={}, max_length=16)
    """Resource requests, such as cpu and memory."""
    limits: dict[str, Quantity] = Field(default={}, max_length=16)
    """Resource limits, such as memory and ephemeral-storage."""


class PodSpec(ApiModel):
    """Settings for the prepare and trainer pods."""

    labels: dict[str, LabelValue] = Field(default={}, max_length=64)
    """Labels for the pods. Kueue's labels are put on the Job instead."""
    annotations: dict[str, Text] = Field(default={}, max_length=64)
    """Annotations for the pods."""
    env: list[Variable] = Field(default=[], max_length=128)
    """Environment variables, such as HF_TOKEN from a Secret."""
    env_from: list[VariableSet] = Field(default=[], max_length=32)
    """Secrets and ConfigMaps whose keys all become variables."""
    node_selector: dict[str, LabelValue] = Field(default={}, max_length=64)
    """Labels that the nodes must have."""
    tolerations: list[Toleration] = Field(default=[], max_length=64)
    """Tolerations for the pods, besides those for GPU taints."""
    volumes: list[Volume] = Field(default=[], max_length=32)
    """Extra volumes. Those that a pvc:// or configmap:// URI names are mounted automatically."""
    volume_mounts: list[VolumeMount] = Field(default=[], max_length=32)
    """Where the extra volumes are mounted."""
    resources: PodResources = PodResources()
    image: Annotated[str, Field(min_length=1, max_length=512)] | None = None
    """A custom image, built on a trainer image, to use instead of the planned one."""
    image_pull_secrets: list[Reference] = Field(default=[], max_length=16)
    """Secrets for pulling the image."""
    priority_class_name: ObjectName | None = None
    """The pods' PriorityClass."""
    scheduler_name: ObjectName | None = None
    """The scheduler for the trainer pods. With volcano, they are gang-scheduled."""
    service_account_name: ObjectName | None = None
    """The pods' ServiceAccount, such as one for cloud workload identity. The job is refused unless the chart's
    security.allowedServiceAccounts lists it.
    """

    @property
    def claim_volumes(self) -> dict[str, str]:
        """The name of the volume that declares each claim."""
        return {v.persistent_volume_claim.claim_name: v.name for v in self.volumes if v.persistent_volume_claim}
