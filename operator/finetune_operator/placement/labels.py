"""Reads node labels, including those that clouds set for the GPUs of either vendor."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from finetune_operator.placement.catalogue import Catalogue, GpuModel, GpuVendor
from finetune_operator.placement.quantities import MIB, gib
from finetune_operator.placement.selectors import Requirement

UNKNOWN = "unknown"
INSTANCE_TYPE = "node.kubernetes.io/instance-type"

_CLOUD_NAMES = (
    "gpu.nvidia.com/model",
    "gpu.nvidia.com/class",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
)
_CLOUD_MEMORY = {
    "karpenter.k8s.aws/instance-gpu-memory": MIB,
    "eks.amazonaws.com/instance-gpu-memory": MIB,
    "gpu.nvidia.com/vram": 1000 * MIB,  # CoreWeave writes 81 for 81,559 MiB.
}
_CLOUD_COUNTS = (
    "gpu.nvidia.com/count",
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "karpenter.azure.com/sku-gpu-count",
)
_INSTANCE_TYPES = (INSTANCE_TYPE, "beta.kubernetes.io/instance-type")


@dataclass(frozen=True)
class Gpu:
    """One unit of a GPU resource. A field is None when the node's labels do not give it."""

    vendor: GpuVendor
    name: str
    architecture: str | None = None
    memory: int | None = None
    tflops: float | None = None
    sharing: str | None = None
    """How the GPU is shared, such as "MIG slice" or "time-sliced". A job takes only one unit of a shared GPU."""
    link_gbps: float | None = field(default=None, repr=False)
    """GB/s to the node's other GPUs, or None for PCIe. It stays out of the repr, from which a pool's ID is made."""

    def __str__(self) -> str:
        memory = gib(self.memory) if self.memory else None
        details = ", ".join(filter(None, (self.architecture, memory, self.sharing)))
        name = f"unknown {self.vendor} GPU" if self.name == UNKNOWN else self.name
        return f"{name} ({details})" if details else name


class LabelReader:
    """Reads labels and records them in `pins`, which become the node affinity of pods that want the same GPU."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self.labels = labels
        self.pins: dict[str, Requirement] = {}

    def text(self, *keys: str) -> str | None:
        """Returns the value of the first of these labels that is present and not empty, and records it in `pins`."""
        key = next((key for key in keys if self.labels.get(key)), None)
        if key is None:
            return None
        self.pins[key] = Requirement(key, "In", (self.labels[key],))
        return self.labels[key]

    def number(self, *keys: str) -> int | None:
        text = self.text(*keys)
        return int(text) if text and text.isdecimal() else None

    def unpinned_number(self, *keys: str) -> int | None:
        """Reads a label without recording it, so that its value may differ between the nodes of a pool."""
        return LabelReader(self.labels).number(*keys)


def read_cloud_model(reader: LabelReader, catalogue: Catalogue, vendor: GpuVendor) -> tuple[GpuModel | None, str]:
    """Returns the model and its name according to the cloud, for nodes without the vendor's own labeller."""
    if name := reader.text(*_CLOUD_NAMES):
        model = catalogue.by_name(name, vendor)
        return model, model.name if model else name
    instance_type = LabelReader(reader.labels).text(*_INSTANCE_TYPES)
    if instance_type and (model := catalogue.by_instance_type(instance_type, vendor)):
        # The instance type is recorded only now that it has identified the GPU.
        reader.text(*_INSTANCE_TYPES)
        return model, model.name
    return None, UNKNOWN


def read_cloud_memory(reader: LabelReader) -> int | None:
    for key, unit in _CLOUD_MEMORY.items():
        if size := reader.number(key):
            return size * unit
    return None


def read_cloud_count(reader: LabelReader) -> int | None:
    return reader.unpinned_number(*_CLOUD_COUNTS)
