"""Turns a row into a pair of sequences, each of which is the prompt and one answer."""

import numpy as np

from finetune_trainer.data.encoder import ParsedRow, RowEncoder
from finetune_trainer.data.examples import IGNORED, Example, TokenSequence, common_length
from finetune_trainer.data.row_warnings import RowWarning
from finetune_trainer.data.shapes.tokens import read_ids
from finetune_trainer.objectives.preference.chats import read_pair
from finetune_trainer.objectives.preference.shapes import TOKEN_COLUMNS, PairShapes


class PairEncoder(RowEncoder):
    sequences_per_example = 2
    sequence_names = ("chosen", "rejected")
    shapes = PairShapes()

    def examples(self, row: ParsedRow) -> list[Example]:
        pair = self._from_tokens(row) if row.shape.name == "pre-tokenized" else self._from_chats(row)
        if pair is None:
            return []
        chosen, rejected = (sequence.input_ids for sequence in pair)
        common = common_length(chosen, rejected)
        if self.truncates and common >= self.max_length:
            row.notes.add(RowWarning.TRUNCATED_BEFORE_DIFFERENCE)
        elif common == len(chosen) == len(rejected) <= self.max_length:
            row.notes.add(RowWarning.EQUAL_ANSWERS)
        else:
            return [pair]
        return []

    def _from_tokens(self, row: ParsedRow) -> Example:
        prompt, *answers = (read_ids(row.fields, column, self.vocabulary_size) for column in TOKEN_COLUMNS)
        untrained = np.full_like(prompt, IGNORED)
        return tuple(TokenSequence(np.append(prompt, answer), np.append(untrained, answer)) for answer in answers)

    def _from_chats(self, row: ParsedRow) -> Example | None:
        chats = read_pair(row)
        if chats is None:
            return None
        chosen, rejected = (self.chat_sequences(chat, row) for chat in chats)
        if not (chosen and rejected):
            if RowWarning.TOOL_CALLS_LOST not in row.notes:
                row.notes.add(RowWarning.EMPTY_ANSWER)
            return None
        if row.notes.pop(RowWarning.CHAT_SPLIT, None) is not None:
            row.notes.add(RowWarning.ANSWER_SPLIT)
            return None
        return (*chosen, *rejected)
