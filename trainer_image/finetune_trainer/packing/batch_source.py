"""Where the training loop gets its micro-batches from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from finetune_trainer.base.mesh import Mesh
from finetune_trainer.packing.balancing import PackingBudget
from finetune_trainer.packing.documents import Document, Indices
from finetune_trainer.packing.packer import MicroBatch, Packer, ReadExample


@dataclass(frozen=True)
class Collator:
    """Turns a batch into this rank's micro-batches, in the layout that the start-up check has verified."""

    packer: Packer
    budget: PackingBudget
    mesh: Mesh

    def micro_batches(self, lengths: Indices, read: ReadExample, groups: Indices | None = None) -> list[MicroBatch]:
        """`lengths` is [examples, sequences] for the whole batch, and must be the same on every rank."""
        micro_batches = self.packer.micro_batches(lengths, read, self.budget, self.mesh.data.rank, groups)
        if self.mesh.device.type == "cpu":
            return micro_batches
        # Only pinned memory can be copied asynchronously. Select the device first, because a new thread defaults to GPU
        # 0 and would allocate memory there.
        with torch.cuda.device(self.mesh.device):
            return [micro_batch.map_tensors(torch.Tensor.pin_memory) for micro_batch in micro_batches]


@dataclass(frozen=True)
class StepBatch:
    micro_batches: Sequence[MicroBatch]
    """This rank's micro-batches. Either all ranks have some, or none has."""
    skipped: Sequence[Sequence[Document]] = ()
    """The examples of the whole step whose loss and gradient are known to be 0. They count only in the divisor."""
    review: Callable[[dict[str, float]], dict[str, float]] | None = None
    """Gets the objective's metrics before the update, and returns those to report. It may raise to prevent the update.
    """


class BatchSource(Protocol):
    """Decides which examples form each step. Every rank builds one and makes the same calls.

    Checkpoints hold no state of a source, so its batches must follow from the seed and the step.
    """

    total_steps: int

    def training_step(self, step: int, collator: Collator) -> StepBatch:
        """Returns this rank's part of a step, which counts from 1."""
