"""torch.compile on each block, once for all pack lengths."""

import os
import shutil

import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model.blocks import outermost
from finetune_trainer.model.build import ModelBuild


def compile_blocks(build: ModelBuild) -> None:
    if not build.settings.runtime.compile:
        return
    device = build.settings.mesh.device
    # Inductor builds C++ for a CPU, and Triton builds a C launcher for a GPU.
    compiler = os.environ.get("CXX", "g++") if device.type == "cpu" else os.environ.get("CC", "gcc")
    if shutil.which(compiler) is None:
        message = (
            f"Compiling needs {compiler}, which is not installed here. Set it to false, or use an image that has it."
        )
        raise JobError(Reason.INVALID_SPEC, message, "spec.runtime.compile")
    for block in outermost(build.blocks):
        block.forward = torch.compile(block.forward, dynamic=True)
