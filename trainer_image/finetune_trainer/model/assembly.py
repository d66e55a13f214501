"""Builds the module that trains: loads the model, applies each transform in turn, and puts the weights in."""

from collections.abc import Callable
from pathlib import Path

from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.blocks import find_blocks
from finetune_trainer.model.build import BuildSettings, ModelBuild
from finetune_trainer.model.forward import ModelWithLoss
from finetune_trainer.model.loading import LoadedModel, load_weights
from finetune_trainer.model.parameters import replace_parameters
from finetune_trainer.model.roles import Frozen
from finetune_trainer.model.transforms.compiling import compile_blocks
from finetune_trainer.model.transforms.expert_dispatch import dispatch_to_experts
from finetune_trainer.model.transforms.expert_lora import adapt_experts
from finetune_trainer.model.transforms.fp8 import use_fp8
from finetune_trainer.model.transforms.freezing import cast_frozen_weights, freeze
from finetune_trainer.model.transforms.fusing import fuse_layers
from finetune_trainer.model.transforms.heartbeats import send_heartbeats
from finetune_trainer.model.transforms.idle_experts import give_idle_experts_gradients
from finetune_trainer.model.transforms.isolation import isolate_documents
from finetune_trainer.model.transforms.lora import add_lora
from finetune_trainer.model.transforms.merging import merge_earlier_adapter
from finetune_trainer.model.transforms.quantizing import hold_quantized
from finetune_trainer.model.transforms.recompute import checkpoint_activations
from finetune_trainer.model.transforms.sharding import shard
from finetune_trainer.model.vocabulary import resize_vocabulary

TRANSFORMS: tuple[Callable[[ModelBuild], None], ...] = (
    merge_earlier_adapter,
    freeze,
    isolate_documents,
    add_lora,
    cast_frozen_weights,
    adapt_experts,
    use_fp8,
    fuse_layers,
    hold_quantized,
    give_idle_experts_gradients,
    dispatch_to_experts,
    compile_blocks,
    checkpoint_activations,
    shard,
    send_heartbeats,
)
"""The transforms in order. Each wraps the result of the earlier ones, and does nothing unless the settings need it."""


def build_model(architecture: Architecture, directory: Path, settings: BuildSettings) -> ModelBuild:
    return assemble(resize_vocabulary(load_weights(architecture, directory, settings), settings), settings)


def assemble(loaded: LoadedModel, settings: BuildSettings) -> ModelBuild:
    build = ModelBuild(
        settings,
        fsdp_root=ModelWithLoss(
            loaded.model, settings.kernel, settings.logit_transform, settings.images, settings.pooling
        ),
        checkpoint_model=loaded.model,
        blocks=find_blocks(loaded.model, settings.runtime.fsdp_wrap),
        values=loaded.values,
        kept_in_fp32=loaded.kept_in_fp32,
        quantized=loaded.quantized,
        notes=loaded.notes,
    )
    for transform in TRANSFORMS:
        transform(build)
    replace_parameters(build.hf_model, lambda slot, _: build.values[slot])
    build.values.clear()  # FSDP pads uneven shards into new tensors, and the old ones should then be freed.
    is_training = not isinstance(settings.role, Frozen)
    build.checkpoint_model.train(is_training)
    build.fsdp_root.train(is_training)
    return build
