"""Stand-ins for GPU kernels on fake tensors. Each allocates what the kernel does, and computes nothing."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.models.nemotron_h import modeling_nemotron_h

from finetune_trainer.kernels.experts.fusion import FusedExperts
from finetune_trainer.kernels.layers import fusion
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.fusion import Fusion
from finetune_trainer.model.patches import recurrent_state
from finetune_trainer.model.transforms import fusing


@contextmanager
def gpu_kernels(fusions=fusing.GPU_FUSIONS):
    """The trainer's checks of a kernel need values, so here they all pass, and no rival is faster."""
    with (
        mock.patch.object(fusing, "fusions_for", return_value=fusions),
        mock.patch.object(Fusion, "check"),
        mock.patch.object(FusedExperts, "runs_on", return_value=True),
        mock.patch.object(fusion, "_fastest", lambda candidates, *_: candidates[0]),
        mock.patch.object(TokenwiseKernel, "launch", _launch),
        mock.patch.object(recurrent_state, "fused_kernels_installed", return_value=True),
        mock.patch.object(recurrent_state, "_check_boundaries"),
        mock.patch.object(recurrent_state, "_boundaries", return_value={}),
        mock.patch.object(modeling_nemotron_h, "mamba2_split_conv1d_scan_combined", _mamba),
    ):
        yield


@torch.library.custom_op("simulation::fused_kernel", mutates_args=["outputs"])
def fused_kernel(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    """One operation that reads its inputs and writes its outputs once, for those who count traffic."""


def _launch(kernel, *arguments):
    signature = tuple((own.shape, own.dtype) if isinstance(own, torch.Tensor) else own for own in arguments)
    templates = _results(kernel.function, signature)
    outputs = tree_map_only(torch.Tensor, lambda own: torch.empty(own.shape, dtype=own.dtype), templates)
    fused_kernel(_tensors(arguments), _tensors(outputs))
    return outputs


@cache
def _results(function, signature):
    with _disable_current_modes(), torch.device("meta"):
        return function(*(torch.empty(own[0], dtype=own[1]) if isinstance(own, tuple) else own for own in signature))


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _mamba(projected, conv_weight, conv_bias, dt_bias, a, *, D, rmsnorm_weight, outproj_weight, **options):
    small_weights = conv_weight, conv_bias, dt_bias, a, D, rmsnorm_weight
    return _Mamba.apply(options, projected, outproj_weight, *small_weights)


class _Mamba(torch.autograd.Function):
    """The large tensors of `mamba_split_conv1d_scan_combined` in mamba-ssm 2.3.1, for as long as it holds each."""

    @staticmethod
    def forward(ctx, options, projected, out_weight, *small_weights):
        scanned = projected.new_empty(1, projected.size(1), out_weight.size(1))
        ctx.options = options
        ctx.save_for_backward(projected, scanned, out_weight, *small_weights)
        # The forward pass's temporaries are fewer than the backward pass's, so they never make the peak.
        return functional.linear(scanned, out_weight)

    @staticmethod
    def backward(ctx, d_output):
        projected, scanned, out_weight, *small_weights = ctx.saved_tensors
        tokens, width = scanned.shape[1:]
        conv_width = len(small_weights[0])
        chunk_size, groups = ctx.options["chunk_size"], ctx.options["ngroups"]
        state_size = (conv_width - width) // (2 * groups)

        d_projected = torch.empty_like(projected)
        # The norm's output and the gradient of its input; the convolution's output and the gradient of that.
        held = [projected.new_empty(tokens, size) for size in (width, width, conv_width, conv_width)]
        # The gradient of the norm's output, and the products of B and C within each chunk.
        held += [d_output @ out_weight, projected.new_empty(tokens, groups * chunk_size, dtype=torch.float32)]
        # Each chunk's state and its gradient exist in fp32 and in the compute type at once.
        states = (-(-tokens // chunk_size), width, state_size)
        held += [projected.new_empty(states, dtype=dtype) for dtype in 2 * (torch.float32, projected.dtype)]
        del held
        d_out_weight = d_output[0].T @ scanned[0]
        return None, d_projected, d_out_weight, *map(torch.empty_like, small_weights)
