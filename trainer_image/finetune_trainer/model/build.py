"""The state of a model while it is being built for training, and the settings that control the build."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from finetune_api.plan import Plan
from finetune_api.spec.hardware import RuntimeSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.kernels.attention.interface import AttentionKernel
from finetune_trainer.kernels.layers.cross_entropy import LogitTransform
from finetune_trainer.kernels.quantized_data import QuantizedData
from finetune_trainer.model.compute_copies import ComputeCopies
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.expert_parallel import DividedExperts
from finetune_trainer.model.forward import ModelWithLoss, Pooling
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.model.parameters import Slot
from finetune_trainer.model.roles import Role, Trained


@dataclass(frozen=True)
class BuildSettings:
    model: ModelSpec
    role: Role
    runtime: RuntimeSpec
    plan: Plan
    mesh: Mesh
    attention: str
    """transformers' name for the attention implementation."""
    kernel: AttentionKernel | None
    """The kernel that the packed attention function calls. None when the model runs its own attention."""
    logit_transform: LogitTransform | None
    """The scale and soft cap of the model's logits. None when the chunked loss cannot reproduce them."""
    causal: bool = True
    new_token_ids: Sequence[int] = ()
    """The tokens whose rows in the embedding and the head are trained together with LoRA."""
    fuse: bool = True
    times_fusions: bool = True
    """Whether a fusion is timed against its rivals. A miniature's times say nothing, so it runs the fusion itself."""
    vocabulary_size: int | None = None
    """The size to which the embedding and the head are resized. None keeps the base's size."""
    keeps_own_head: bool = True
    """Whether an untied head stays untied.

    It is False only to resume a run in whose checkpoints resizing has tied the head to the embedding.
    """
    earlier_adapter: EarlierAdapter | None = None
    images: ImageInputs | None = None
    pooling: Pooling | None = None
    """How a sequence head reduces a document to one hidden state. None if the model cannot be packed for that."""
    fp8_everywhere: bool = False
    """Whether FP8 is for all linear layers of the blocks, as in a miniature, which has no large ones."""
    seed: int = 0
    """The new weights of a sequence head are drawn from this seed."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.plan.base_precision]

    @property
    def weight_dtype(self) -> torch.dtype:
        """The type in which the model's own weights are held."""
        return torch.float32 if isinstance(self.role, Trained) else self.dtype

    @property
    def trained_mesh(self) -> DeviceMesh | None:
        """The mesh over which FSDP shards the trained weights, or None if the model does not use FSDP.

        On one rank FSDP only casts the weights, which costs a lot of host time. That is worth it only when a second,
        half-precision copy of all weights does not fit in memory.
        """
        has_room = self.weight_dtype == self.dtype or self.plan.keep_gathered
        return None if self.mesh.world.size == 1 and has_room else self.mesh.weights

    @property
    def base_mesh(self) -> DeviceMesh | None:
        """The mesh over which FSDP shards the model's own weights, or None if every rank holds them whole."""
        return self.trained_mesh if isinstance(self.role, Trained) or self.plan.shard_size > 1 else None


@dataclass
class ModelBuild:
    """A model being built.

    During the transforms its parameters are meta tensors, and `values` holds this rank's shards.
    """

    settings: BuildSettings
    fsdp_root: ModelWithLoss
    checkpoint_model: Any
    """The model under the names that checkpoints and the export use: a PeftModel under LoRA."""
    blocks: list[nn.Module]
    values: dict[Slot, torch.Tensor]
    kept_in_fp32: set[Slot]
    """The weights that the model keeps in fp32 even when it computes in half precision."""
    quantized: dict[Slot, QuantizedData]
    """This rank's shard of each quantized weight. `hold_quantized` moves them into `values`."""
    compute_copies: ComputeCopies = field(default_factory=ComputeCopies)
    divided_experts: DividedExperts = field(default_factory=DividedExperts)
    patches: list[str] = field(default_factory=list)
    fused_layers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def hf_model(self) -> Any:
        """transformers' own model, which both `fsdp_root` and `checkpoint_model` wrap."""
        return self.fsdp_root.model
