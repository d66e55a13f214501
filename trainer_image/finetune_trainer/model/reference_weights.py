"""Lets the model that is being trained stand in for the model that the run started from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from finetune_trainer.model.parameters import local


class ReferenceWeights:
    """A copy of this rank's shards of the trained weights, which with LoRA are only the adapters.

    Switching the adapters off would not do, because a run may start from an adapter, or train embedding rows.
    """

    def __init__(self, model: nn.Module) -> None:
        """Must be called before a checkpoint is loaded."""
        self._model = model
        self._other = [shard.clone() for shard in self._shards()]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Call it between steps, when no weight is gathered."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _shards(self) -> list[torch.Tensor]:
        return [local(parameter.detach()) for parameter in self._model.parameters() if parameter.requires_grad]

    def _swap(self) -> None:
        for index, shard in enumerate(self._shards()):
            other, self._other[index] = self._other[index], shard.clone()
            shard.copy_(other)
