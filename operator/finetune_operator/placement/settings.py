"""The chart values that steer placement."""

from functools import cached_property
from typing import Literal, Self

from pydantic import Field, model_validator

from finetune_api.base import ApiModel
from finetune_api.kernels import ROCM_FLASH_ARCHITECTURES
from finetune_api.plan import DeviceRequest, GpuToleration
from finetune_api.spec.pod import Quantity, Variable, Volume, VolumeMount
from finetune_operator.placement.catalogue import Catalogue, GpuArchitecture, GpuModel, GpuVendor

ImageKey = Literal["cpu", "nvidia", "nvidiaCuda13", "amd"]

ZONE_LABEL = "topology.kubernetes.io/zone"
CLIQUE_LABEL = "nvidia.com/gpu.clique"


class Images(ApiModel):
    """The trainer images, as full references. The defaults are the chart's, for plans made without a cluster."""

    cpu: str = "finetune-trainer:0.2.0-cpu"
    nvidia: str = "finetune-trainer:0.2.0-cuda12"
    nvidia_cuda13: str = "finetune-trainer:0.2.0-cuda13"
    amd: str = "finetune-trainer:0.2.0-rocm"
    nvidia_vllm: str = "finetune-trainer:0.2.0-cuda12-vllm"
    nvidia_cuda13_vllm: str = "finetune-trainer:0.2.0-cuda13-vllm"
    amd_vllm: str = "finetune-trainer:0.2.0-rocm-vllm"

    def with_vllm(self, key: ImageKey) -> str:
        """Returns the same image with vLLM added, or an empty string if the chart names none."""
        return {"nvidia": self.nvidia_vllm, "nvidiaCuda13": self.nvidia_cuda13_vllm, "amd": self.amd_vllm}.get(key, "")

    def reference(self, key: ImageKey) -> str:
        return {"cpu": self.cpu, "nvidia": self.nvidia, "nvidiaCuda13": self.nvidia_cuda13, "amd": self.amd}[key]


class ImageSupport(ApiModel):
    """What an image was built for."""

    architectures: tuple[GpuArchitecture, ...] = ()
    min_driver: int = Field(default=0, ge=0)
    """The oldest major version of NVIDIA's driver."""
    cpus: tuple[str, ...] = ("amd64", "arm64")


_NOT_ON_ARM = ("sm_70", "sm_75")
"""The architectures that the images lack on Arm, where torch's CUDA wheels start at sm_80."""
_TURING_TO_HOPPER = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90")
_IMAGE_SUPPORT: dict[ImageKey, ImageSupport] = {
    "cpu": ImageSupport(),
    "nvidia": ImageSupport(architectures=("sm_70", *_TURING_TO_HOPPER), min_driver=525),
    "nvidiaCuda13": ImageSupport(architectures=(*_TURING_TO_HOPPER, "sm_100", "sm_103", "sm_120"), min_driver=580),
    "amd": ImageSupport(architectures=("gfx908", *sorted(ROCM_FLASH_ARCHITECTURES)), cpus=("amd64",)),
}


class VendorSettings(ApiModel):
    runtime_class_name: str | None = None
    tolerations: tuple[GpuToleration, ...] = ()
    """Tolerations that are added to those for the usual GPU taints."""


class DeclaredTaint(ApiModel):
    key: str
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] = "NoSchedule"


class DeclaredPool(ApiModel):
    """A pool that an autoscaler can bring up from zero nodes."""

    name: str = Field(min_length=1, max_length=63)
    gpu: str
    """A name that the catalogue knows, such as H100 or A100-80GB."""
    gpus_per_node: int = Field(ge=1, le=64)
    max_nodes: int = Field(default=1, ge=1, le=1024)
    labels: dict[str, str] = Field(min_length=1)
    """Labels that the autoscaler knows its nodes will have. Pods are pinned by all of them."""
    taints: tuple[DeclaredTaint, ...] = ()
    cpu: str | int | None = None
    memory: str | int | None = None
    allocatable: dict[str, Quantity] = {}
    """Each node's other resources, such as ephemeral-storage and vpc.amazonaws.com/efa."""


class NetworkSettings(ApiModel):
    """What the trainer pods of a job on several nodes need to use a site's fast network."""

    node_selector: dict[str, str] = {}
    """The labels of the nodes that have this network. If empty, it applies to nodes that offer RDMA or EFA devices."""
    resources: dict[str, Quantity] = {}
    """The resources that each pod requests. The entry applies only to nodes that have at least these amounts."""
    claims: tuple[DeviceRequest, ...] = ()
    annotations: dict[str, str] = {}
    env: tuple[Variable, ...] = ()
    volumes: tuple[Volume, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()


class GpuSettings(ApiModel):
    nvidia: VendorSettings = VendorSettings()
    amd: VendorSettings = VendorSettings()
    catalogue: tuple[GpuModel, ...] = ()
    pools: tuple[DeclaredPool, ...] = ()
    networks: dict[str, NetworkSettings] = {}
    domain_labels: tuple[str, ...] = (ZONE_LABEL, CLIQUE_LABEL)
    """The node labels whose values all nodes of an attempt share."""
    image_support: dict[ImageKey, ImageSupport] = {}
    """Overrides of what each image supports. A field given here replaces the value for this project's own image."""


class PlacementSettings(ApiModel):
    images: Images = Images()
    gpus: GpuSettings = GpuSettings()

    @model_validator(mode="after")
    def _declared_gpus_are_known(self) -> Self:
        for pool in self.gpus.pools:
            if self.catalogue.by_name(pool.gpu) is None:
                raise ValueError(f"gpus.pools: {pool.name} has the unknown GPU {pool.gpu}; add it to gpus.catalogue")
        return self

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.gpus.catalogue)

    @cached_property
    def image_support(self) -> dict[ImageKey, ImageSupport]:
        support = dict(_IMAGE_SUPPORT)
        for key, override in self.gpus.image_support.items():
            given = override.model_dump(exclude_unset=True, by_alias=False)
            support[key] = support[key].model_copy(update=given)
        return support

    def is_built_for(self, image: ImageKey, architecture: str, cpu: str) -> bool:
        override = self.gpus.image_support.get(image)
        if override and override.architectures:
            return architecture in override.architectures
        if cpu == "arm64" and architecture in _NOT_ON_ARM:
            return False
        return architecture in self.image_support[image].architectures

    def vendor(self, vendor: GpuVendor) -> VendorSettings:
        return self.gpus.nvidia if vendor == "nvidia" else self.gpus.amd
