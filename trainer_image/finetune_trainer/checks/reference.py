"""The reference side of a check: stock transformers, one document at a time, with whole logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from finetune_trainer.base.comparison import stock_code
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.model.forward import Forward, logits_of
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.packing.documents import Document


class StockForward(Forward):
    """Raises CheckFailed if stock transformers cannot run the model."""

    def __init__(self, model: Any, examples: Sequence[Sequence[Document]], images: ImageInputs | None = None) -> None:
        self.examples = examples
        self.sequences_per_example = len(examples[0])
        self._model = model
        self._images = images

    def summed_cross_entropy(self) -> torch.Tensor:
        return -self.token_logprobs().sum()

    def token_logprobs(self) -> torch.Tensor:
        return torch.cat([self._logprobs(document) for example in self.examples for document in example])

    def _logprobs(self, document: Document) -> torch.Tensor:
        device = next(self._model.parameters()).device
        tokens, targets = (torch.from_numpy(array).to(device) for array in (document.tokens, document.targets))
        inputs = self._images.of_document(tokens, document.images) if self._images and document.images else {}
        with stock_code():
            logits = logits_of(self._model, tokens[None], **inputs).float()
        return -nn.functional.cross_entropy(logits, targets, reduction="none")[targets != IGNORED]


def named_gradients(model: nn.Module) -> dict[str, torch.Tensor]:
    """The whole gradient of every trained weight, on the CPU. Collective for a sharded model."""
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            gradients[f"the gradient of {name}"] = whole.cpu().contiguous()
    return gradients
