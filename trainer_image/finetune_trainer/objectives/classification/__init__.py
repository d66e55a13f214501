"""classification: predict a row's label, or each of its labels, from scores for its whole text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from finetune_api.metrics import HIGHEST_ACCURACY
from finetune_trainer.data.examples import Example
from finetune_trainer.data.labels.store import LABEL_VECTOR
from finetune_trainer.data.sources.model_classifier import MULTI_LABEL
from finetune_trainer.model.heads.head import SEQUENCE_SCORES
from finetune_trainer.objectives.classification.encoder import LabelledEncoder
from finetune_trainer.objectives.objective import LossSums, Objective
from finetune_trainer.packing.documents import Document, scored_document

if TYPE_CHECKING:
    from finetune_trainer.model.forward import Forward


class Classification(Objective):
    head = SEQUENCE_SCORES
    encoder = LabelledEncoder
    best_metric = HIGHEST_ACCURACY

    @property
    def _is_multi_label(self) -> bool:
        return bool(self.model_config.problem_type == MULTI_LABEL)

    def documents(self, example: Example, epoch: int, index: int) -> Sequence[Document]:
        return [scored_document(sequence.input_ids) for sequence in example]

    def count(self, documents: Sequence[Document]) -> int:
        """A held-out row whose label the model does not have is wrong, but has no cross-entropy to average."""
        return int(self._is_multi_label or np.any(documents[0].sequence_values[LABEL_VECTOR]))

    def loss(self, forward: "Forward") -> LossSums:
        from finetune_trainer.objectives.classification.losses import summed_loss  # It imports torch.

        return summed_loss(forward, multi_label=self._is_multi_label)

    def check_example(self, documents: Sequence[Document], random: np.random.RandomState) -> Sequence[Document]:
        vector = np.zeros(self.model_config.num_labels, np.float32)
        vector[random.randint(len(vector), size=2 if self._is_multi_label else 1)] = 1
        return [document.with_sequence_values({LABEL_VECTOR: vector}) for document in documents]


OBJECTIVE = Classification
