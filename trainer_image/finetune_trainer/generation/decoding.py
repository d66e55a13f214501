"""Runs a model on a batch of sequences that grow by one token at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from transformers import PreTrainedConfig

from finetune_trainer.data.examples import IGNORED
from finetune_trainer.generation.cache import append_in_place
from finetune_trainer.model.forward import forward_parameters
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.images import grid_positions


@dataclass(frozen=True)
class DecodingMode:
    """How a model is run to generate. Not every model is right in the fastest mode, so `find_decoding_mode` decides."""

    attention: str
    """transformers' name for the attention implementation."""
    caches: bool = True
    """Whether the model keeps a KV cache. Otherwise it computes the whole sequence again for each token."""
    pads: bool = True
    """Whether prompts of different lengths share a batch, padded on the left."""
    joins: bool = False
    """Whether prompts are prefilled with little padding and their common prefix once, and their caches then joined."""


class Decoding(Protocol):
    def prefill(self) -> torch.Tensor:
        """Returns the logits of the token after each prompt, as [sequences, vocabulary]."""

    def select(self, sequences: list[int]) -> None:
        """Keeps only these sequences. An index that repeats copies its sequence."""

    def extend(self, tokens: torch.Tensor) -> torch.Tensor:
        """Appends one token to each sequence, and returns the logits of the next."""


class CachedDecoding:
    """Decodes with transformers' own cache, which also holds sliding windows and the state of recurrent layers."""

    def __init__(
        self, model: Any, prompts: Sequence[Document], images: ImageInputs | None, new_tokens: int, shared: int = 0
    ) -> None:
        """Shorter prompts are padded after their first `shared` tokens."""
        self._model = model
        self._prompts = prompts
        self._images = images
        self._new_tokens = new_tokens
        self._shared = shared
        self._device = next(model.parameters()).device
        self._cache: Any = None
        width = max(map(len, prompts))

        def padded(values: Any, filler: int = 0) -> Any:
            return np.insert(values, [shared] * (width - values.shape[-1]), filler, axis=-1)

        # The padding repeats a prompt's last token, because the model's own pad token may be missing or out of range.
        self._tokens = self._on_device(np.stack([padded(prompt.tokens, prompt.tokens[-1]) for prompt in prompts]))
        mask = np.stack([padded(np.ones(len(prompt), np.int64)) for prompt in prompts])
        positions = np.stack([padded(np.arange(len(prompt))) for prompt in prompts])
        # Without padding the model gets no mask, and numbers the tokens itself. RoBERTa, for example, starts at 2.
        self._mask = None if mask.all() else self._on_device(mask)
        self._positions = None if mask.all() else self._on_device(positions)
        if images and images.family.uses_mrope and any(prompt.images for prompt in prompts):
            grids = np.stack([padded(grid_positions(prompt)) for prompt in prompts], axis=1)
            self._positions = self._on_device(np.concatenate([positions[None], grids]))

    def prefill(self) -> torch.Tensor:
        logits = self._forward(self._tokens, **self._image_inputs(self._tokens, self._prompts))
        append_in_place(self._cache, self._new_tokens)
        return logits

    def select(self, sequences: list[int]) -> None:
        indices = self._on_device(np.array(sequences))
        self._cache.reorder_cache(indices)
        if self._mask is not None:
            self._mask = self._mask[indices]
        if self._positions is not None:
            self._positions = self._positions[..., indices, -1:]

    def extend(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._mask is not None:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        if self._positions is not None:
            self._positions = self._positions[..., -1:] + 1
        return self._forward(tokens[:, None], cache=self._cache)

    def _forward(self, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
        if self._positions is not None:
            inputs["position_ids"] = self._positions
        output = run_model(self._model, tokens, attention_mask=self._mask, use_cache=True, **inputs)
        self._cache = output.cache
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    def _image_inputs(self, tokens: torch.Tensor, prompts: Sequence[Document]) -> dict[str, Any]:
        images = [image for prompt in prompts for image in prompt.images]
        return self._images.for_batch(tokens, images) if self._images and images else {}

    def _on_device(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


class UncachedDecoding:
    """Runs each sequence whole and alone for every token. That is slow, but needs no more of a model than training."""

    def __init__(self, model: Any, prompts: Sequence[Document], images: ImageInputs | None) -> None:
        self._model = model
        self._images = images
        self._sequences = list(prompts)

    def prefill(self) -> torch.Tensor:
        return torch.cat([self._next_logits(sequence) for sequence in self._sequences])

    def select(self, sequences: list[int]) -> None:
        self._sequences = [self._sequences[index] for index in sequences]

    def extend(self, tokens: torch.Tensor) -> torch.Tensor:
        self._sequences = [continued(own, [token]) for own, token in zip(self._sequences, tokens.tolist(), strict=True)]
        return self.prefill()

    def _next_logits(self, sequence: Document) -> torch.Tensor:
        tokens = torch.from_numpy(sequence.tokens).to(next(self._model.parameters()).device)
        inputs = self._images.for_document(tokens, sequence.images) if self._images and sequence.images else {}
        output = run_model(
            self._model, tokens[None], attention_mask=torch.ones_like(tokens)[None], use_cache=False, **inputs
        )
        logits: torch.Tensor = output.logits[:, -1]
        return logits


def continued(prompt: Document, ids: Sequence[int]) -> Document:
    tokens = np.append(prompt.tokens, np.array(ids, np.int64))
    return replace(prompt, tokens=tokens, targets=np.full(len(tokens), IGNORED))


@contextmanager
def using_attention(model: Any, implementation: str) -> Iterator[None]:
    """Switches the model from packed attention, which has no KV cache, to one of transformers' own implementations."""
    configs = (getattr(module, "config", None) for module in model.modules())
    before = {id(own): (own, own._attn_implementation) for own in configs if isinstance(own, PreTrainedConfig)}
    # A dict sets only this config. A plain string would also overwrite its sections, such as a tower's.
    for config, _ in before.values():
        config._attn_implementation = {"": implementation}
    try:
        yield
    finally:
        for config, earlier in before.values():
            config._attn_implementation = {"": earlier}


def run_model(model: Any, tokens: torch.Tensor, **inputs: Any) -> Any:
    if "logits_to_keep" in forward_parameters(model.__class__):
        inputs["logits_to_keep"] = 1
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        # The router's balancing loss would fail on one token with the whole sequence's mask.
        inputs["output_router_logits"] = False
    return model(input_ids=tokens, **inputs)
