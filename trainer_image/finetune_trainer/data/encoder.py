"""Turns a batch of rows into examples. This is the work that runs on every core."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np

from finetune_trainer.data.chat.spans import render_chat
from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.chat.token_spans import encode_with_spans
from finetune_trainer.data.examples import IGNORED, STORED, Example, Tokens, TokenSequence, common_length
from finetune_trainer.data.images.encoding import ImageEncoder, RowImage
from finetune_trainer.data.images.families import IMAGE_REFUSAL
from finetune_trainer.data.images.references import TYPED_MARK, image_column, read_chat_with_images
from finetune_trainer.data.images.store import EncodedImage
from finetune_trainer.data.readers.json_values import to_json
from finetune_trainer.data.readers.rows import BadRow, Row
from finetune_trainer.data.row_warnings import Finding, RowNotes, RowWarning, RowWarnings
from finetune_trainer.data.scan import RowBatch
from finetune_trainer.data.shapes.chats import Chat, read_chat
from finetune_trainer.data.shapes.detect import RowShape
from finetune_trainer.data.shapes.family import ShapeFamily
from finetune_trainer.data.shapes.fields import RowFields, UnsupportedData, as_text
from finetune_trainer.data.sources.model_files import unsupported
from finetune_trainer.data.tokenizer import Tokenizer

SUMMARY = np.dtype([("trained", "<i4"), ("truncated", "?"), ("opens_group", "?"), ("computed", "<i4")])
"""One for each example. Examples of one chat form a group, which is held out whole or not at all.

`computed` counts its tokens, with the prompt that its sequences share counted once.
"""

_EXPLAIN_A_DROP = {
    *(RowWarning.ANSWER_CUT_OFF, RowWarning.EMPTY_ANSWER, RowWarning.TOOL_CALLS_LOST),
    *(
        RowWarning.EQUAL_ANSWERS,
        RowWarning.DIFFERENT_PROMPTS,
        RowWarning.CUT_BEFORE_DIFFERENCE,
        RowWarning.ANSWER_SPLIT,
    ),
}
_EXCERPT_CHARACTERS = 600


@dataclass
class EncodedBatch:
    file: str
    rows: int = 0
    dropped: int = 0
    input_ids: bytearray = field(default_factory=bytearray)
    labels: bytearray = field(default_factory=bytearray)
    sequence_lengths: list[int] = field(default_factory=list)
    summaries: list[tuple[int, bool, bool, int]] = field(default_factory=list)
    digests: bytearray = field(default_factory=bytearray)
    """Eight bytes of a hash for each example."""
    images: list[tuple[int, EncodedImage]] = field(default_factory=list)
    """Each with the start of its sequence among the batch's tokens."""
    bad_rows: list[tuple[str, Finding]] = field(default_factory=list)
    """The problem of each row that could not be read, and its place."""
    notes: RowWarnings = field(default_factory=RowWarnings)
    stop_token_ids: set[int] = field(default_factory=set)
    trained_added_ids: set[int] = field(default_factory=set)
    has_only_plain_rows: bool = True


@dataclass
class ParsedRow:
    """One row on its way through an encoder, which adds to `notes` and `stop_token_ids`."""

    fields: RowFields
    shape: RowShape
    continues: bool
    """Whether this is a piece of a long text that goes on in the next row."""
    default_system: str | None = None
    notes: RowNotes = field(default_factory=RowNotes)
    stop_token_ids: set[int] = field(default_factory=set)
    is_plain: bool = True
    """Whether all versions tokenize such a row alike. If they all are, another hash can only mean other data."""
    images: list[RowImage] = field(default_factory=list)
    with_marks: Chat | None = None
    """In a job with images, the chat as it was read together with them."""

    def chat(self) -> Chat:
        return self.with_marks or read_chat(self.fields, self.shape, self.default_system, self.notes)


