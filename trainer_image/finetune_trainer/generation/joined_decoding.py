"""Prefills prompts of similar length together, and their common prefix once, and then decodes them all in one batch."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer

from finetune_trainer.data.examples import common_length
from finetune_trainer.generation.batching import BatchLimits, form_batches
from finetune_trainer.generation.cache import append_in_place
from finetune_trainer.generation.decoding import CachedDecoding, run_model
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.model.patches.rope_length import dynamic_rope_threshold, long_rope_threshold
from finetune_trainer.packing.documents import Document


class JoinedDecoding(CachedDecoding):
    """Each row of its cache is the common prefix, then padding, and then the rest of the prompt.

    Only full attention is indifferent to padding in the middle, so windows and recurrent states are refused.
    """

    def __init__(
        self, model: Any, prompts: Sequence[Document], images: ImageInputs | None, new_tokens: int, limits: BatchLimits
    ) -> None:
        super().__init__(model, prompts, images, new_tokens, _common_prefix(model, prompts))
        # A further pass costs as much as one decoding step.
        self._chunks = form_batches(list(map(len, prompts)), [1] * len(prompts), 1, limits)

    def prefill(self) -> torch.Tensor:
        shared, (count, width) = self._shared, self._tokens.shape
        prefix = run_model(self._model, self._tokens[:1, :shared], use_cache=True).cache if shared else None
        logits: dict[int, torch.Tensor] = {}
        joined: list[torch.Tensor] = []
        for rows in self._chunks:
            start = shared + width - len(self._prompts[rows[0]])
            columns = self._on_device(np.r_[:shared, start:width])
            output = self._prefill_chunk(rows, start, columns, copy.deepcopy(prefix))
            logits |= dict(zip(rows, output.logits[:, -1], strict=True))
            self._cache = output.cache
            if any(type(layer) is not DynamicLayer for layer in self._cache.layers):
                raise NotImplementedError("its cache holds more than the keys and values of full attention")
            states = [state for layer in self._cache.layers for state in (layer.keys, layer.values)]
            joined = joined or [own.new_zeros(count, own.size(1), width, own.size(3)) for own in states]
            indices = self._on_device(np.array(rows))[:, None]
            for whole, own in zip(joined, states, strict=True):
                whole.transpose(1, 2)[indices, columns] = own.transpose(1, 2)
            del output, states
            for layer in self._cache.layers:
                layer.keys = layer.values = None  # Free them before the next chunk is computed.
        for layer, keys, values in zip(self._cache.layers, joined[::2], joined[1::2], strict=True):
            layer.keys, layer.values = keys, values
        append_in_place(self._cache, self._new_tokens)
        return torch.stack([logits[row] for row in range(count)])

    def _prefill_chunk(self, rows: list[int], start: int, columns: torch.Tensor, prefix: Any) -> Any:
        tokens = self._tokens[rows, start:]
        inputs = self._image_inputs(tokens, [self._prompts[row] for row in rows])
        if prefix is not None:
            prefix.reorder_cache(self._on_device(np.zeros(len(rows), np.int64)))
            inputs["cache"] = prefix
        if self._mask is not None:
            inputs["attention_mask"] = self._mask[rows][:, columns]
        if self._positions is not None:
            inputs["position_ids"] = self._positions[..., rows, start:]
        return run_model(self._model, tokens, use_cache=True, **inputs)


def _common_prefix(model: Any, prompts: Sequence[Document]) -> int:
    """Returns the number of text tokens that all prompts begin with, short of any prompt's last token."""
    if len(prompts) == 1 or long_rope_threshold(model) or dynamic_rope_threshold(model):
        return 0  # Such RoPE would give the prefix on its own other frequencies than the whole prompt.
    ends = [int(prompt.images[0].positions[0]) if prompt.images else len(prompt) - 1 for prompt in prompts]
    return min(*ends, *(common_length(prompts[0].tokens, prompt.tokens) for prompt in prompts))
