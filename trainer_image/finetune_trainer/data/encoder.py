"""Turns a batch of rows into examples. This is the work that runs on every core."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from finetune_trainer.data.chat.spans import render_chat
from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.chat.token_spans import encode_with_spans
from finetune_trainer.data.examples import IGNORED, STORED, Example
from finetune_trainer.data.notes import Note, Notes
from finetune_trainer.data.readers.rows import BadRow, Row
from finetune_trainer.data.scan import Batch
from finetune_trainer.data.shapes.chats import read_chat
from finetune_trainer.data.shapes.detect import Shape, refuse_other_tasks
from finetune_trainer.data.shapes.fields import Fields, Refused, as_text, fields_of
from finetune_trainer.data.shapes.tokens import read_tokens
from finetune_trainer.data.sources.model_files import unsupported
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.data.windows import causal_windows, masked_windows

SUMMARY = np.dtype([("length", "<i4"), ("trained", "<i4"), ("truncated", "?"), ("opens_group", "?")])
"""One for each example. Examples of one chat form a group, which is held out whole or not at all."""


@dataclass
class Encoded:
    rows: int = 0
    dropped: int = 0
    input_ids: bytearray = field(default_factory=bytearray)
    labels: bytearray = field(default_factory=bytearray)
    summaries: list[tuple[int, int, bool, bool]] = field(default_factory=list)
    bad_rows: list[tuple[str, str]] = field(default_factory=list)
    """Where, and why."""
    notes: Notes = field(default_factory=Notes)
    stop_token_ids: set[int] = field(default_factory=set)


@dataclass
class Encoder:
    tokenizer: Tokenizer | None
    vocabulary_size: int
    max_length: int
    masked: bool
    columns_given: bool

    def encode(self, batch: Batch) -> Encoded:
        result = Encoded()
        for row in batch.rows:
            result.rows += not row.continues
            notes: set[Note] = set()
            kept = len(result.summaries)
            try:
                examples = self._examples(row, batch.shape, notes, result.stop_token_ids)
            except BadRow as error:
                result.bad_rows.append((batch.place(row), str(error)))
            except Refused as error:
                raise batch.refusal(row, str(error)) from error
            else:
                for example in examples:
                    self._keep(example, result, notes, batch.shape.name == "text" or len(result.summaries) == kept)
                if len(result.summaries) == kept and not notes & _EXPLAIN_A_DROP:
                    notes.add(Note.NOTHING_TO_TRAIN)
                for note in notes:
                    result.notes.add(note, batch.place(row))
            result.dropped += len(result.summaries) == kept
        highest = np.frombuffer(result.input_ids, STORED).max(initial=0)
        if highest >= self.vocabulary_size:
            raise unsupported(f"its tokenizer writes token {highest}, but it has {self.vocabulary_size} embeddings")
        return result

    @cached_property
    def template(self) -> ChatTemplate:
        assert self.tokenizer is not None
        return ChatTemplate(self.tokenizer)

    def _keep(self, example: Example, result: Encoded, notes: set[Note], opens_group: bool) -> None:
        ids, labels = example.input_ids[: self.max_length], example.labels[: self.max_length]
        truncated = len(ids) < len(example.input_ids)
        # Nothing predicts the first token of a causal model's example.
        trained = int(np.count_nonzero(labels[0 if self.masked else 1 :] != IGNORED))
        if truncated:
            notes.add(Note.TRUNCATED if trained else Note.ANSWER_CUT_OFF)
        if trained:
            result.input_ids += ids.astype(STORED, copy=False).tobytes()
            result.labels += labels.astype(STORED, copy=False).tobytes()
            result.summaries.append((len(ids), trained, truncated, opens_group))

    def _examples(self, row: Row, shape: Shape, notes: set[Note], stops: set[int]) -> list[Example]:
        fields = fields_of(row)
        if not self.columns_given:
            refuse_other_tasks(fields)
        if shape.name == "pre-tokenized":
            return [self._given(fields)]
        assert self.tokenizer is not None
        if shape.name != "text":
            return self._chat(fields, shape, self.tokenizer, notes, stops)
        text = _whole_characters(as_text(fields.get(shape.columns[0]), shape.columns[0]))
        ids = self.tokenizer.encode(text) if text.strip() else []
        self._note_unknown(ids, notes)
        if self.masked:
            return masked_windows(ids, self.tokenizer, self.max_length)
        return causal_windows(ids, self.tokenizer, self.max_length, ends=not row.continues)

    def _chat(
        self, fields: Fields, shape: Shape, tokenizer: Tokenizer, notes: set[Note], stops: set[int]
    ) -> list[Example]:
        rendered = render_chat(read_chat(fields, shape), self.template)
        examples = []
        for passage in rendered.passages:
            tokens, ranges = encode_with_spans(_whole_characters(passage.text), passage.spans, tokenizer)
            self._note_unknown(tokens, notes)
            ids = np.array(tokens, STORED)
            labels = np.full_like(ids, IGNORED)
            for first, end in ranges:
                labels[first:end] = ids[first:end]
            examples.append(Example(ids, labels))
            if ranges[0][0] >= self.max_length:
                break  # Later answers lie further out still.
        notes |= rendered.notes
        stops.update(tokenizer.added[token] for token in rendered.end_tokens)
        return examples

    def _given(self, fields: Fields) -> Example:
        ids, labels = read_tokens(fields, self.vocabulary_size)
        if self.masked and self.tokenizer:
            labels = np.where(np.isin(labels, self.tokenizer.special_ids), IGNORED, labels)
        return Example(ids, labels)

    def _note_unknown(self, ids: list[int], notes: set[Note]) -> None:
        if self._unknown_id is not None and self._unknown_id in ids:
            notes.add(Note.UNKNOWN_TOKENS)

    @cached_property
    def _unknown_id(self) -> int | None:
        """GPT-2's unknown token is also its end token, and is never written for unknown text."""
        assert self.tokenizer is not None
        stock = self.tokenizer.stock
        return None if stock.unk_token_id in (stock.eos_token_id, stock.bos_token_id) else stock.unk_token_id


_EXPLAIN_A_DROP = {Note.ANSWER_CUT_OFF, Note.EMPTY_ANSWER, Note.TOOL_CALLS_LOST}


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"its text holds {text[error.start]!a}, half of a character that was cut in two") from error
    return text
