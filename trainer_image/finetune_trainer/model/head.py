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
        hidden_wanted, weight_wanted, bias_wanted = (training and needed for needed in ctx.needs_input_grad[:3])
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32) if hidden_wanted else None
        bias_gradient = weight.new_zeros(len(weight), dtype=torch.float32) if bias_wanted else None
        weight_gradient = None  # The first chunk makes it, which spares filling the model's largest tensor with zeros.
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
            if weight_wanted:
                weight_gradient = _plus_product(weight_gradient, gradient.T, hidden[chunk])
        if weight_wanted and weight_gradient is None:
            weight_gradient = torch.zeros_like(weight)
        ctx.gradients = hidden_gradient, weight_gradient, bias_gradient
        return loss

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = (None if gradient is None else gradient.mul_(outer[0]).to(ctx.dtype) for gradient in gradients)
        return *scaled, None, None, None


def _plus_product(total: torch.Tensor | None, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Summed in fp32, whatever the factors are."""
    if total is None:
        return (a @ b).float()
    return total.addmm_(a, b) if a.dtype == torch.float32 else total.add_(a @ b)


def _cross_entropy_(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss, and its gradient in the memory of `logits`."""
    logits -= logits.amax(dim=1, keepdim=True)
    right = logits.gather(1, targets)
    total = logits.exp_().sum(dim=1, keepdim=True)
    return (total.log() - right).sum(), logits.div_(total).scatter_add_(1, targets, torch.full_like(right, -1))
