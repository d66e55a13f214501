"""The hardware and layout chosen for one attempt."""

from typing import Literal

from pydantic import Field

from finetune_api.base import ApiModel
from finetune_api.spec.hardware import Attention, Precision, TrainingPrecision

Vendor = Literal["nvidia", "amd", "cpu"]
MAX_KEYS_PER_TOKEN = 8
"""A limit on the keys of a micro-batch, as a multiple of its size in tokens.

A shared prefix is stored once, but each layer temporarily copies its keys for every document that uses it.
"""
MAX_ANSWERS_PER_BATCH = 256
"""The most answers that a rank generates at once, however many `Sampling.batch_tokens` would allow."""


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
    """Equal requires the taint's value to match, and Exists accepts any value."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. If it is absent, all effects are tolerated."""


class DeviceRequest(ApiModel):
    """Devices that each pod claims through Dynamic Resource Allocation (DRA)."""

    device_class_name: str = Field(min_length=1)
    """The DeviceClass."""
    count: int = Field(default=1, ge=1)
    """The number of devices."""
    selector: str | None = None
    """A CEL expression that each device satisfies."""


class Estimate(ApiModel):
    """A rough estimate of the time to train and to generate answers, from the GPU's peak speed. It excludes loading,
    saving and a run's evaluations of the loss.
    """

    seconds: int = Field(ge=0)
    """The estimated time for all training steps and generated answers."""
    gpu_hours: float = Field(ge=0)
    """The estimated time in hours, multiplied by the number of GPUs."""
    basis: str
    """What the estimate assumes."""


class Storage(ApiModel):
    """The space that the run needs in its output, besides the downloaded model and the tokenized data."""

    total_bytes: int = Field(ge=0)
    """The peak size of the checkpoints and the export together."""
    checkpoints: int = Field(ge=0)
    """The most checkpoints that exist at once, including one that is being written."""
    checkpoint_bytes: int = Field(ge=0)
    """The size of one checkpoint."""
    export_bytes: int = Field(ge=0)
    """The size of the export, including merged/."""


class PlanWarning(ApiModel):
    """A warning about this plan. Each is also posted as an Event."""

    reason: str
    """The kind of warning: NoFastNetwork, LowDiskSpace or ShortGracePeriod."""
    message: str
    """What may happen, and what to do."""


class PodPlacement(ApiModel):
    """The scheduling constraints and resource requests that put the pods on the chosen nodes."""

    match_expressions: list[NodeRequirement] = []
    """One term of required node affinity."""
    preferred_hostnames: list[str] | None = None
    """The nodes that the pods prefer, because the job ran on them before it was resized."""
    tolerations: list[GpuToleration] = []
    """Tolerations for the taints of GPU nodes, added to those in spec.pod."""
    runtime_class_name: str | None = None
    """The RuntimeClass for the GPU vendor, if the chart sets one."""
    cpu: str | None = None
    """The CPU request."""
    memory: str | None = None
    """The host memory request."""
    ephemeral_storage: str | None = None
    """The ephemeral-storage request, for the files that are copied from S3."""
    limits: dict[str, str] | None = None
    """The limits that a ResourceQuota or LimitRange of the namespace makes necessary."""
    grace_seconds: int | None = None
    """The time from SIGTERM to SIGKILL."""
    gpu_claim: DeviceRequest | None = None
    network_resources: dict[str, str] | None = None
    """The RDMA or EFA devices of each pod, and any other resources that the chart's network names."""
    network_name: str | None = None
    """The entry of the chart's gpus.networks that applies to the pods."""
    shared_labels: list[str] | None = None
    """Node labels, such as the zone, that must have the same value for all pods. The scheduler chooses the value."""
    compute_domain: bool | None = None
    """Whether the nodes are connected by NVLink, so that the pods need a ComputeDomain."""
    topology_aware: bool | None = None
    """Whether Kueue's topology-aware scheduling assigns the nodes."""


