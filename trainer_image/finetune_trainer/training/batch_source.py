"""Where the training loop gets its micro-batches from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from finetune_trainer.base.mesh import Mesh
from finetune_trainer.packing.balancing import PackingBudget
from finetune_trainer.packing.documents import Indices
from finetune_trainer.packing.packer import MicroBatch, Packer, ReadExample


@dataclass(frozen=True)
class Collator:
    """Turns a batch into this rank's micro-batches, in the layout that the start-up check has verified."""

    packer: Packer
    budget: PackingBudget
    mesh: Mesh

    def micro_batches(self, lengths: Indices, read: ReadExample) -> list[MicroBatch]:
        """`lengths` is [examples, sequences] for the whole batch, and must be the same on every rank."""
        micro_batches = self.packer.micro_batches(lengths, read, self.budget, self.mesh.data.rank)
        if self.mesh.device.type == "cpu":
            return micro_batches
        # Only pinned memory can be copied asynchronously. Select the device first, because a new thread defaults to GPU
        # 0 and would allocate memory there.
        with torch.cuda.device(self.mesh.device):
            return [micro_batch.map_tensors(torch.Tensor.pin_memory) for micro_batch in micro_batches]


class BatchSource(Protocol):
    """Decides which examples form each step. Every rank builds one and makes the same calls.

    Checkpoints hold no state of a source, so its batches must follow from the seed and the step.
    """

    total_steps: int

    def has_shared_prefixes(self) -> bool:
        """Returns whether a step's examples share enough of their prefixes to make computing each once worthwhile."""

    def training_step(self, step: int, collator: Collator) -> list[MicroBatch]:
        """Returns this rank's micro-batches for a step, which counts from 1."""

    def held_out(self, collator: Collator) -> Iterator[MicroBatch]:
        """Yields this rank's micro-batches for one evaluation."""
