"""The model and its loss as one module, which is FSDP's root."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from finetune_trainer.model.head import LogitTransform, summed_cross_entropy
from finetune_trainer.packing.packs import Pack


class Objective(nn.Module):
    """Gives a pack's summed loss. Without a `transform` for the chunked loss, the model's own logits serve."""

    def __init__(self, model: Any, transform: LogitTransform | None, *, stock_attention: bool) -> None:
        super().__init__()
        self.model = model
        self._transform = transform
        self._stock_attention = stock_attention

    def forward(self, pack: Pack) -> torch.Tensor:
        if self._transform is None:
            logits = self._logits(pack).index_select(0, pack.target_rows)
            return nn.functional.cross_entropy(logits.float(), pack.targets, reduction="sum")
        head = self.model.get_output_embeddings()
        with _input_diverted(head) as diverted:
            self._logits(pack)
        hidden = diverted[0].flatten(0, -2).index_select(0, pack.target_rows)
        return summed_cross_entropy(hidden, head.weight, getattr(head, "bias", None), pack.targets, self._transform)

    def _logits(self, pack: Pack) -> torch.Tensor:
        tokens = pack.tokens[None]
        if self._stock_attention or (len(pack.document_lengths) == 1 and pack.segments.group is None):
            return logits_of(self.model, tokens)
        return logits_of(self.model, tokens, position_ids=pack.positions[None])


def logits_of(model: Any, tokens: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
    """[T, vocabulary] for tokens [1, T]."""
    parameters = inspect.signature(model.forward).parameters
    options: dict[str, Any] = {"use_cache": False} if {"use_cache", "kwargs"} & parameters.keys() else {}
    if "attention_mask" in parameters:
        # With no mask, transformers searches the positions for documents, which waits for the device.
        options["attention_mask"] = torch.ones_like(tokens)
    logits: torch.Tensor = model(input_ids=tokens, **inputs, **options).logits
    return logits.squeeze(0)


@contextmanager
def _input_diverted(head: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Take the head's input and leave it one token. The model's own forward still does all that comes before."""
    diverted: list[torch.Tensor] = []

    def divert(_: nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        diverted.append(inputs[0])
        return (inputs[0][..., :1, :].detach(),)

    with head.register_forward_pre_hook(divert):
        yield diverted
