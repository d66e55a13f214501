"""Computes the losses and their gradient for a chunk of logits, in plain torch or as one fused kernel."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from finetune_trainer.base.comparison import Tensors, random_input
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.fusion import Fusion, sample_token_count

# This is 512 MB in fp32, and about 1,000 tokens of a 128k vocabulary, which is enough to keep the matmuls efficient.
CHUNK_LOGITS = 2**27


@dataclass(frozen=True)
class LogitTransform:
    """The scale and the optional soft cap that a model applies to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def at_temperature(self, temperature: float) -> "LogitTransform":
        """Returns the transform whose result is this one's, divided by `temperature`."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def apply_(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: torch.Tensor) -> torch.Tensor | float:
        if self.cap:
            return (1 - (transformed / self.cap).square_()).mul_(self.scale)
        return self.scale


class CrossEntropy(nn.Module):
    def __init__(self, vocabulary_size: int, transform: LogitTransform) -> None:
        super().__init__()
        self.vocabulary_size = vocabulary_size
        self.transform = transform

    @property
    def chunk_tokens(self) -> int:
        return max(CHUNK_LOGITS // self.vocabulary_size, 1)

    def forward(
        self, logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, temperature: float = 1
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each token's loss in fp32, and the gradient of the weighted losses in the dtype of `logits`.

        `targets` and `weights` are [tokens, 1]. This works in place, so it overwrites fp32 logits.
        """
        transform = self.transform.at_temperature(temperature)
        scores = transform.apply_(logits.float())
        slope = transform.slope(scores)
        scores -= scores.amax(dim=1, keepdim=True)
        target_scores = scores.gather(1, targets)
        total = scores.exp_().sum(dim=1, keepdim=True)
        gradient = scores.mul_(weights / total).scatter_add_(1, targets, -weights)
        if transform != LogitTransform():
            gradient *= slope
        return (total.log() - target_scores).squeeze(1), gradient.to(logits.dtype)


class FusedCrossEntropy(Fusion):
    name = "cross-entropy"

    def variant(self, layer: Any) -> Hashable | None:
        return layer.vocabulary_size if isinstance(layer, CrossEntropy) else None

    def forward(
        self, layer: Any, logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, temperature: float = 1
    ) -> Any:
        transform = layer.transform.at_temperature(temperature)
        return _kernel(logits, targets, weights, transform.scale, transform.cap)

    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        tokens = min(sample_token_count(device), layer.chunk_tokens)
        logits = 4 * random_input(tokens, layer.vocabulary_size, device=device, dtype=dtype).detach()
        targets = torch.linspace(0, layer.vocabulary_size - 1, tokens, device=device).long()[:, None]
        weights = torch.linspace(0.5, 2, tokens, device=device)[:, None]
        losses, gradient = self.forward(layer, logits, targets, weights) if fused else layer(logits, targets, weights)
        return {"the loss": losses, "the gradient of the logits": gradient}


@TokenwiseKernel
def _kernel(
    logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, scale: float, cap: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = logits.float() * scale
    slope: torch.Tensor | float = scale
    if cap:
        squashed = torch.tanh(scores / cap)
        scores = squashed * cap
        slope = (1 - squashed.square()) * scale
    log_total = scores.logsumexp(dim=1, keepdim=True)
    is_target = torch.arange(logits.size(1), device=logits.device) == targets
    gradient = (torch.exp(scores - log_total) - is_target.float()) * weights * slope
    return (log_total - scores.gather(1, targets)).squeeze(1), gradient.to(logits.dtype)
