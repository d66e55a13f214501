"""The hardware and layout chosen for one attempt."""

from typing import Literal

from pydantic import Field

from finetune_api.base import ApiModel
from finetune_api.spec.hardware import Attention, Precision

Vendor = Literal["nvidia", "amd", "cpu"]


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
    reasons: list[str] = []
    """Why each choice was made."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.processes_per_node
