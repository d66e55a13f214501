"""A model on its way from loaded weights to training, and the settings that decide what is done to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from finetune_api.plan import Plan
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.kernels.attention.interface import AttentionKernel
from finetune_trainer.kernels.layers.cross_entropy import LogitTransform
from finetune_trainer.kernels.nf4 import Packed
from finetune_trainer.model.compute_copies import ComputeCopies
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.forward import ModelWithLoss
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.model.parameters import Slot


@dataclass(frozen=True)
class BuildSettings:
    spec: FineTuneJobSpec
    plan: Plan
    mesh: Mesh
    attention: str
    """transformers' name for the attention implementation."""
    kernel: AttentionKernel | None
    """What the packed attention function calls. None when the model runs its own attention."""
    logit_transform: LogitTransform | None
    """None when the chunked loss cannot follow the model's head."""
    causal: bool = True
    new_token_ids: Sequence[int] = ()
    """Rows of the embedding and the head that LoRA trains too."""
    fuse: bool = True
    vocabulary_size: int | None = None
    """The rows that the embedding and the head are resized to. None if they keep the base's."""
    keeps_own_head: bool = True
    """False for a run that began when resizing tied the head if the config said so, as its checkpoints have it."""
    earlier_adapter: EarlierAdapter | None = None
    images: ImageInputs | None = None

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.plan.precision]

    @property
    def trained_mesh(self) -> DeviceMesh | None:
        """Where FSDP shards the trained weights, or None without FSDP.

        On one rank FSDP only casts, at a high price in host time. It is worth that when a second, half-precision copy
        of all weights does not fit.
        """
        has_room = self.spec.lora is not None or self.dtype == torch.float32 or self.plan.keep_gathered
        return None if self.mesh.world.size == 1 and has_room else self.mesh.weights

    @property
    def base_mesh(self) -> DeviceMesh | None:
        """Where FSDP shards the base model, or None if every rank holds it whole, so that it is never gathered."""
        return None if self.spec.lora is not None and self.plan.shard_size == 1 else self.trained_mesh


@dataclass
class ModelBuild:
    """While the transforms run, the modules' parameters are empty and `values` holds this rank's share of each."""

    settings: BuildSettings
    fsdp_root: ModelWithLoss
    checkpoint_model: Any
    """The model under the names that checkpoints and the export use: a PeftModel under LoRA."""
    blocks: list[nn.Module]
    values: dict[Slot, torch.Tensor]
    kept_in_fp32: set[Slot]
    """The weights that the model wants in fp32 even when it computes in half precision."""
    packed: dict[Slot, Packed]
    """This rank's share of the weights that are held in NF4, until those take their place in `values`."""
    compute_copies: ComputeCopies = field(default_factory=ComputeCopies)
    patches: list[str] = field(default_factory=list)
    fused_layers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def hf_model(self) -> Any:
        """transformers' own model, which both `fsdp_root` and `checkpoint_model` wrap."""
        return self.fsdp_root.model