class Sampling(ApiModel):
    """How each rank generates the answers that graders score."""

    batch_tokens: int = Field(ge=1)
    """The most tokens in a batch: its answers times the length of the longest prompt plus maxNewTokens. The KV cache
    and the prompts' activations of that many tokens fit in memory. A longer prompt gets a batch of its own.
    """
    keep_gathered: bool
    """Whether FSDP keeps the whole weights on each rank while it generates. Otherwise they are gathered for each token.
    """
    vllm_bytes: int | None = Field(default=None, ge=1)
    """The memory that each rank's vLLM takes while it is awake. It is absent if the job does not sample with vLLM."""
    why_no_vllm: str | None = None
    """Why a job that samples its answers cannot use vLLM on this hardware."""


class Plan(ApiModel):
    """The hardware and layout chosen for the job, and why."""

    vendor: Vendor
    """The GPU vendor, or cpu."""
    gpu: str | None = None
    """The GPU model, such as H100."""
    architecture: str | None = None
    """The GPU's architecture, such as sm_90 or gfx942."""
    resource_name: str | None = None
    """The extended resource that the pods ask for. Absent on CPU, and for GPUs that are claimed through DRA."""
    image: str | None = None
    """The trainer image."""
    attention: Attention
    """The attention kernel that the trainer tries first. status.runtime names the one in use."""
    precision: TrainingPrecision
    """The floating-point type of the forward and backward passes."""
    nodes: int = Field(ge=1)
    """The number of pods, one on each node."""
    processes_per_node: int = Field(ge=1)
    """Ranks in each pod, one for each GPU."""
    extra_gpus: int | None = Field(default=None, ge=1)
    """How many of the GPUs the job has grown by through resources.maxGpus, and gives back when other jobs need them."""
    context_parallel: int = Field(ge=1)
    """The context-parallel degree: the number of ranks over which each sequence is split."""
    expert_parallel: int = Field(default=1, ge=1)
    """The expert-parallel degree: the number of ranks among which each layer's experts are divided. It divides
    shardSize.
    """
    shard_size: int = Field(ge=1)
    """The size of an FSDP shard group. With more ranks than this, the groups are replicas (HSDP)."""
    micro_batch_tokens: int = Field(ge=1)
    """Tokens in one rank's micro-batch, the unit of gradient accumulation. A longer example gets one of its own."""
    activation_checkpointing: bool
    """Whether activations are recomputed in the backward pass."""
    recomputed_percent: int | None = Field(default=None, ge=1, le=99)
    """The percentage of each kind of block that activation checkpointing recomputes, rounded up. It is absent if all
    blocks or none are recomputed.
    """
    keep_gathered: bool = False
    """Whether FSDP keeps weights and gradients unsharded through a step, so that ranks communicate once a step."""
    sampling: Sampling | None = None
    estimated_memory_bytes: int | None = Field(default=None, ge=0)
    """The estimated peak memory of one rank's tensors, in a step or while it generates answers."""
    peak_tflops: float | None = Field(default=None, gt=0)
    """One GPU's peak dense 16-bit TFLOP/s, for MFU. Absent if it is not known."""
    pool: str | None = None
    """The ID of the chosen pool, which is a group of nodes with the same hardware."""
    domain: str | None = None
    """The zone and NVLink domain to which a multi-node plan is pinned."""
    network: Literal["rdma", "tcp"] | None = None
    """The network between the nodes of a multi-node plan. rdma includes InfiniBand, RoCE, EFA and NVLink."""
    estimate: Estimate | None = None
    storage: Storage | None = None
    stop_seconds: int | None = Field(default=None, ge=0)
    """A rough estimate of the time that the pods need to finish a step and save it, once they are told to stop."""
    pod: PodPlacement = PodPlacement()
    reasons: list[str] = []
    """Why each choice was made, and the warnings."""
    warnings: list[PlanWarning] | None = None
    """The warnings about this plan."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def gpus(self) -> int:
        return 0 if self.vendor == "cpu" else self.ranks

    @property
    def base_precision(self) -> Precision:
        """The type of activations and frozen weights, and of every pass outside a training step."""
        return "bf16" if self.precision == "fp8" else self.precision

    def with_reason(self, reason: str) -> "Plan":
        return self.model_copy(update={"reasons": [*self.reasons, reason]})

    def with_warning(self, reason: str, message: str) -> "Plan":
        warnings = [*(self.warnings or ()), PlanWarning(reason=reason, message=message)]
        return self.with_reason(f"warning: {message}").model_copy(update={"warnings": warnings})
