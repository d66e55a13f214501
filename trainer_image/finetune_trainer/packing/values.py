"""The named values of a micro-batch's documents, as tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from finetune_trainer.packing.documents import Document


@dataclass(frozen=True)
class NamedValues:
    """The documents' named values as flat fp32 tensors, in document order.

    A loss is computed from whole sequences on every rank of a context group, so the values are never packed or sharded.
    """

    for_tokens: dict[str, torch.Tensor]
    for_sequences: dict[str, torch.Tensor]
    empty: torch.Tensor
    """An empty tensor that is returned for every name on an idle rank, which has no documents to supply names."""

    @classmethod
    def of(cls, examples: Sequence[Sequence[Document]]) -> Self:
        documents = [document for example in examples for document in example]
        for_tokens = _concatenated([document.token_values for document in documents])
        return cls(for_tokens, _concatenated([document.sequence_values for document in documents]), torch.zeros(0))

    def with_token_values(self, name: str, values: torch.Tensor) -> Self:
        return replace(self, for_tokens=self.for_tokens | {name: values})

    def map_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        for_tokens, for_sequences = (
            {name: convert(tensor) for name, tensor in tensors.items()}
            for tensors in (self.for_tokens, self.for_sequences)
        )
        return type(self)(for_tokens, for_sequences, convert(self.empty))


def _concatenated(by_document: Sequence[Mapping[str, ArrayLike]]) -> dict[str, torch.Tensor]:
    """Concatenates the documents' values by name. Raises KeyError for a name that only some documents have."""
    names = {name for values in by_document for name in values}
    arrays = {name: np.concatenate([np.ravel(values[name]) for values in by_document]) for name in names}
    return {name: torch.from_numpy(array.astype(np.float32)) for name, array in arrays.items()}
