"""What an objective declares about the model's output layer.

This module imports torch only inside methods, because preparation reads these declarations too.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from finetune_trainer.data.sources.model_support import ModelTask
from finetune_trainer.packing.documents import Document

if TYPE_CHECKING:
    from torch import Tensor

    from finetune_trainer.model.forward import Forward, ModelWithLoss
    from finetune_trainer.model.images import ImageInputs
    from finetune_trainer.packing.packer import MicroBatch


@dataclass(frozen=True)
class Head(ABC):
    """An output layer. It does not say whether attention is causal, which the start-up check measures."""

    task: ModelTask
    """Preparation refuses a model type for which transformers has no class for this task."""
    auto_class: str
    """The name of the auto class in transformers that loads a model with this head."""
    pipeline_tag: str
    """The Hugging Face Hub's name for the task, which goes into the model card."""
    predicts_next_token: bool
    """If true, a model with bidirectional attention is refused, because it could read its targets."""

    @property
    def scores_sequences(self) -> bool:
        return self.task == "sequence-classification"

    @abstractmethod
    def packed_forward(self, root: "ModelWithLoss", micro_batch: "MicroBatch", gradient_scale: "Tensor") -> "Forward":
        """Returns the Forward that training uses on packed documents. Call its methods inside `root`'s forward.

        `gradient_scale` is what `loss.backward` will be given, for heads that compute gradients in the forward pass.
        """

    @abstractmethod
    def stock_forward(
        self, model: Any, examples: Sequence[Sequence[Document]], images: "ImageInputs | None"
    ) -> "Forward":
        """Returns a Forward that uses stock transformers. The checks compare `packed_forward` with it."""


class LanguageHead(Head):
    """Projects the hidden state of each trained token onto the vocabulary."""

    def packed_forward(self, root: "ModelWithLoss", micro_batch: "MicroBatch", gradient_scale: "Tensor") -> "Forward":
        from finetune_trainer.model.heads.language import PackedForward

        return PackedForward(root, micro_batch, gradient_scale)

    def stock_forward(
        self, model: Any, examples: Sequence[Sequence[Document]], images: "ImageInputs | None"
    ) -> "Forward":
        from finetune_trainer.model.heads.language import StockForward

        return StockForward(model, examples, images)


class SequenceHead(Head):
    """Gives each document a few scores, as the model's own `...ForSequenceClassification` class does."""

    def packed_forward(self, root: "ModelWithLoss", micro_batch: "MicroBatch", gradient_scale: "Tensor") -> "Forward":
        from finetune_trainer.model.heads.sequence import PackedScores

        return PackedScores(root, micro_batch)

    def stock_forward(
        self, model: Any, examples: Sequence[Sequence[Document]], images: "ImageInputs | None"
    ) -> "Forward":
        from finetune_trainer.model.heads.sequence import StockScores

        return StockScores(model, examples)


CAUSAL_LM = LanguageHead("causal-lm", "AutoModelForCausalLM", "text-generation", predicts_next_token=True)
MASKED_LM = LanguageHead("masked-lm", "AutoModelForMaskedLM", "fill-mask", predicts_next_token=False)
SEQUENCE_SCORES = SequenceHead(
    "sequence-classification", "AutoModelForSequenceClassification", "text-classification", predicts_next_token=False
)
