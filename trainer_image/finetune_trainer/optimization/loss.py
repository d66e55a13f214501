"""Cross-entropy through the head, a chunk of tokens at a time, without ever holding all logits."""

from dataclasses import dataclass
from typing import Any

import torch

# 512 MB in fp32: about 1,000 tokens of a 128k vocabulary, enough to keep the matmuls efficient.
CHUNK_LOGITS = 2**27


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: scale it, then perhaps cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def summed_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    transform: LogitTransform,
) -> torch.Tensor:
    """`hidden` holds only the trained tokens, and may hold none."""
    loss: torch.Tensor = _HeadLoss.apply(  # type: ignore[no-untyped-call]
        hidden.to(weight.dtype), weight, bias, targets, transform, torch.is_grad_enabled()
    )
    return loss


class _HeadLoss(torch.autograd.Function):
    """Forms each chunk's gradients while its logits exist, so that nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        transform: LogitTransform,
        training: bool,
    ) -> torch.Tensor:
        ctx.dtype = weight.dtype
        ctx.gradients = hidden_gradient, weight_gradient, bias_gradient = [
            torch.zeros_like(tensor, dtype=torch.float32) if training and needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad[:3], strict=True)
        ]
        loss = hidden.new_zeros((), dtype=torch.float32)
        rows = max(CHUNK_LOGITS // weight.size(0), 1)
        for start in range(0, hidden.size(0), rows):
            chunk = slice(start, start + rows)
            logits = transform.apply_(torch.nn.functional.linear(hidden[chunk], weight, bias).float())
            slope = (1 - (logits / transform.cap).square_()).mul_(transform.scale) if transform.cap else transform.scale
            chunk_loss, gradient = _cross_entropy_(logits, targets[chunk, None])
            loss += chunk_loss
            if not training:
                continue
            if transform != LogitTransform():
                gradient *= slope
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
            gradient = gradient.to(weight.dtype)
            if hidden_gradient is not None:
                hidden_gradient[chunk] = gradient @ weight
            if weight_gradient is not None and weight.dtype == torch.float32:
                weight_gradient.addmm_(gradient.T, hidden[chunk])
            elif weight_gradient is not None:
                weight_gradient += gradient.T @ hidden[chunk]
        return loss

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = (None if gradient is None else gradient.mul_(outer[0]).to(ctx.dtype) for gradient in gradients)
        return *scaled, None, None, None


def _cross_entropy_(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss, and its gradient in the memory of `logits`."""
    logits -= logits.amax(dim=1, keepdim=True)
    right = logits.gather(1, targets)
    total = logits.exp_().sum(dim=1, keepdim=True)
    return (total.log() - right).sum(), logits.div_(total).scatter_add_(1, targets, torch.full_like(right, -1))
