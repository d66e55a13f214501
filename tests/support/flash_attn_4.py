"""flash-attn 4's real compiler, reached through the trainer's adapter and autograd, on the stand-in CUDA runtime."""

from importlib import import_module
from unittest import mock

import torch

from cuda_standin.values import without_values
from finetune_trainer.checks.kernel import _SHORT_SEGMENTS, KernelCheck, _options
from finetune_trainer.kernels.attention.varlen import flash_4

CUDA = torch.device("cuda", 0)


def compiled_kernels(variant):
    """The classes of the kernels that a forward and a backward pass compile. The import reads the environment."""
    compiler = import_module("flash_attn.cute.interface").cute
    segments = _SHORT_SEGMENTS.to(CUDA)
    inputs = KernelCheck([], CUDA, torch.bfloat16)._inputs(variant, segments, strided=True)
    options = _options(variant, segments, inputs.get("sinks"))
    with without_values(), mock.patch.object(compiler, "compile", wraps=compiler.compile) as compile_kernel:
        output = flash_4(inputs["queries"], inputs["keys"], inputs["values"], segments, options)
        torch.autograd.grad(output, list(inputs.values()), torch.empty_like(output))
    return {type(call.args[0]).__name__ for call in compile_kernel.call_args_list}
