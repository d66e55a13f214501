"""Makes transformers' KV cache append in place. By itself it copies all keys and values for every token."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 64


def append_in_place(cache: Any, new_tokens: int) -> None:
    """Replaces the full-attention layers of a filled cache, which will take at most `new_tokens` more tokens.

    Sliding windows and recurrent states do not grow, and so are left as they are.
    """
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = _InPlaceLayer(layer, layer.get_seq_length() + new_tokens)


class _InPlaceLayer(DynamicLayer):  # type: ignore[misc]
    """Its keys and values are views of the start of longer buffers, of [sequences, heads, tokens, size]."""

    def __init__(self, filled: Any, max_length: int) -> None:
        self.__dict__.update(vars(filled))
        self._max_length = max_length
        self._buffers: list[torch.Tensor] = [filled.keys, filled.values]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + keys.size(2)
        if end > self._buffers[0].size(2):
            room = max(end, min(end + _SPARE_TOKENS, self._max_length)) - start
            self._buffers = [torch.nn.functional.pad(own, (0, 0, 0, room)) for own in self._buffers]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:end] = new
        return self._show(end)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._buffers = [buffer.index_select(0, beam_idx) for buffer in self._buffers]
        self._show(self.get_seq_length())

    def _show(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)
        return self.keys, self.values
