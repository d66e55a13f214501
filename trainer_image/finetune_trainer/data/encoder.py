"""Turns a batch of rows into examples. This is the work that runs on every core."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from finetune_trainer.data.chat.spans import render_chat
from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.chat.token_spans import encode_with_spans
from finetune_trainer.data.examples import IGNORED, STORED, Example, TokenSequence
from finetune_trainer.data.readers.rows import BadRow, Row
from finetune_trainer.data.row_warnings import RowWarning, RowWarnings
from finetune_trainer.data.scan import RowBatch
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.detect import RowShape, refuse_other_tasks
from finetune_trainer.data.shapes.fields import RowFields, UnsupportedData, as_text, fields_of
from finetune_trainer.data.sources.model_files import unsupported
from finetune_trainer.data.tokenizer import Tokenizer

SUMMARY = np.dtype([("trained", "<i4"), ("truncated", "?"), ("opens_group", "?")])
"""One for each example. Examples of one chat form a group, which is held out whole or not at all."""

_EXPLAIN_A_DROP = {RowWarning.ANSWER_CUT_OFF, RowWarning.EMPTY_ANSWER, RowWarning.TOOL_CALLS_LOST}


@dataclass
class EncodedBatch:
    rows: int = 0
    dropped: int = 0
    input_ids: bytearray = field(default_factory=bytearray)
    labels: bytearray = field(default_factory=bytearray)
    sequence_lengths: list[int] = field(default_factory=list)
    summaries: list[tuple[int, bool, bool]] = field(default_factory=list)
    bad_rows: list[tuple[str, str]] = field(default_factory=list)
    """The place of each row that could not be read, and its problem."""
    notes: RowWarnings = field(default_factory=RowWarnings)
    stop_token_ids: set[int] = field(default_factory=set)


@dataclass
class ParsedRow:
    """One row on its way through an encoder, which adds to `notes` and `stop_token_ids`."""

    fields: RowFields
    shape: RowShape
    continues: bool
    """Whether this is a piece of a long text that goes on in the next row."""
    notes: set[RowWarning] = field(default_factory=set)
    stop_token_ids: set[int] = field(default_factory=set)


@dataclass
class RowEncoder(ABC):
    """Each objective says in a subclass how a row becomes examples. This class cuts, counts and serializes them."""

    sequences_per_example: ClassVar[int] = 1
    first_predicted: ClassVar[int] = 1
    """The first position that can carry a loss. Nothing predicts the first token of a causal model's sequence."""
    text_by_line: ClassVar[bool] = False
    """Whether each line of a plain text file is a row of its own."""

    tokenizer: Tokenizer | None
    vocabulary_size: int
    max_length: int
    columns_given: bool

    @abstractmethod
    def examples(self, row: ParsedRow) -> list[Example]:
        """Raises BadRow for a row that may be skipped, and UnsupportedData for one that must fail the job."""

    @classmethod  # noqa: B027
    def check_shapes(cls, shapes: Collection[str]) -> None:
        """Raises JobError for row shapes that the objective cannot train on. By default it takes all."""

    def encode(self, batch: RowBatch) -> EncodedBatch:
        result = EncodedBatch()
        for row in batch.rows:
            if not row.continues:
                result.rows += 1
            examples_before = len(result.summaries)
            try:
                self._encode_row(row, batch, result)
            except BadRow as error:
                result.bad_rows.append((batch.place(row), str(error)))
            except UnsupportedData as error:
                raise batch.refusal(row, str(error)) from error
            if len(result.summaries) == examples_before:
                result.dropped += 1
        highest = np.frombuffer(result.input_ids, STORED).max(initial=0)
        if highest >= self.vocabulary_size:
            raise unsupported(f"its tokenizer writes token {highest}, but it has {self.vocabulary_size} embeddings")
        return result

    @cached_property
    def template(self) -> ChatTemplate:
        assert self.tokenizer is not None
        return ChatTemplate(self.tokenizer)

    def text_ids(self, row: ParsedRow) -> list[int]:
        """The tokens of a row of plain text, without special tokens around them."""
        assert self.tokenizer is not None
        column = row.shape.columns[0]
        text = _whole_characters(as_text(row.fields.get(column), column))
        ids = self.tokenizer.encode(text) if text.strip() else []
        self._note_unknown(ids, row)
        return ids

    def chat_sequences(self, chat: Chat, row: ParsedRow) -> list[TokenSequence]:
        """A chat with labels on its answers. It takes several sequences if the template rewrites earlier turns."""
        assert self.tokenizer is not None
        rendered = render_chat(chat, self.template)
        sequences = []
        for passage in rendered.passages:
            tokens, ranges = encode_with_spans(_whole_characters(passage.text), passage.spans, self.tokenizer)
            self._note_unknown(tokens, row)
            ids = np.array(tokens, STORED)
            labels = np.full_like(ids, IGNORED)
            for first, end in ranges:
                labels[first:end] = ids[first:end]
            sequences.append(TokenSequence(ids, labels))
            if ranges[0][0] >= self.max_length:
                break  # This answer will be cut off, and so would all later ones.
        row.notes |= rendered.notes
        row.stop_token_ids.update(self.tokenizer.added[token] for token in rendered.end_tokens)
        return sequences

    def _encode_row(self, row: Row, batch: RowBatch, result: EncodedBatch) -> None:
        parsed = ParsedRow(fields_of(row), batch.shape, row.continues)
        if not self.columns_given:
            refuse_other_tasks(parsed.fields)
        kept = 0
        for example in self.examples(parsed):
            # The windows of a plain text are held out one by one, since the data may be a single text.
            opens_group = kept == 0 or batch.shape.name == "text"
            if self._store(example, result, parsed.notes, opens_group=opens_group):
                kept += 1
        if not kept and not parsed.notes & _EXPLAIN_A_DROP:
            parsed.notes.add(RowWarning.NOTHING_TO_TRAIN)
        for note in parsed.notes:
            result.notes.add(note, batch.place(row))
        result.stop_token_ids |= parsed.stop_token_ids

    def _store(self, example: Example, result: EncodedBatch, notes: set[RowWarning], *, opens_group: bool) -> bool:
        """Cuts each sequence at `max_length`. Returns False, and stores nothing, if one then has nothing to train."""
        cut = [TokenSequence(ids[: self.max_length], labels[: self.max_length]) for ids, labels in example]
        trained = [int(np.count_nonzero(labels[self.first_predicted :] != IGNORED)) for _, labels in cut]
        truncated = any(len(ids) > self.max_length for ids, _ in example)
        if truncated:
            notes.add(RowWarning.TRUNCATED if all(trained) else RowWarning.ANSWER_CUT_OFF)
        if not all(trained):
            return False
        for ids, labels in cut:
            result.input_ids += ids.astype(STORED, copy=False).tobytes()
            result.labels += labels.astype(STORED, copy=False).tobytes()
            result.sequence_lengths.append(len(ids))
        result.summaries.append((sum(trained), truncated, opens_group))
        return True

    def _note_unknown(self, ids: list[int], row: ParsedRow) -> None:
        if self._unknown_id is not None and self._unknown_id in ids:
            row.notes.add(RowWarning.UNKNOWN_TOKENS)

    @cached_property
    def _unknown_id(self) -> int | None:
        """GPT-2's unknown token is also its end token, and is never written for unknown text."""
        assert self.tokenizer is not None
        stock = self.tokenizer.stock
        return None if stock.unk_token_id in (stock.eos_token_id, stock.bos_token_id) else stock.unk_token_id


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"its text holds {text[error.start]!a}, half of a character that was cut in two") from error
    return text
