"""What the job runs on, and how. None of this changes the result beyond rounding."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from finetune_api.base import ApiModel, cel_rules
from finetune_api.spec.fields import Affects, Edit

Attention = Literal["flash_attention_4", "flash_attention_3", "flash_attention_2", "sdpa", "eager"]
Precision = Literal["bf16", "fp16", "fp32"]
TrainingPrecision = Literal[Precision, "fp8"]
"""With fp8, everything but some matmuls of a training step is in bf16."""
Switch = Literal["auto", "always", "never"]
PatchName = Literal[
    "nemotron-h-flash-attention",
    "rocm-sdpa-no-flash",
    "recurrent-state-per-document",
    "esm-token-dropout-per-document",
    "rope-length-per-document",
]
ShortName = Annotated[str, Field(min_length=1, max_length=128)]
_GpuCount = Annotated[int, Field(strict=True, ge=0, le=65_536)]
_Degree = Annotated[int, Field(strict=True, ge=1, le=1024)]

_EVEN_NODES = "gpus is a total, and must be a multiple of nodes"
_CPU_HAS_NO_GPU = "gpus: 0 trains on CPU, so leave vendor and gpuModels out"
_MAX_BELOW_GPUS = "maxGpus is the most that the job may grow to, and must be at least gpus"
_MAX_ON_CPU = "gpus: 0 trains on CPU and cannot grow, so leave maxGpus out"
_MAX_WITH_NODES = "nodes fixes the job's size, and maxGpus lets it change; remove one of them"
_FLASH_IS_16_BIT = "flash attention needs precision bf16 or fp16"


class ResourcesSpec(ApiModel):
    """Limits on the hardware that the operator may choose."""

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            ("type(self.gpus) == string || !has(self.nodes) || self.gpus % self.nodes == 0", _EVEN_NODES),
            (
                "type(self.gpus) == string || self.gpus > 0"
                " || self.vendor == 'any' && (!has(self.gpuModels) || size(self.gpuModels) == 0)",
                _CPU_HAS_NO_GPU,
            ),
            ("!has(self.maxGpus) || type(self.gpus) == string || self.gpus <= self.maxGpus", _MAX_BELOW_GPUS),
            ("!has(self.maxGpus) || type(self.gpus) == string || self.gpus > 0", _MAX_ON_CPU),
            ("!has(self.maxGpus) || !has(self.nodes)", _MAX_WITH_NODES),
        )
    )

    gpus: Annotated[Literal["auto"] | _GpuCount, Edit.WHILE_IDLE, Affects.NOTHING] = "auto"
    """The total number of GPUs. auto chooses the fewest on which the job fits, and uses whole nodes if it needs more
    than one. 0 trains on CPU.
    """
    max_gpus: Annotated[int | None, Edit.WHILE_IDLE, Affects.NOTHING] = Field(default=None, ge=1, le=65_536)
    """The most GPUs that the job may grow to while they are idle. It starts on `gpus`, and returns to as few when other
    jobs wait. Each change of size saves a checkpoint and resumes from it. `finetune run` ignores this field.
    """
    vendor: Annotated[Literal["any", "nvidia", "amd"], Edit.WHILE_IDLE, Affects.NOTHING] = "any"
    """The GPU vendor."""
    gpu_models: Annotated[list[ShortName] | None, Edit.WHILE_IDLE, Affects.NOTHING] = Field(default=None, max_length=32)
    """Acceptable GPU models, such as H100 or MI300X, in order of preference."""
    nodes: Annotated[int | None, Edit.WHILE_IDLE, Affects.NOTHING] = Field(default=None, ge=1, le=8192)
    """The number of nodes. By default, the fewest that provide the GPUs."""

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.gpus != "auto" and self.nodes and self.gpus % self.nodes:
            raise ValueError(_EVEN_NODES)
        if self.gpus == 0 and (self.vendor != "any" or self.gpu_models):
            raise ValueError(_CPU_HAS_NO_GPU)
        return self

    @model_validator(mode="after")
    def _can_grow(self) -> Self:
        if self.max_gpus is None:
            return self
        if self.gpus == 0:
            raise ValueError(_MAX_ON_CPU)
        if self.gpus != "auto" and self.gpus > self.max_gpus:
            raise ValueError(_MAX_BELOW_GPUS)
        if self.nodes:
            raise ValueError(_MAX_WITH_NODES)
        return self


class RuntimeSpec(ApiModel):
    """Overrides for choices that the operator otherwise makes."""

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            ("self.precision != 'fp32' || !self.attention.startsWith('flash')", _FLASH_IS_16_BIT)
        )
    )

    attention: Annotated[Literal["auto", Attention], Edit.WHILE_IDLE, Affects.NOTHING] = "auto"
    """The attention kernel. auto chooses the fastest that passes the start-up check. If you name a kernel, the trainer
    never falls back to another.
    """
    precision: Annotated[Literal["auto", TrainingPrecision], Edit.WHILE_IDLE, Affects.NOTHING] = "auto"
    """The floating-point type of the forward and backward passes. auto uses bf16 where the GPU supports it. On older
    GPUs it uses fp16, and switches to fp32 if the model overflows fp16. Trained weights and optimizer state are always
    fp32. fp8 is bf16 with the large linear layers multiplied in FP8, on GPUs that have it. auto never chooses it.
    """
    packing: Annotated[Switch, Edit.WHILE_IDLE, Affects.NOTHING] = "auto"
    """Pack several examples into one sequence, without padding. auto packs them if a start-up check shows that this
    does not change the model's result. With always, the job fails if that check fails.
    """
    context_parallel: Annotated[Literal["auto"] | _Degree, Edit.WHILE_IDLE, Affects.NOTHING] = "auto"
    """The context-parallel degree: the number of ranks over which each sequence is split. auto splits sequences only if
    the longest example would not fit in memory otherwise.
    """
    expert_parallel: Annotated[Literal["auto"] | _Degree, Edit.WHILE_IDLE, Affects.NOTHING] = "auto"
    """The expert-parallel degree: the number of ranks among which each layer's experts are divided, in a mixture of
    experts. auto divides them only if a step is then estimated to be faster, inside a node or over a fast network.
    """
    activation_checkpointing: Annotated[Switch, Edit.WHILE_IDLE, Affects.NOTHING] = "auto"
    """Recompute activations in the backward pass to save memory. auto recomputes only as many blocks as it needs to."""
    compile: Annotated[bool, Edit.WHILE_IDLE, Affects.NOTHING] = False
    """Compile each block with torch.compile. This adds about a minute to start-up, and needs a compiler in the image.
    """
    sampler: Annotated[Literal["auto", "builtin", "vllm"], Edit.WHILE_IDLE, Affects.NOTHING] = "auto"
    """What generates the answers that are trained. auto takes vLLM where it is installed, fits in memory and gives the
    trainer's log-probabilities, and otherwise the built-in sampler. With vllm, the job fails instead.
    """
    fsdp_wrap: Annotated[list[ShortName], Edit.WHILE_IDLE, Affects.NOTHING] = Field(default=[], max_length=32)
    """The names of the module classes that FSDP wraps as units. When empty, the model's blocks are detected."""
    disabled_patches: Annotated[list[PatchName], Edit.WHILE_IDLE, Affects.NOTHING] = Field(default=[], max_length=32)
    """Model patches to disable. Each patch works around a bug in transformers or PyTorch."""

    @property
    def fixed_degrees(self) -> dict[str, int]:
        """The degrees above 1 that are not left to the planner, by field name. Each must divide the number of ranks."""
        degrees = {"contextParallel": self.context_parallel, "expertParallel": self.expert_parallel}
        return {name: degree for name, degree in degrees.items() if degree != "auto" and degree > 1}

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.precision == "fp32" and self.attention.startswith("flash"):
            raise ValueError(_FLASH_IS_16_BIT)
        return self
