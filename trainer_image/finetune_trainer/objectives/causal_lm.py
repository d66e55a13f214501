"""causal-lm: predict each trained token from the tokens before it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from finetune_trainer.data.encoder import ParsedRow, RowEncoder
from finetune_trainer.data.examples import STORED, Example, Tokens, TokenSequence
from finetune_trainer.data.shapes.tokens import read_tokens
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.objectives.objective import LossSums, Objective
from finetune_trainer.packing.documents import Document, next_token_document

if TYPE_CHECKING:
    from finetune_trainer.model.forward import Forward


class CausalLmEncoder(RowEncoder):
    takes_images = True

    def examples(self, row: ParsedRow) -> list[Example]:
        if row.shape.name == "pre-tokenized":
            sequences = [read_tokens(row.fields, self.vocabulary_size)]
        elif row.shape.name == "text":
            sequences = self._windows(self.text_ids(row), ends=not row.continues)
        else:
            sequences = self.chat_sequences(row.chat(), row)
        return [(sequence,) for sequence in sequences]

    def _windows(self, ids: Tokens, *, ends: bool) -> list[TokenSequence]:
        """Splits a text at `window`. Each window opens with BOS if the model uses one, and EOS ends the text."""
        assert self.tokenizer is not None
        opening, _ = self.tokenizer.surrounding_special_ids
        if ids[: len(opening)].tolist() == opening:
            ids = ids[len(opening) :]
        end_token = self.tokenizer.stock.eos_token_id
        if len(ids) and ends and end_token is not None and ids[-1] != end_token:
            ids = np.append(ids, STORED.type(end_token))
        size = max(1, self.window - len(opening))
        windows = []
        for start in range(0, len(ids), size):
            # A last token on its own would have nothing to be predicted from, so the one before it is repeated.
            is_lone_last_token = start > 0 and start == len(ids) - 1 and not opening
            first = start - 1 if is_lone_last_token else start
            window = np.concatenate([np.array(opening, STORED), ids[first : start + size]])
            windows.append(TokenSequence(window, window))
        return windows


class CausalLm(Objective):
    head = CAUSAL_LM
    encoder = CausalLmEncoder

    def documents(self, example: Example, epoch: int, index: int) -> Sequence[Document]:
        return [next_token_document(*sequence) for sequence in example]

    def loss(self, forward: "Forward") -> LossSums:
        return LossSums(forward.summed_cross_entropy(), metrics={})


OBJECTIVE = CausalLm
