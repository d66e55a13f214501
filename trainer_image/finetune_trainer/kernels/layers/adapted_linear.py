"""Frozen linear layers and their LoRA adapters as one operation.

PEFT scales each adapter's full-width output and adds it in separate kernels. Here the matmuls do the scaling, and the
base layer's matmul accumulates into the adapter's result.

Layers that read the same input (q, k and v, or gate and up) are also fused with each other. Their A matrices are
stacked for one matmul, so the input is read once, and their input gradients are summed by the matmuls that produce
them. The parameters themselves stay separate, under PEFT's names.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import nn

from finetune_trainer.base.comparison import Tensors, gradients_of, random_input, randomize
from finetune_trainer.kernels import fp8
from finetune_trainer.kernels.layers.fusion import Fusion, sample_token_count
from finetune_trainer.kernels.layers.shared_inputs import children_with_shared_input

_SAMPLE_WIDTH = 48


class FusedLora(Fusion):
    name = "lora"

    def variant(self, layer: Any) -> Hashable | None:
        return self.name if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear else None

    def forward(self, layer: Any, x: torch.Tensor) -> Any:
        outputs = _joined_outputs([layer], x)
        return outputs[0] if outputs else lora.Linear.forward(layer, x)

    def install(self, layers: Sequence[nn.Module], modules: Sequence[nn.Module]) -> None:
        super().install(layers, modules)
        fused = set(layers)
        for parent in modules:
            children = {name: child for name, child in parent.named_children() if child in fused}
            parent_class: Any = type(parent)
            for names in children_with_shared_input(parent_class) if len(children) > 1 else ():
                siblings = [children[name] for name in names if name in children]
                if len(siblings) > 1:
                    joined = _Siblings(self, siblings)
                    for layer in siblings:
                        layer.forward = partial(joined.forward, layer)

    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        """Runs a few small layers in place of `layer`, which is enough because only torch's own matmuls are used."""
        config = LoraConfig(r=8, lora_alpha=24, target_modules=["first", "second", "last"])
        small = inject_adapter_in_model(config, _SampleLayers())
        randomize(small)
        small.to(device, dtype)
        if fused:
            self.install(list(small.children()), [small])
        x = random_input(1, sample_token_count(device), _SAMPLE_WIDTH, device=device, dtype=dtype)
        trained = {name: weight for name, weight in small.named_parameters() if weight.requires_grad}
        return gradients_of(small(x), {"its input": x, **trained})


class _SampleLayers(nn.Module):
    """Two layers that share an input and are fused together, and one that runs alone."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(_SAMPLE_WIDTH, 32), nn.Linear(_SAMPLE_WIDTH, 16, bias=False)
        self.last = nn.Linear(32 + 16, 32)

    def forward(self, x: torch.Tensor) -> Any:
        return self.last(torch.cat([self.first(x), self.second(x)], dim=-1))


class _Siblings:
    """Layers that their parent calls one after another with the same input. The first call computes all outputs.

    A later layer uses its precomputed output only if it gets the same tensor object, unmodified. Otherwise it runs
    alone, so a wrong guess about the parent's code costs time but never changes a result.
    """

    def __init__(self, fusion: FusedLora, layers: Sequence[nn.Module]) -> None:
        self._fusion = fusion
        self._layers = layers
        self._waiting: dict[nn.Module, tuple[torch.Tensor, int, torch.Tensor]] = {}
        """For each layer whose call is still to come: the input, the input's version counter, and the output."""

    def forward(self, layer: nn.Module, x: torch.Tensor) -> Any:
        if layer is self._layers[0]:
            # An inference tensor has no version counter, so an in-place change could not be detected.
            outputs = None if x.is_inference() else _joined_outputs(self._layers, x)
            results = zip(self._layers, outputs, strict=True) if outputs else ()
            self._waiting = {sibling: (x, x._version, output) for sibling, output in results}
        if layer in self._waiting:
            given, version, output = self._waiting.pop(layer)
            if given is x and version == x._version:
                return output
        return self._fusion.forward(layer, x)


class _Weights(NamedTuple):
    base: torch.Tensor
    bias: torch.Tensor | None
    down: torch.Tensor
    """LoRA's A."""
    up: torch.Tensor
    """LoRA's B."""


