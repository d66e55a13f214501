"""Chooses the fused layers for a device, and installs them."""

import torch

from finetune_trainer.kernels.cpu.layers import CpuGate, CpuRmsNorm
from finetune_trainer.kernels.experts.fusion import FusedExperts
from finetune_trainer.kernels.layers.adapted_linear import FusedLora
from finetune_trainer.kernels.layers.cross_entropy import FusedCrossEntropy
from finetune_trainer.kernels.layers.fusion import Fusion, fuse
from finetune_trainer.kernels.layers.gate import FusedGate
from finetune_trainer.kernels.layers.gated_norm import FusedGatedRmsNorm
from finetune_trainer.kernels.layers.norm import FusedRmsNorm
from finetune_trainer.kernels.layers.rope import FusedRope
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.experts import is_routed
from finetune_trainer.model.patches.recurrent_state import recurrent_layers

GPU_FUSIONS = (
    FusedLora(),
    FusedRmsNorm(),
    FusedGatedRmsNorm(),
    FusedGate(),
    FusedRope(),
    FusedExperts(),
    FusedCrossEntropy(),
)


def fusions_for(device: torch.device, dtype: torch.dtype) -> tuple[Fusion, ...]:
    if device.type != "cpu":
        return GPU_FUSIONS
    if dtype == torch.float32:
        return FusedLora(), CpuRmsNorm(), CpuGate()
    return (FusedLora(),)


def fuse_layers(build: ModelBuild) -> None:
    settings = build.settings
    if not settings.fuse:
        return
    # A base layer that is its own FSDP unit must be called, or its weight is not all-gathered, so it is not fused.
    blocks = set(build.blocks)
    skipped = {module for module in build.fsdp_root.modules() if getattr(module, "base_layer", None) in blocks}
    skipped |= {module for module, _ in build.kept_in_fp32}
    if settings.runtime.compile:  # The compiler fuses what is inside a block by itself, except for the experts.
        compiled = {module for block in blocks for module in block.modules() if not is_routed(module)}
        # Nor does it see a recurrent layer that is patched to keep documents apart.
        patched = (layer for layer in recurrent_layers(build.hf_model) if "forward" in vars(layer))
        skipped |= compiled - {module for layer in patched for module in layer.modules()}
    modules = [module for module in build.fsdp_root.modules() if module not in skipped]
    device = settings.mesh.device
    fusions = fusions_for(device, settings.dtype)
    # Under expert parallelism an expert gets the tokens of all ranks in its group.
    tokens = settings.plan.micro_batch_tokens * settings.plan.expert_parallel if settings.times_fusions else None
    in_use, notes = fuse(fusions, modules, device, settings.dtype, settings.mesh.world, tokens)
    build.fused_layers += in_use
    build.notes += notes
