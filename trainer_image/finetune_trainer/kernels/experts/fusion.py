"""Gives routed experts the fused activation and the faster grouped matmuls, after checking each on this device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune_trainer.base.comparison import CheckFailed, Tensors, gradients_of
from finetune_trainer.kernels.experts.activation import (
    FusedActivation,
    fused_activation,
    own_activation,
    unfused_activation,
)
from finetune_trainer.kernels.experts.grouped import GroupedMatmuls, TorchMatmuls
from finetune_trainer.kernels.experts.projection import Weights
from finetune_trainer.kernels.experts.routed import RoutedForward, run_experts
from finetune_trainer.kernels.experts.triton_matmuls import TritonMatmuls
from finetune_trainer.kernels.layers.fusion import Fusion, sample_token_count

_SHARES = (0, 9, 0, 4, 2, 0)
"""How often each expert of the check is drawn. The third also gets a single row, and the first and last stay idle."""
_CHECKED_TOP_K = 2
_CHECKED_HIDDEN_SIZE = 208
"""It takes several tiles and part of another. The kernels are compiled for any width with the same alignment."""
_CHECKED_TOKENS_AT_ONCE = 16
_MOST_TIMED_BYTES = 2**30
"""The bound on a timed layer's weights, and on its rows. A larger layer is timed on some of its experts, with their
share of the tokens. Under expert parallelism the whole layer's rows would be many times what one rank has room for."""


class _Shape(NamedTuple):
    experts: int
    hidden: int
    projected: int
    """The width of the first matrix's output."""
    activated: int
    is_transposed: bool
    has_bias: bool
    has_norm: bool
    is_trained: bool
    ranks: tuple[int, ...]
    """The LoRA rank of each of the two stacks, or 0."""
    activation: FusedActivation | None


