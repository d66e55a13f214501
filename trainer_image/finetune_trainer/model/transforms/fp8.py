"""Gives the large linear layers of the blocks FP8 matmuls, for `runtime.precision: fp8`."""

import re
from functools import partial

from torch import nn

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import first_failure
from finetune_trainer.kernels import fp8
from finetune_trainer.kernels.fp8_check import check_fp8
from finetune_trainer.model.blocks import outermost
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.experts import routers
from finetune_trainer.model.roles import Frozen

_LEAST_WIDTH = 1024
"""The fewest inputs and outputs of a layer in FP8. Below that, the casts cost more than FP8 saves."""
_ATTENTION = re.compile(r"Attention\d*$")
"""Remote code names a class for each kernel, such as DeepseekV3FlashAttention2."""


def use_fp8(build: ModelBuild) -> None:
    settings = build.settings
    if settings.plan.precision != "fp8" or isinstance(settings.role, Frozen):
        return
    layers = _chosen_layers(build)
    # Each shape gets its own compiled casts, so each is checked.
    for shape in dict.fromkeys((layer.out_features, layer.in_features) for layer in layers):
        if failure := first_failure(partial(check_fp8, shape, settings.mesh.device), settings.mesh.world):
            advice = "Run `finetune doctor` on this node, or set runtime.precision to auto"
            message = f"FP8 matmuls do not work on this device: {failure}. {advice}."
            raise JobError(Reason.KERNEL_CHECK_FAILED, message, "spec.runtime.precision")
    for layer in layers:
        fp8.multiply_in_fp8(layer)
    if layers:
        build.fused_layers.append("fp8")
    else:
        build.notes.append("The whole model trains in bf16, as it has no large feed-forward layer outside its experts.")


def _chosen_layers(build: ModelBuild) -> list[nn.Linear]:
    """Leaves out routers, because a coarser rounding would change which experts they choose, and LoRA's matrices."""
    left_out = routers(build.hf_model) | {module for module, _ in build.kept_in_fp32}
    blocks, least_width = outermost(build.blocks), 0
    if not build.settings.fp8_everywhere:
        # Attention and the outer blocks have a quarter of the weights, but would more than double FP8's error.
        blocks, least_width = blocks[1:-1], _LEAST_WIDTH
        attention = (module for module in build.hf_model.modules() if _ATTENTION.search(type(module).__name__))
        left_out.update(part for module in attention for part in module.modules())
    for path, module in build.hf_model.named_modules():
        # An expert that is a module of its own gets too few tokens to pay for casting its weights.
        if path.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict):
            left_out.update(module.modules())
    candidates = {module for block in blocks for module in block.modules()} - left_out
    return [
        layer
        for path, layer in build.hf_model.named_modules()
        if type(layer) is nn.Linear and layer in candidates and ".lora_" not in path
        if all(side >= least_width and side % fp8.WIDTH_MULTIPLE == 0 for side in layer.weight.shape)
    ]