@dataclass
class RowEncoder(ABC):
    """Each objective says in a subclass how a row becomes examples. This class cuts, counts and serializes them."""

    sequences_per_example: ClassVar[int] = 1
    sequence_names: ClassVar[tuple[str, ...]] = ()
    """What `finetune check` calls an example's sequences, if it has several."""
    shapes: ClassVar[ShapeFamily] = ShapeFamily()
    first_predicted: ClassVar[int] = 1
    """The first position that can carry a loss. Nothing predicts the first token of a causal model's sequence."""
    text_by_line: ClassVar[bool] = False
    """Whether each line of a plain text file is a row of its own."""
    takes_images: ClassVar[bool] = False

    tokenizer: Tokenizer | None
    vocabulary_size: int
    max_length: int
    images: ImageEncoder | None = None
    """None unless the data has images."""

    @abstractmethod
    def examples(self, row: ParsedRow) -> list[Example]:
        """Raises BadRow for a row that may be skipped, and UnsupportedData for one that must fail the job."""

    @classmethod  # noqa: B027
    def check_shapes(cls, shapes: Collection[str]) -> None:
        """Raises JobError for row shapes that the objective cannot train on. By default it takes all."""

    def encode(self, batch: RowBatch) -> EncodedBatch:
        result = EncodedBatch(batch.reading.file)
        for row in batch.rows:
            if not row.continues:
                result.rows += 1
            examples_before = len(result.summaries)
            try:
                self._encode_row(row, batch, result)
            except BadRow as error:
                result.bad_rows.append((str(error), Finding(batch.place(row), _excerpt(row))))
            except UnsupportedData as error:
                raise batch.refusal(row, error) from error
            if len(result.summaries) == examples_before:
                result.dropped += 1
        highest = np.frombuffer(result.input_ids, STORED).max(initial=0)
        if highest >= self.vocabulary_size:
            problem = f"its tokenizer writes token {highest}, but it has {self.vocabulary_size} embeddings"
            raise unsupported(f"{problem}; list the tokens that were added in spec.model.specialTokens")
        if self.tokenizer:
            trained = np.unique(np.frombuffer(result.labels, STORED))
            result.trained_added_ids = set(self.tokenizer.added.values()).intersection(trained.tolist())
        return result

    @cached_property
    def template(self) -> ChatTemplate:
        assert self.tokenizer is not None
        return ChatTemplate(self.tokenizer)

    def text_ids(self, row: ParsedRow) -> Tokens:
        """The tokens of a row of plain text, without special tokens around them."""
        assert self.tokenizer is not None
        column = row.shape.columns[0]
        text = _whole_characters(as_text(row.fields.get(column), column))
        ids = self.tokenizer.encode_long(text if text.strip() else "")
        stock = self.tokenizer.stock
        inside = text.strip().removeprefix(stock.bos_token or "").removesuffix(stock.eos_token or "")
        if found := self.tokenizer.control_pattern.findall(inside):
            row.notes.add(RowWarning.CONTROL_TOKENS, *found)
        self._note_unknown(ids, row)
        return ids

    def chat_sequences(self, chat: Chat, row: ParsedRow) -> list[TokenSequence]:
        """A chat with labels on its answers. It takes several sequences if the template rewrites earlier turns."""
        assert self.tokenizer is not None
        rendered = render_chat(chat, self.template, self.max_length)
        sequences = []
        for passage in rendered.passages:
            if self.images:
                passage = self.images.expanded(passage, row.images)
            text = _whole_characters(passage.text)
            tokens, ranges = encode_with_spans(text, passage.spans, self.tokenizer, self.max_length)
            ids = np.array(tokens, STORED)
            self._note_unknown(tokens, row)
            labels = np.full_like(ids, IGNORED)
            for first, end in ranges:
                labels[first:end] = ids[first:end]
            sequences.append(TokenSequence(ids, labels))
        row.notes.include(rendered.notes)
        has_only_text = all(len(message) == 2 for message in chat.messages)
        row.is_plain &= has_only_text and rendered.extends_prompts and not rendered.notes and not chat.tools
        row.stop_token_ids.update(self.tokenizer.added[token] for token in rendered.end_tokens)
        return sequences

    def _encode_row(self, row: Row, batch: RowBatch, result: EncodedBatch) -> None:
        parsed = ParsedRow(batch.fields(row), batch.shape, row.continues, batch.reading.source.system)
        self._read_images(parsed, batch)
        last_kept = None
        for example in self.examples(parsed):
            # The windows of a plain text are held out one by one, since the data may be a single text.
            opens_group = last_kept is None or batch.shape.name == "text"
            last_kept = self._store(example, result, parsed, opens_group=opens_group) or last_kept
        if last_kept is None and not parsed.notes.keys() & _EXPLAIN_A_DROP:
            parsed.notes.add(RowWarning.NOTHING_TO_TRAIN)
        for warning, names in parsed.notes.items():
            sample = "" if warning in result.notes else last_kept or _excerpt(row)
            result.notes.add(warning, Finding(batch.place(row), sample, names=names))
        result.stop_token_ids |= parsed.stop_token_ids
        result.has_only_plain_rows &= parsed.is_plain and not batch.reading.class_names

    def _read_images(self, row: ParsedRow, batch: RowBatch) -> None:
        if self.images and row.shape.is_chat:
            row.with_marks, references = read_chat_with_images(row.fields, row.shape, row.default_system, row.notes)
            row.images = self.images.read(references, batch.reading)
            if not references and any(TYPED_MARK in message["content"] for message in row.with_marks.messages):
                row.notes.add(RowWarning.MARK_WITHOUT_IMAGE)
        elif batch.reading.source.columns is None and (column := image_column(row.fields, row.shape)):
            raise UnsupportedData(f"field {column}: {IMAGE_REFUSAL}")

    def _store(self, example: Example, result: EncodedBatch, row: ParsedRow, *, opens_group: bool) -> Example | None:
        """Cuts each sequence at `max_length`. Returns None, and stores nothing, if one then has nothing to train."""
        end, images = self.max_length, list[EncodedImage]()
        if self.images:
            end, images = self.images.within(example[0].input_ids, row.images, self.max_length)
        cut = tuple(TokenSequence(ids[:end], labels[:end]) for ids, labels in example)
        trained = [int(np.count_nonzero(labels[self.first_predicted :] != IGNORED)) for _, labels in cut]
        truncated = any(len(ids) > self.max_length for ids, _ in example)
        if truncated:
            row.notes.add(RowWarning.TRUNCATED if all(trained) else RowWarning.ANSWER_CUT_OFF)
        if not all(trained):
            return None
        start = len(result.input_ids)
        for ids, labels in cut:
            result.input_ids += ids.astype(STORED, copy=False).tobytes()
            result.labels += labels.astype(STORED, copy=False).tobytes()
            result.sequence_lengths.append(len(ids))
        result.images += [(start // STORED.itemsize, image) for image in images]
        pixels = b"".join(image.pixel_hash for image in images)
        result.digests += hashlib.blake2b(result.input_ids[start:] + pixels, digest_size=8).digest()
        result.summaries.append((sum(trained), truncated, opens_group, _computed_tokens(cut)))
        return cut

    def _note_unknown(self, ids: Tokens | list[int], row: ParsedRow) -> None:
        if self._unknown_id is not None and self._unknown_id in ids:
            row.notes.add(RowWarning.UNKNOWN_TOKENS)

    @cached_property
    def _unknown_id(self) -> int | None:
        """GPT-2's unknown token is also its end token, and is never written for unknown text."""
        assert self.tokenizer is not None
        stock = self.tokenizer.stock
        return None if stock.unk_token_id in (stock.eos_token_id, stock.bos_token_id) else stock.unk_token_id


def _computed_tokens(example: Example) -> int:
    shared = sum(common_length(first.input_ids, second.input_ids) for first, second in pairwise(example))
    return sum(len(ids) for ids, _ in example) - shared


def _excerpt(row: Row) -> str:
    if isinstance(row.value, BadRow):
        return ""
    return (row.value if isinstance(row.value, str) else to_json(row.value))[:_EXCERPT_CHARACTERS]


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"its text holds {text[error.start]!a}, half of a character that was cut in two") from error
    return text
