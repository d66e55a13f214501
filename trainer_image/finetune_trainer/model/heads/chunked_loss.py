"""The loss through the model's head, a chunk of tokens at a time, without ever holding all logits.

In every function `hidden` holds only the trained tokens, and may hold none.

torch's `linear_cross_entropy` is not used, because torch 2.11 lacks it and it has no soft cap.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional

from finetune_trainer.kernels.layers.cross_entropy import CrossEntropy


class HeadInputs(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    targets: torch.Tensor


class ChunkLoss(Protocol):
    """A loss for each token, such as `CrossEntropy`."""

    @property
    def chunk_tokens(self) -> int: ...

    def __call__(
        self, logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, temperature: float = 1, /
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each token's loss, and the gradient of the weighted losses for the logits."""


_Gradients = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
_NO_GRADIENTS = (False, False, False)


def summed_loss(inputs: HeadInputs, chunk_loss: ChunkLoss, gradient_scale: torch.Tensor) -> torch.Tensor:
    """Returns the summed loss, and computes each chunk's gradients while its logits exist to avoid recomputing them.

    `gradient_scale` is the gradient that the result is expected to receive. The backward pass corrects for any other
    value, but fp16 gradients stay in range only at their final scale, which loss scaling controls.
    """
    loss: torch.Tensor = _SummedLoss.apply(  # type: ignore[no-untyped-call]
        *inputs, chunk_loss, gradient_scale, torch.is_grad_enabled()
    )
    return loss


def token_logprobs(inputs: HeadInputs, cross_entropy: CrossEntropy, temperature: float = 1) -> torch.Tensor:
    """Returns each target's log-probability, whose weight in the loss is known only in the backward pass.

    With a frozen head, the backward pass just scales each token's saved gradient. With a trained head, it has to
    recompute the logits.
    """
    is_frozen = not any(tensor is not None and tensor.requires_grad for tensor in (inputs.weight, inputs.bias))
    function = _FrozenTokenLogprobs if is_frozen and inputs.hidden.requires_grad else _TokenLogprobs
    logprobs: torch.Tensor = function.apply(*inputs, cross_entropy, temperature)  # type: ignore[no-untyped-call]
    return logprobs


@torch.no_grad()
def predictions(inputs: HeadInputs, cross_entropy: CrossEntropy) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each target's log-probability, and the argmax token at its position."""
    weights = torch.ones_like(inputs.targets, dtype=torch.float32)
    top_tokens = torch.empty_like(inputs.targets)
    losses, _ = _through_head(inputs, cross_entropy, weights, _NO_GRADIENTS, top_tokens=top_tokens)
    return -losses, top_tokens


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *tensors, chunk_loss, gradient_scale, training = arguments
        inputs = HeadInputs(*tensors)
        wanted = ctx.needs_input_grad[:3] if training else _NO_GRADIENTS
        weights = gradient_scale.expand(len(inputs.targets))
        losses, ctx.gradients = _through_head(inputs, chunk_loss, weights, wanted)
        ctx.gradient_scale, ctx.dtype = gradient_scale, inputs.weight.dtype
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        correction = d_outputs[0] / ctx.gradient_scale
        corrected = [None if gradient is None else gradient.mul_(correction).to(ctx.dtype) for gradient in gradients]
        return *corrected, None, None, None, None


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *tensors, ctx.cross_entropy, ctx.temperature = arguments
        inputs = HeadInputs(*tensors)
        ctx.save_for_backward(*inputs)
        weights = torch.ones_like(inputs.targets, dtype=torch.float32)
        losses, _ = _through_head(inputs, ctx.cross_entropy, weights, _NO_GRADIENTS, ctx.temperature)
        return -losses

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = HeadInputs(*ctx.saved_tensors)
        _, gradients = _through_head(
            inputs, ctx.cross_entropy, -d_outputs[0], ctx.needs_input_grad[:3], ctx.temperature
        )
        return *gradients, None, None, None


class _FrozenTokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *tensors, cross_entropy, temperature = arguments
        inputs = HeadInputs(*tensors)
        weights = torch.ones_like(inputs.targets, dtype=torch.float32)
        losses, (d_hidden, _, _) = _through_head(inputs, cross_entropy, weights, (True, False, False), temperature)
        ctx.save_for_backward(d_hidden)
        return -losses

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (d_hidden,) = ctx.saved_tensors
        # Multiply in fp32, because a token's weight times the loss scale may overflow fp16.
        scaled = torch.mul(d_hidden, -d_outputs[0][:, None], out=torch.empty_like(d_hidden))
        return scaled, None, None, None, None, None


def _through_head(
    inputs: HeadInputs,
    chunk_loss: ChunkLoss,
    weights: torch.Tensor,
    wanted: tuple[bool, ...],
    temperature: float = 1,
    top_tokens: torch.Tensor | None = None,
) -> tuple[torch.Tensor, _Gradients]:
    """Returns each token's loss, and the `wanted` gradients of the weighted losses for (hidden, weight, bias).

    `top_tokens` is filled with each token's argmax, which scaling and capping the logits do not change.
    """
    hidden, weight, bias, targets = inputs
    hidden_wanted, weight_wanted, bias_wanted = wanted
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    d_hidden = torch.empty_like(hidden) if hidden_wanted else None
    d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if bias_wanted else None
    d_weight = None  # The first chunk allocates it, which avoids zero-filling the model's largest tensor.
    for start in range(0, len(hidden), chunk_loss.chunk_tokens):
        chunk = slice(start, start + chunk_loss.chunk_tokens)
        logits = functional.linear(hidden[chunk], weight, bias)
        if top_tokens is not None:
            top_tokens[chunk] = logits.argmax(dim=1)
        losses[chunk], d_logits = chunk_loss(logits, targets[chunk, None], weights[chunk, None], temperature)
        if d_hidden is not None:
            d_hidden[chunk] = d_logits @ weight
        if d_bias is not None:
            d_bias += d_logits.sum(0, dtype=torch.float32)
        if weight_wanted:
            d_weight = _plus_product(d_weight, d_logits.T, hidden[chunk])
        del logits, d_logits  # Free them now, or they would still be held while the next chunk is computed.
    if weight_wanted and d_weight is None:
        d_weight = torch.zeros_like(weight)
    return losses, (d_hidden, d_weight, d_bias)


def _plus_product(total: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns `total + a @ b` in fp32, whatever the factors' dtype. It updates `total` in place."""
    if total is None:
        return (a @ b).float()
    return total.addmm_(a, b) if a.dtype == torch.float32 else total.add_(a @ b)
