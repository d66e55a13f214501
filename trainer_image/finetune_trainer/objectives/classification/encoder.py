"""Turns a row into one sequence and its label. The tokens are those that stock transformers gives the served model."""

import numpy as np

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.encoder import EncodedBatch, ParsedRow, RowEncoder
from finetune_trainer.data.examples import IGNORED, STORED, Example, Tokens, TokenSequence
from finetune_trainer.data.labels.cells import read_cell
from finetune_trainer.data.prompts import tokens_hash
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.scan import RowBatch
from finetune_trainer.objectives.classification.shapes import LabelledShapes


class LabelledEncoder(RowEncoder):
    shapes = LabelledShapes()
    first_predicted = 0

    def examples(self, row: ParsedRow) -> list[Example]:
        assert self.tokenizer is not None
        column = row.shape.label
        assert column is not None
        row.label = read_cell(row.fields.get(column), column)
        ids = self._chat_ids(row) if row.shape.is_chat else self.text_ids(row)
        if not len(ids):
            raise BadRow(f"field {row.shape.columns[0]} has no text to classify")
        opening, closing = self._special_ids(row)
        return [(_scored(np.concatenate([opening, ids, closing])),)]

    def encode(self, batch: RowBatch) -> EncodedBatch:
        result = super().encode(batch)
        result.trained_added_ids.clear()  # The last token only marks where the sequence is scored.
        return result

    def truncated(self, sequence: TokenSequence, length: int, row: ParsedRow) -> TokenSequence:
        """Truncates as `tokenizer(text, truncation=True)` does, which keeps the special tokens around the text."""
        assert self.tokenizer is not None
        if len(sequence.input_ids) <= length:
            return sequence
        opening, closing = self._special_ids(row)
        room = length - len(opening) - len(closing)
        if room < 1:
            message = f"the tokenizer's {length - room} special tokens leave no room for any text; raise it"
            raise JobError(Reason.INVALID_SPEC, message, "spec.training.maxLength")
        text = sequence.input_ids[len(opening) : len(sequence.input_ids) - len(closing)]
        kept = text[-room:] if self.tokenizer.stock.truncation_side == "left" else text[:room]
        return _scored(np.concatenate([opening, kept, closing]))

    def prompt_hashes(self, example: Example, row: ParsedRow) -> list[bytes]:
        """The whole sequence is what the model is asked about."""
        return [tokens_hash(example[0].input_ids)]

    def _chat_ids(self, row: ParsedRow) -> Tokens:
        chat = row.chat()
        if not any(message["content"].strip() or "tool_calls" in message for message in chat.messages):
            return np.empty(0, STORED)
        return self.whole_chat_ids(chat, row)

    def _special_ids(self, row: ParsedRow) -> tuple[Tokens, Tokens]:
        """Returns the tokens that go before and after the text. A chat template writes its own."""
        assert self.tokenizer is not None
        opening, closing = ([], []) if row.shape.is_chat else self.tokenizer.surrounding_special_ids
        return np.array(opening, STORED), np.array(closing, STORED)


def _scored(ids: Tokens) -> TokenSequence:
    labels = np.full_like(ids, IGNORED)
    labels[-1] = ids[-1]
    return TokenSequence(ids, labels)