class FusedExpertActivation(Fusion):
    """Keeps torch's grouped matmuls, and fuses the activation between them."""

    name = "expert-activation"
    matmuls: GroupedMatmuls = TorchMatmuls()

    def variant(self, layer: Any) -> Hashable | None:
        return _shape(layer) if isinstance(vars(layer).get("forward"), RoutedForward) else None

    def is_patched(self, layer: nn.Module) -> bool:
        return False

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        return self._fused(layer)(*args, **kwargs)

    def install(self, layers: Sequence[nn.Module], modules: Sequence[nn.Module]) -> None:
        for layer in layers:
            layer.forward = self._fused(layer)

    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        """Compares each expert and each few tokens by themselves, so that one wrong row exceeds bf16's tolerance."""
        shape = _shape(layer)
        shape = shape._replace(experts=len(_SHARES), hidden=min(shape.hidden, _CHECKED_HIDDEN_SIZE + shape.hidden % 16))
        shares = torch.tensor(_SHARES, dtype=torch.float32).expand(sample_token_count(device), -1)
        top_k_index = shares.multinomial(_CHECKED_TOP_K, generator=torch.Generator().manual_seed(0))
        top_k_index[-1, 0] = 2
        sample = _Sample(layer, shape, top_k_index.to(device), dtype)
        if fused:
            # The allocator reuses these blocks, so a gradient that a kernel leaves unwritten cannot be zero by luck.
            poisoned = [torch.full_like(tensor, torch.nan) for tensor in sample.inputs.values()]
            del poisoned
        results = gradients_of(sample.run(self.matmuls) if fused else sample.run_one_by_one(), sample.inputs)
        parts: dict[str, Tensor] = {}
        for name, tensor in results.items():
            if "experts'" not in name:
                pieces = enumerate(tensor.tensor_split(-(-len(tensor) // _CHECKED_TOKENS_AT_ONCE)))
                parts |= {f"part {number} of {name}": piece for number, piece in pieces}
            elif fused and (tensor[0].any() or tensor[-1].any()):
                raise CheckFailed("an expert that got no token has a gradient")
            else:
                parts |= {f"part {number} of {name}": piece for number, piece in enumerate(tensor)}
        return parts

    def workload(self, layer: Any, device: torch.device, dtype: torch.dtype, tokens: int) -> Callable[[], object]:
        shape = _shape(layer)
        expert_bytes = shape.hidden * (shape.projected + shape.activated) * dtype.itemsize
        most_rows = _MOST_TIMED_BYTES // ((shape.hidden + shape.projected + shape.activated) * dtype.itemsize)
        all_top_k = _experts_per_token(layer.config)
        rows_each = min(-(-tokens * all_top_k // shape.experts), most_rows)
        experts = max(min(shape.experts, _MOST_TIMED_BYTES // expert_bytes, most_rows // rows_each), 1)
        top_k = min(all_top_k, experts)
        tokens = max(rows_each * experts // top_k, 2)
        scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0))
        sample = _Sample(layer, shape._replace(experts=experts), scores.topk(top_k).indices.to(device), dtype)

        def forward_and_backward() -> object:
            output = sample.run(self.matmuls)
            return torch.autograd.grad(output, list(sample.inputs.values()), output.detach())

        return forward_and_backward

    def _fused(self, layer: Any) -> Any:
        activation = fused_activation(layer)
        return replace(layer.forward, matmuls=self.matmuls, activate=activation and activation.run)


class FusedExperts(FusedExpertActivation):
    """Also replaces the matmuls by Triton's, which include the gather, the adapter and the bias."""

    name = "experts"
    matmuls = TritonMatmuls()
    rivals = (FusedExpertActivation(),)

    def runs_on(self, device: torch.device) -> bool:
        """Triton does not use the tensor cores of NVIDIA's GPUs before Ampere."""
        return device.type == "cuda" and bool(torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0))


def _shape(experts: Any) -> _Shape:
    forward = experts.forward
    stacks = [getattr(experts, name) for name in forward.stack_names]
    first, second = (stack if experts.is_transposed else stack.mT for stack in stacks)
    adapters = map(forward.adapters.get, forward.stack_names)
    ranks = tuple(0 if adapter is None else adapter.r[adapter.active_adapters[0]] for adapter in adapters)
    layout = experts.is_transposed, experts.has_bias, experts.has_post_expert_norm
    is_trained = any(weight.requires_grad for weight in experts.parameters(recurse=False))
    return _Shape(*first.shape, second.size(1), *layout, is_trained, ranks, fused_activation(experts))  # type: ignore[call-arg]


def _experts_per_token(config: Any) -> int:
    """Only the router knows it. It sizes the timing, so a guess is enough for a config with another name for it."""
    names = "num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), _CHECKED_TOP_K)


class _Sample:
    """Random experts of a shape, and tokens for them."""

    def __init__(self, layer: Any, shape: _Shape, top_k_index: Tensor, dtype: torch.dtype) -> None:
        self._shape, self._top_k_index, self._dtype = shape, top_k_index, dtype
        self._generator = torch.Generator(top_k_index.device).manual_seed(0)
        self.inputs: dict[str, Tensor] = {}
        """The tensors that get a gradient."""
        self._x = self._random("the tokens", len(top_k_index), shape.hidden)
        self._top_k_weights = self._random("the routing weights", *top_k_index.shape)
        self._first = self._weights("first", shape.hidden, shape.projected, shape.ranks[0])
        self._second = self._weights("second", shape.activated, shape.hidden, shape.ranks[1])
        # The layer's own modules may have weights on the meta device. What is not fused needs no check, so anything
        # of the same shape can take its place.
        self._function = own_activation(layer) if shape.activation else lambda x: x[:, -shape.activated :].tanh()
        self._norm = (lambda x, _: x.tanh()) if shape.has_norm else None

    def run(self, matmuls: GroupedMatmuls) -> Tensor:
        first, second = (
            own if own.down is None or own.up is None else own.with_adapter(own.down, own.up, own.scale)
            for own in (self._first, self._second)
        )
        fused = self._shape.activation
        activate = fused.run if fused else partial(unfused_activation, self._function)
        return run_experts(
            matmuls, first, activate, second, self._norm, self._x, self._top_k_index, self._top_k_weights
        )

    def run_one_by_one(self) -> Tensor:
        """The definition, in fp32 and with plain matmuls."""

        def projected(x: Tensor, weights: Weights, expert: int) -> Tensor:
            output = x @ weights.stack[expert].float()
            if weights.down is not None and weights.up is not None:
                output = output + weights.scale * x @ weights.down[expert].float() @ weights.up[expert].float()
            return output if weights.bias is None else output + weights.bias[expert]

        output = torch.zeros_like(self._x, dtype=torch.float32)
        for expert in range(self._shape.experts):
            tokens, choices = torch.where(self._top_k_index == expert)
            # A clamp's gradient jumps at its limit, so both sides must see the same rounded input.
            rows = projected(self._x[tokens].float(), self._first, expert).to(self._dtype).float()
            rows = projected(self._function(rows), self._second, expert)
            rows = self._norm(rows, expert) if self._norm else rows
            output = output.index_add(0, tokens, rows * self._top_k_weights[tokens, choices, None])
        return output

    def _weights(self, which: str, inputs: int, outputs: int, rank: int) -> Weights:
        shape, name = self._shape, f"the experts' {which}"
        sides = (inputs, outputs) if shape.is_transposed else (outputs, inputs)
        stack = self._random(f"{name} matrix" if shape.is_trained else None, shape.experts, *sides, fan_in=inputs)
        weights = Weights(stack if shape.is_transposed else stack.mT)
        if shape.has_bias:
            weights = weights._replace(
                bias=self._random(f"{name} bias" if shape.is_trained else None, shape.experts, outputs)
            )
        if rank:
            down = self._random(f"{name} A", shape.experts, inputs, rank, fan_in=inputs)
            up = self._random(f"{name} B", shape.experts, rank, outputs, fan_in=rank)
            weights = weights._replace(down=down, up=up, scale=0.75)
        return weights

    def _random(self, name: str | None, *size: int, fan_in: int = 1) -> Tensor:
        """A tensor with a name is trained."""
        tensor = torch.empty(size, dtype=self._dtype, device=self._top_k_index.device)
        tensor.normal_(std=fan_in**-0.5, generator=self._generator)
        if name:
            self.inputs[name] = tensor.requires_grad_()
        return tensor
