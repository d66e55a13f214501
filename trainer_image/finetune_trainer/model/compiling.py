"""torch.compile on each block, once for all pack lengths."""

import os
import shutil
from collections.abc import Sequence

import torch
from torch import nn

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model.blocks import outermost


def compile_blocks(blocks: Sequence[nn.Module], device: torch.device) -> None:
    # Inductor builds C++ for a CPU, and Triton builds a C launcher for a GPU.
    compiler = os.environ.get("CXX", "g++") if device.type == "cpu" else os.environ.get("CC", "gcc")
    if shutil.which(compiler) is None:
        message = (
            f"Compiling needs {compiler}, which is not installed here. Set it to false, or use an image that has it."
        )
        raise JobError(Reason.INVALID_SPEC, message, "spec.runtime.compile")
    for block in outermost(blocks):
        block.forward = torch.compile(block.forward, dynamic=True)
