"""Stand-ins for GPU kernels on fake tensors. Each allocates what the kernel does, and computes nothing."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.models.nemotron_h import modeling_nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5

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
        mock.patch.multiple(
            modeling_nemotron_h,
            mamba2_split_conv1d_scan_combined=_mamba,
            causal_conv1d_fn=_convolution,
            mamba2_chunk_scan=_mamba_scan,
        ),
        mock.patch.multiple(modeling_qwen3_5, causal_conv1d_fn=_convolution, torch_chunk_gated_delta_rule=_delta_rule),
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


def _convolution(inputs, weight, bias, **_):
    return _Convolution.apply(inputs, weight, *([] if bias is None else [bias]))


class _Convolution(torch.autograd.Function):
    """`causal_conv1d_fn` of causal-conv1d, with its rules for the channel-last layout, which packed documents need."""

    @staticmethod
    def forward(ctx, inputs, *weights):
        assert inputs.stride(1) == 1
        assert inputs.size(1) % 8 == inputs.stride(2) % 8 == 0
        ctx.save_for_backward(inputs, *weights)
        return torch.empty_like(inputs)

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _mamba_scan(x, dt, a, b, c, *, chunk_size, D, dt_bias, **_):
    return _MambaScan.apply(chunk_size, x, dt, a, b, c, D, dt_bias)


class _MambaScan(torch.autograd.Function):
    """The large tensors of `mamba_chunk_scan_combined` in mamba-ssm 2.3.1."""

    @staticmethod
    def forward(ctx, chunk_size, x, dt, a, b, *others):
        assert x.size(2) % b.size(2) == 0
        assert dt.shape == x.shape[:3]
        assert a.shape == x.shape[2:3]
        scanned, ctx.chunk_size = x.new_empty(x.shape), chunk_size
        ctx.save_for_backward(scanned, torch.empty_like(dt, dtype=torch.float32), x, dt, a, b, *others)
        return scanned

    @staticmethod
    def backward(ctx, _):
        _, _, *inputs = ctx.saved_tensors
        x, (_, tokens, groups, state_size) = inputs[0], inputs[3].shape
        states = (-(-tokens // ctx.chunk_size), *x.shape[2:], state_size)
        held = [x.new_empty(tokens, groups * ctx.chunk_size, dtype=torch.float32)]
        held += [x.new_empty(states, dtype=dtype) for dtype in 2 * (torch.float32, x.dtype)]
        del held
        return None, *(own.new_empty(own.shape) for own in inputs)


def _delta_rule(q, k, v, *, g, beta, **_):
    return _DeltaRule.apply(q, k, v, g, beta), None


class _DeltaRule(torch.autograd.Function):
    """The large tensors of `chunk_gated_delta_rule` in flash-linear-attention 0.6.2."""

    CHUNK = 64

    @staticmethod
    def forward(ctx, q, k, v, g, beta):
        assert v.size(2) % k.size(2) == 0
        assert g.shape == beta.shape == v.shape[:3]
        # It keeps the normalized queries and keys, a contiguous copy of the values, and each chunk's inverse.
        kept = [own.new_empty(own.shape) for own in (q, k, v, g, beta)]
        ctx.save_for_backward(*kept, k.new_empty(*v.shape[:3], _DeltaRule.CHUNK))
        return v.new_empty(v.shape)

    @staticmethod
    def backward(ctx, _):
        *inputs, _ = ctx.saved_tensors
        _, tokens, heads, value_size = inputs[2].shape
        k, key_size = inputs[1], inputs[1].size(3)
        # Each chunk's state and its gradient; w and the gradients of q and k for every value head; u, the new values
        # and their gradient.
        held = [k.new_empty(2, -(-tokens // _DeltaRule.CHUNK), heads, key_size, value_size)]
        held += [k.new_empty(3, tokens, heads, key_size + value_size)]
        gradients = [own.new_empty(own.shape) for own in inputs]
        del held
        return tuple(gradients)
