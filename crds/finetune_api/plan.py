"""The hardware and layout chosen for one attempt."""

from typing import Literal

from pydantic import Field

from finetune_api.base import ApiModel
from finetune_api.spec.hardware import Attention, Precision

Vendor = Literal["nvidia", "amd", "cpu"]


class NodeRequirement(ApiModel):
    """A condition on a node's labels, as in node affinity."""

    key: str
    """The label."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    """How the label relates to the values."""
    values: tuple[str, ...] | None = None
    """The values to compare with."""


class GpuToleration(ApiModel):
    """A taint of GPU nodes that the pods tolerate."""

    key: str = Field(min_length=1)
    """The taint's key."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint's value has to match."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect; any when absent."""


class PodPlacement(ApiModel):
    """What pins a pod to the chosen pool, and what it asks of its node."""

    match_expressions: list[NodeRequirement] = []
    """One term of required node affinity."""
    tolerations: list[GpuToleration] = []
    """Added to the job's own."""
    runtime_class_name: str | None = None
    """The vendor's runtime class, where the chart names one."""
    cpu: str | None = None
    """The CPU request."""
    memory: str | None = None
    """The host memory request."""


class Plan(ApiModel):
    """The hardware and layout chosen for the job, and why."""

    vendor: Vendor
    """Whose GPUs the job runs on, or cpu."""
    gpu: str | None = None
    """The GPU model, such as H100."""
    architecture: str | None = None
    """The GPU's architecture, such as sm_90 or gfx942."""
    resource_name: str | None = None
    """The extended resource that the pods ask for."""
    image: str | None = None
    """The trainer image."""
    attention: Attention
    """The attention kernel to try first."""
    precision: Precision
    """The type to compute in."""
    nodes: int = Field(ge=1)
    """The number of pods, one on each node."""
    processes_per_node: int = Field(ge=1)
    """Ranks in each pod, one for each GPU."""
    context_parallel: int = Field(ge=1)
    """The number of ranks that share each example."""
    shard_size: int = Field(ge=1)
    """The number of ranks that share one copy of the weights and optimizer state."""
    micro_batch_tokens: int = Field(ge=1)
    """The tokens that a rank takes through the model at once. A longer example goes alone."""
    activation_checkpointing: bool
    """Whether activations are recomputed in the backward pass."""
    keep_gathered: bool = False
    """Whether each rank keeps whole weights and gradients through a step, so that shards communicate once a step."""
    estimated_memory_bytes: int | None = Field(default=None, ge=0)
    """The expected peak of one rank's tensors."""
    peak_tflops: float | None = Field(default=None, gt=0)
    """One GPU's dense 16-bit peak, where it is known."""
    pool: str | None = None
    """Identifies the group of alike nodes that was chosen."""
    pod: PodPlacement = PodPlacement()
    reasons: list[str] = []
    """Why each choice was made."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.processes_per_node
