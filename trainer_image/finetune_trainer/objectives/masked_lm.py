"""masked-lm: fill in tokens that are hidden afresh in each epoch. A token with the label IGNORED is never hidden."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.dataset import has_chats
from finetune_trainer.data.encoder import ParsedRow, RowEncoder
from finetune_trainer.data.examples import IGNORED, STORED, Example, Tokens, TokenSequence
from finetune_trainer.data.shapes.tokens import read_tokens
from finetune_trainer.data.tokenizer import load_tokenizer
from finetune_trainer.model.heads.head import MASKED_LM
from finetune_trainer.objectives.objective import LossSums, Objective
from finetune_trainer.packing.documents import Document

if TYPE_CHECKING:
    from finetune_trainer.model.forward import Forward

# These fractions are BERT's recipe, which ESM's token dropout also assumes.
_CHOSEN = 0.15
_MASKED = 0.8
_REPLACED = 0.1


class MaskedLmEncoder(RowEncoder):
    first_predicted = 0
    text_by_line = True

    @classmethod
    def check_shapes(cls, shapes: Collection[str]) -> None:
        if has_chats(shapes):
            message = "masked-lm trains on plain text, and these rows are chats; name a column, as in {text: COLUMN}"
            raise JobError(Reason.DATASET_INVALID, message, "spec.dataset.columns")

    def examples(self, row: ParsedRow) -> list[Example]:
        if row.shape.name == "pre-tokenized":
            return [self._example(*read_tokens(row.fields, self.vocabulary_size))]
        return [self._example(window, window) for window in self._windows(self.text_ids(row))]

    def _windows(self, ids: Tokens) -> list[Tokens]:
        """Splits a text at `window`, and puts the model's special tokens around each window."""
        assert self.tokenizer is not None
        opening, closing = (np.array(tokens, STORED) for tokens in self.tokenizer.surrounding_special_ids)
        size = max(1, self.window - len(opening) - len(closing))
        return [np.concatenate([opening, ids[start : start + size], closing]) for start in range(0, len(ids), size)]

    def _example(self, ids: Tokens, labels: Tokens) -> Example:
        if self.tokenizer:
            labels = np.where(np.isin(labels, self.tokenizer.special_ids), IGNORED, labels)
        return (TokenSequence(ids, labels),)


class MaskedLm(Objective):
    head = MASKED_LM
    encoder = MaskedLmEncoder

    def documents(self, example: Example, epoch: int, index: int) -> Sequence[Document]:
        random = np.random.RandomState([self.training.seed, epoch, index])
        vocabulary_size = self.model_config.vocab_size
        return [masked_document(*sequence, random, self._mask_token, vocabulary_size) for sequence in example]

    def loss(self, forward: "Forward") -> LossSums:
        return LossSums(forward.summed_cross_entropy(), metrics={})

    @cached_property
    def _mask_token(self) -> int:
        token: int | None = getattr(self.model_config, "mask_token_id", None)
        if token is None and self.tokenizer_dir is not None:
            token = load_tokenizer(self.tokenizer_dir, trust_code=False).mask_token_id
        if token is None:
            message = (
                "Neither the model's config nor its tokenizer names a mask token. Use causal-lm, or another model."
            )
            raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
        return token


def masked_document(
    input_ids: ArrayLike, labels: ArrayLike, random: np.random.RandomState, mask_token: int, vocabulary_size: int
) -> Document:
    """Hides some of the tokens that have a label, and always at least one."""
    tokens, targets = np.array(input_ids, np.int64), np.asarray(labels, np.int64)
    draw = np.where(targets == IGNORED, np.inf, random.random_sample(len(tokens)))
    chosen = (targets != IGNORED) & ((draw < _CHOSEN) | (draw == draw.min()))
    treatment = random.random_sample(len(tokens))
    replacements = random.randint(vocabulary_size, size=len(tokens))
    tokens = np.where(chosen & (treatment < _MASKED + _REPLACED), replacements, tokens)
    tokens = np.where(chosen & (treatment < _MASKED), mask_token, tokens)
    return Document(tokens, np.where(chosen, targets, IGNORED))


OBJECTIVE = MaskedLm