def _joined_outputs(layers: Sequence[Any], x: torch.Tensor) -> list[torch.Tensor] | None:
    """Returns the layers' outputs from one fused operation, or None if PEFT's own forward is needed.

    Dropout is one such case, because it gives each layer a different input.
    """
    if torch.is_autocast_enabled(x.device.type):
        return None
    scales: list[float] = []
    tensors: list[torch.Tensor | None] = []
    for layer in layers:
        (adapter,) = layer.active_adapters
        base = layer.base_layer
        own = _Weights(base.weight, base.bias, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight)
        needs_casts = not x.dtype == own.base.dtype == own.down.dtype
        has_dropout = layer.training and not isinstance(layer.lora_dropout[adapter], nn.Identity)
        if needs_casts or has_dropout or layer.disable_adapters or layer.merged or layer.lora_variant:
            return None
        scales.append(layer.scaling[adapter])
        tensors.extend(own)
    flat = x if x.ndim == 2 else x.reshape(-1, x.size(-1))
    in_fp8 = [fp8.is_in_fp8(layer.base_layer) for layer in layers]
    outputs = _AdaptedLinears.apply(flat, scales, in_fp8, *tensors)  # type: ignore[no-untyped-call]
    return [output if x.ndim == 2 else output.view(*x.shape[:-1], output.size(-1)) for output in outputs]


class _AdaptedLinears(torch.autograd.Function):
    """The fused forward and backward pass. `tensors` holds the `_Weights` of each layer in turn."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, scales: Sequence[float], in_fp8: Sequence[bool], *tensors: Any
    ) -> tuple[torch.Tensor, ...]:
        layers = _by_layer(tensors)
        middle = x @ _joined([layer.down for layer in layers]).T
        ctx.save_for_backward(x, middle, *tensors)
        ctx.scales, ctx.in_fp8 = scales, in_fp8
        ctx.set_materialize_grads(False)
        outputs = []
        for layer, own_middle, scale, is_fp8 in zip(layers, _columns(middle, layers), scales, in_fp8, strict=True):
            if is_fp8:  # An FP8 matmul cannot accumulate, so the adapter's matmul does.
                output = fp8.output(x, layer.base).addmm_(own_middle, layer.up.T, alpha=scale)
                outputs.append(output if layer.bias is None else output.add_(layer.bias))
                continue
            if layer.bias is None:
                output = _scaled_product(own_middle, layer.up.T, scale)
            else:
                output = torch.addmm(layer.bias, own_middle, layer.up.T, alpha=scale)
            # The adapter's output is computed first and the base accumulates into it. A barely trained adapter's output
            # would be lost if it were added to a result already rounded to half precision.
            outputs.append(output.addmm_(x, layer.base.T))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> tuple[torch.Tensor | None, ...]:
        x, middle, *tensors = ctx.saved_tensors
        layers = _by_layer(tensors)
        # A layer whose output was not used gets no gradient, as in PEFT. With zeros, weight decay would move it.
        used = {index: d_output.contiguous() for index, d_output in enumerate(d_outputs) if d_output is not None}
        d_middle = torch.empty_like(middle) if len(used) == len(layers) else torch.zeros_like(middle)
        d_middles, middles = _columns(d_middle, layers), _columns(middle, layers)
        for index, d_output in used.items():
            d_middles[index].addmm_(d_output, layers[index].up, beta=0, alpha=ctx.scales[index])

        d_x = None
        if ctx.needs_input_grad[0]:
            # The A matrices are stacked again, because keeping the stack would cost a second copy of them.
            d_x = d_middle @ _joined([layer.down for layer in layers])
            for index, d_output in used.items():
                if ctx.in_fp8[index]:
                    d_x += fp8.input_gradient(d_output, layers[index].base)
                else:
                    d_x.addmm_(d_output, layers[index].base)

        d_downs = (d_middle.T @ x).split([layer.down.size(0) for layer in layers])
        gradients: list[torch.Tensor | None] = []
        for index, scale in enumerate(ctx.scales):
            if index in used:
                gradients += None, None, d_downs[index], _scaled_product(used[index].T, middles[index], scale)
            else:
                gradients += None, None, None, None
        return d_x, None, None, *gradients


def _by_layer(tensors: Sequence[Any]) -> list[_Weights]:
    size = len(_Weights._fields)
    return [_Weights(*tensors[start : start + size]) for start in range(0, len(tensors), size)]


def _joined(matrices: list[torch.Tensor]) -> torch.Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


def _columns(middle: torch.Tensor, layers: Sequence[_Weights]) -> Sequence[torch.Tensor]:
    """Splits `middle` into one view per layer, which a matmul can read or write without a copy."""
    return [middle] if len(layers) == 1 else middle.split_with_sizes([layer.down.size(0) for layer in layers], dim=1)


def _scaled_product(a: torch.Tensor, b: torch.Tensor, scale: float) -> torch.Tensor:
    """Returns `scale * a @ b`. With a `beta` of zero, `addmm_` does not read the uninitialized output."""
    return a.new_empty(a.size(0), b.size(1)).addmm_(a, b, beta=0, alpha=scale)
