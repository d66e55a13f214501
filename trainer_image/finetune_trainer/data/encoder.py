"""Turns a batch of rows into examples. This work runs in parallel, in the worker processes."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.accounting import Audit, IgnoreList, Omission
from finetune_trainer.data.answer_column import NEEDS_AN_ANSWER, ONLY_FOR_EVALUATION
from finetune_trainer.data.chat.coverage import texts_of
from finetune_trainer.data.chat.spans import RenderedChat, render_chat, render_prompt
from finetune_trainer.data.chat.template import ALPACA_HEADER, ChatTemplate
from finetune_trainer.data.chat.token_spans import encode_with_cuts, encode_with_spans
from finetune_trainer.data.chat.train_on import as_one_trained_text, with_every_answer, with_last_answer_only
from finetune_trainer.data.chat.whole_chat import render_whole_chat
from finetune_trainer.data.examples import IGNORED, STORED, Example, Tokens, TokenSequence, common_length
from finetune_trainer.data.images.encoding import ImageEncoder, RowImage
from finetune_trainer.data.images.extraction import (
    TYPED_MARK,
    ChatWithImages,
    read_chat_with_images,
    remove_image_marks,
)
from finetune_trainer.data.images.store import EncodedImage
from finetune_trainer.data.labels.cells import Cell
from finetune_trainer.data.prompts import label_of, prompt_hashes, token_prompt_hash
from finetune_trainer.data.readers.json_values import to_json
from finetune_trainer.data.readers.rows import BadRow, Row
from finetune_trainer.data.row_warnings import OMISSIONS, Finding, RowNotes, RowWarning, RowWarnings
from finetune_trainer.data.scan import RowBatch
from finetune_trainer.data.shapes.chats import Chat, read_chat
from finetune_trainer.data.shapes.detect import RowShape
from finetune_trainer.data.shapes.family import ShapeFamily
from finetune_trainer.data.shapes.fields import RowFields, UnsupportedData, as_text, is_set
from finetune_trainer.data.shapes.other_tasks import refuse_bad_answers, refuse_grounding
from finetune_trainer.data.sources.model_files import unsupported
from finetune_trainer.data.tokenizer import Tokenizer

SUMMARY = np.dtype(
    [("trained", "<i4"), ("truncated", "?"), ("computed", "<i4"), ("prompts", "<i2"), ("row", "<i4"), ("line", "<u4")]
)
"""The summary of one example.

`computed` counts its tokens, with the prefix that its sequences have in common counted once. `prompts` counts the
prompts that its row answers. It is set only on a row's first example, so an example with 0 belongs to the same row as
the one before. `row` is the row's index in its file, and `line` is the line on which it starts.
"""

_DROPPED_WHOLE = (RowWarning.BEYOND_CONTEXT, RowWarning.BEYOND_MAX_LENGTH)
TOO_LONG = (*_DROPPED_WHOLE, RowWarning.ANSWER_BEYOND_MAX_LENGTH, RowWarning.TRUNCATED_BEFORE_DIFFERENCE)
NOTHING_TO_LEARN = (RowWarning.EQUAL_ANSWERS, RowWarning.EMPTY_ANSWER, RowWarning.NOTHING_TO_TRAIN)
_NO_PAIR = (RowWarning.NO_COMMON_PROMPT, RowWarning.DIFFERENT_PROMPTS, RowWarning.ANSWER_SPLIT)
_CAUSES_OF_A_DROP = (*TOO_LONG, *_NO_PAIR, RowWarning.TOOL_CALLS_LOST, *NOTHING_TO_LEARN)
_EXCERPT_CHARACTERS = 600


@dataclass
class EncodedBatch:
    file_number: int
    rows: int = 0
    dropped: int = 0
    input_ids: bytearray = field(default_factory=bytearray)
    labels: bytearray = field(default_factory=bytearray)
    sequence_lengths: list[int] = field(default_factory=list)
    summaries: list[tuple[int, bool, int, int, int, int]] = field(default_factory=list)
    digests: bytearray = field(default_factory=bytearray)
    """Eight bytes of a hash for each example."""
    prompts: bytearray = field(default_factory=bytearray)
    """Eight bytes of a hash for each prompt that the summaries count."""
    class_labels: list[str | None] = field(default_factory=list)
    """For each example, its answer if that is short enough to be the name of a class."""
    label_cells: list[Cell] = field(default_factory=list)
    """For each example of a classifier, what its row's label column holds."""
    drops: RowWarnings = field(default_factory=RowWarnings)
    """The rows that gave no example, grouped by cause."""
    unknown_tokens: int = 0
    images: list[tuple[int, EncodedImage]] = field(default_factory=list)
    """The images, each with the offset of its sequence among the batch's tokens."""
    bad_rows: list[tuple[str, Finding]] = field(default_factory=list)
    """The problem of each row that could not be read, and its place."""
    notes: RowWarnings = field(default_factory=RowWarnings)
    stop_token_ids: set[int] = field(default_factory=set)
    trained_added_ids: set[int] = field(default_factory=set)
    has_only_plain_rows: bool = True


@dataclass
class ParsedRow:
    """One row while it is being encoded. The encoder adds to `notes` and `stop_token_ids`."""

    fields: RowFields
    shape: RowShape
    continues: bool
    """Whether this is a piece of a long text that continues in the next row."""
    default_system: str | None = None
    is_lenient: bool = False
    """Whether the row is for a run that began under the lenient rules, and has to be read as it was then."""
    notes: RowNotes = field(default_factory=RowNotes)
    stop_token_ids: set[int] = field(default_factory=set)
    is_plain: bool = True
    """Whether all versions of the token rules tokenize this row alike.

    If that holds for every row, a changed data hash means that the data has changed.
    """
    images: list[RowImage] = field(default_factory=list)
    with_images: ChatWithImages | None = None
    """The chat together with its images. It is set only in a job with images."""
    accounted: list[str] = field(default_factory=list)
    """The text that was tokenized, and the parts that were left out for a known reason."""
    rendered_chat: Chat | None = None
    """The row's chat or, for a preference pair, its first chat."""
    rendering: RenderedChat | None = None
    """What the template made of `rendered_chat`."""
    given_answer: str | None = None
    """The text of the answer column, if it is to be the last turn of a chat that ends without an answer."""
    has_own_answer: bool = True
    """False if the last turn of `rendered_chat` only stands in for the answer that the model will generate."""
    label: Cell | None = None
    """What the label column holds, if the model is trained to predict it."""

    def chat(self) -> Chat:
        if self.with_images:
            chat = self.with_images.chat
        else:
            chat = read_chat(self.fields, self.shape, self.default_system, self.notes)
        if self.given_answer and chat.messages and chat.messages[-1]["role"] != "assistant":
            self.notes.pop(RowWarning.ANSWER_COLUMN_UNUSED, None)
            return replace(chat, messages=[*chat.messages, {"role": "assistant", "content": self.given_answer}])
        return chat


class _FittedExample(NamedTuple):
    example: Example
    images: list[EncodedImage]
    trained: int
    truncated: bool


@dataclass
class RowEncoder(ABC):
    """The base class of row encoders, which truncates, counts and serializes examples.

    Each objective has a subclass that says how a row becomes examples.
    """

    sequences_per_example: ClassVar[int] = 1
    sequence_names: ClassVar[tuple[str, ...]] = ()
    """What `finetune check` calls an example's sequences, if it has several."""
    shapes: ClassVar[ShapeFamily] = ShapeFamily()
    first_predicted: ClassVar[int] = 1
    """The first position that can carry a loss. Nothing predicts the first token of a causal model's sequence."""
    text_by_line: ClassVar[bool] = False
    """Whether each line of a plain text file is a row of its own."""
    takes_images: ClassVar[bool] = False
    stores_prompts: ClassVar[bool] = False
    """Whether an example is only a prompt, in which no token is trained."""

    tokenizer: Tokenizer | None
    vocabulary_size: int
    max_length: int
    """The most tokens in a sequence."""
    truncates: bool
    """Whether longer sequences are truncated, which normally requires the user to set maxLength.

    Otherwise `max_length` is the model's context length, and a longer row is refused or dropped.
    """
    window: int
    """The length at which plain text is split."""
    ignore_list: IgnoreList
    images: ImageEncoder | None = None
    """The image encoder, or None if the data has no images."""
    positions: int | None = None
    """The size of the model's table of position embeddings, if it has one. No longer sequence can be run."""
    drops_long_rows: bool = False
    """Whether a row that would be truncated at maxLength is dropped instead."""
    train_on: str = "answers"
    """The value of dataset.trainOn."""

    @abstractmethod
    def examples(self, row: ParsedRow) -> list[Example]:
        """Raises BadRow for a row that may be skipped, and UnsupportedData for one that must fail the job."""

    @classmethod  # noqa: B027
    def check_shapes(cls, shapes: Collection[str]) -> None:
        """Raises JobError for row shapes that the objective cannot train on. By default it takes all."""

    def encode(self, batch: RowBatch) -> EncodedBatch:
        result = EncodedBatch(batch.file_number)
        refused: dict[Omission, str] = {}
        for number, row in enumerate(batch.rows, batch.first):
            if not row.continues:
                result.rows += 1
            examples_before = len(result.summaries)
            try:
                for omission in self._encode_row(row, number, batch, result):
                    refused.setdefault(omission, batch.place(row))
            except BadRow as error:
                result.bad_rows.append((str(error), Finding(batch.place(row), _excerpt(row))))
            except UnsupportedData as error:
                raise batch.refusal(row, error) from error
            if len(result.summaries) == examples_before:
                result.dropped += 1
        if refused:
            # This is raised after the whole batch, so that one error lists every entry.
            raise self.ignore_list.refusal(refused, only_evaluated=batch.reading.answers.is_only_evaluated)
        if self.positions and (longest := max(result.sequence_lengths, default=0)) > self.positions:
            problem = (
                f"an example has {longest:,} tokens, and the model has only {self.positions:,} position embeddings"
            )
            raise JobError(Reason.INVALID_SPEC, f"{problem}; lower it to that", "spec.training.maxLength")
        ids = np.frombuffer(result.input_ids, STORED)
        highest = ids.max(initial=0)
        if highest >= self.vocabulary_size:
            problem = f"its tokenizer writes token {highest}, but it has {self.vocabulary_size} embeddings"
            raise unsupported(f"{problem}; list the tokens that were added in spec.model.specialTokens")
        if self.tokenizer:
            trained = np.unique(np.frombuffer(result.labels, STORED))
            result.trained_added_ids = set(self.tokenizer.added.values()).intersection(trained.tolist())
            if RowWarning.UNKNOWN_TOKENS in result.notes:
                result.unknown_tokens = int(np.count_nonzero(ids == self._unknown_id))
        return result

    @cached_property
    def template(self) -> ChatTemplate:
        assert self.tokenizer is not None
        return ChatTemplate(self.tokenizer)

    def text_ids(self, row: ParsedRow) -> Tokens:
        """Returns the tokens of a row of plain text, without special tokens around them."""
        assert self.tokenizer is not None
        column = row.shape.columns[0]
        text = _checked_unicode(as_text(row.fields.get(column), column))
        ids = self.tokenizer.encode_long(text if text.strip() else "")
        row.accounted.append(text)
        stock = self.tokenizer.stock
        inside = text.strip().removeprefix(stock.bos_token or "").removesuffix(stock.eos_token or "")
        if found := self.tokenizer.control_pattern.findall(inside):
            row.notes.add(RowWarning.CONTROL_TOKENS, *found)
        self._note_unknown(ids, row)
        return ids

    def chat_sequences(self, chat: Chat, row: ParsedRow) -> list[TokenSequence]:
        """Tokenizes a chat, with labels on its answers, or on what `train_on` names.

        It gives several sequences if the template rewrites earlier turns.
        """
        assert self.tokenizer is not None
        sequences = []
        for passage in self.render(chat, row).passages:
            if self.images:
                passage = self.images.expanded(passage, row.images)
            text = _checked_unicode(passage.text)
            if self.template.is_alpaca:
                ends = (header.end() for header in re.finditer(ALPACA_HEADER, text))
                cuts = [at for at in ends if any(start <= at < end for start, end in passage.spans)]
                tokens, ranges = encode_with_cuts(text, passage.spans, cuts, self.tokenizer, self.max_length)
            else:
                tokens, ranges = encode_with_spans(text, passage.spans, self.tokenizer, self.max_length)
            ids = np.array(tokens, STORED)
            self._note_unknown(tokens, row)
            labels = np.full_like(ids, IGNORED)
            for first, end in ranges:
                labels[first:end] = ids[first:end]
            if self.images:  # These tokens only hold the places of an image's features, and are never generated.
                labels[ids == self.images.tokens.feature_id] = IGNORED
            sequences.append(TokenSequence(ids, labels))
        return sequences

    def render(self, chat: Chat, row: ParsedRow) -> RenderedChat:
        """Applies the chat template, and records in `row` what it has written and what it has left out."""
        assert self.tokenizer is not None
        if not (row.with_images or row.is_lenient):
            self.leave_out_images(chat, row)
        if self.train_on != "answers":
            chat = with_last_answer_only(chat) if self.train_on == "last" else with_every_answer(chat)
        rendered = render_chat(chat, self.template, self.max_length, may_be_verbatim=not row.is_lenient)
        if self.train_on == "all":
            rendered = as_one_trained_text(rendered, chat, self.template)
        if row.rendered_chat is None:
            row.rendered_chat, row.rendering = chat, rendered
        row.accounted += [*rendered.omitted, *(passage.text for passage in rendered.passages)]
        row.notes.include(rendered.notes)
        has_only_text = all(len(message) == 2 for message in chat.messages)
        row.is_plain &= has_only_text and rendered.extends_prompts and not rendered.notes and not chat.tools
        row.stop_token_ids.update(self.tokenizer.added[token] for token in rendered.end_tokens)
        return rendered

    def whole_chat_ids(self, chat: Chat, row: ParsedRow) -> Tokens:
        """Returns the tokens that `apply_chat_template` gives the chat, for a model that only reads it."""
        self.leave_out_images(chat, row)
        text, omitted = render_whole_chat(chat, self.template, row.notes)
        row.accounted += [text, *omitted]
        return self.rendered_ids(text, row)

    def leave_out_images(self, chat: Chat, row: ParsedRow) -> None:
        """Removes the marks of images from a chat, in a job that does not train them."""
        ignored = self.ignore_list.columns
        lists_images = any(is_set(row.fields.get(name)) or name in ignored for name in row.shape.images)
        row.accounted += remove_image_marks(chat, row.notes, lists_images=lists_images)

    def rendered_ids(self, text: str, row: ParsedRow) -> Tokens:
        """Returns the tokens of a text that the chat template has written."""
        assert self.tokenizer is not None
        ids = self.tokenizer.encode_long(_checked_unicode(text))
        self._note_unknown(ids, row)
        return ids

    def truncated(self, sequence: TokenSequence, length: int, row: ParsedRow) -> TokenSequence:
        """Returns the sequence with at most `length` tokens."""
        return TokenSequence(sequence.input_ids[:length], sequence.labels[:length])

    def prompt_hashes(self, example: Example, row: ParsedRow) -> list[bytes]:
        """Returns a hash of each prompt that the row answers. Rows that have one in common are held out together."""
        if row.rendered_chat is None:
            return [token_prompt_hash(example[0])]
        images = [image.encoded.pixel_hash for image in row.images]
        return prompt_hashes(row.rendered_chat, row.default_system, images)

    def prompt_ids(self, answer: int, row: ParsedRow) -> tuple[Tokens, int]:
        """Returns the tokens that a server would give the model to get a message of the row's rendered chat.

        The second value is the number of images among them.
        """
        assert row.rendering is not None
        assert row.rendered_chat is not None
        passage = render_prompt(row.rendering, answer, row.rendered_chat, self.template)
        if self.images:
            passage = self.images.expanded(passage, row.images)
        return self.rendered_ids(passage.text, row), passage.images

    def parse(self, row: Row, batch: RowBatch) -> ParsedRow:
        """Reads a row's fields and images, as `examples` needs them."""
        system, is_lenient = batch.reading.source.system, self.ignore_list.allows_all
        parsed = ParsedRow(batch.fields(row), batch.shape, row.continues, system, is_lenient)
        if not is_lenient:
            refuse_bad_answers(parsed.fields, batch.reading.rating_columns)
            refuse_grounding(parsed.fields)
        answers = batch.reading.answers
        if answers.column and (answer := batch.answer(row)):
            parsed.given_answer = answer if answers.is_only_evaluated else None
            if not answers.has_graders:
                parsed.notes.add(RowWarning.ANSWER_COLUMN_UNUSED, answers.column)
        self._read_images(parsed, batch)
        return parsed

    def _encode_row(self, row: Row, number: int, batch: RowBatch, result: EncodedBatch) -> list[Omission]:
        """Stores the row's examples.

        If they leave out data without the user allowing it, this returns those omissions instead.
        """
        parsed = self.parse(row, batch)
        kept = [fitted for example in self.examples(parsed) if (fitted := self._truncate(example, parsed))]
        if parsed.notes.keys() & _DROPPED_WHOLE:
            kept = []
        if not kept and not parsed.notes.keys() & _CAUSES_OF_A_DROP:
            if parsed.rendered_chat and batch.reading.answers.is_only_evaluated:
                raise BadRow(f"the chat has no answer; {NEEDS_AN_ANSWER}, or as the assistant's last turn")
            if parsed.rendered_chat and batch.answer(row):
                raise BadRow(f"the chat has no answer to train on; {ONLY_FOR_EVALUATION}")
            parsed.notes.add(RowWarning.NOTHING_TO_TRAIN)
        if refused := self._audit(parsed, batch, is_dropped=not kept):
            return refused
        for fitted in kept:
            # The windows of a plain text are held out one by one, since the data may be a single text.
            opens_row = fitted is kept[0] or batch.shape.name == "text"
            self._store(fitted, result, parsed, number, row.line, opens_row=opens_row)
        for warning, names in parsed.notes.items():
            sample = "" if warning in result.notes else kept[-1].example if kept else _excerpt(row)
            result.notes.add(warning, Finding(batch.place(row), sample, names=names))
        if not kept and (batch.shape.name != "text" or batch.shape.label):  # An empty line of a corpus omits nothing.
            cause = next(cause for cause in _CAUSES_OF_A_DROP if cause in parsed.notes)
            result.drops.add(cause, Finding(batch.place(row), ""))
        result.stop_token_ids |= parsed.stop_token_ids
        result.has_only_plain_rows &= parsed.is_plain and not batch.reading.class_names
        return []

    def _audit(self, row: ParsedRow, batch: RowBatch, *, is_dropped: bool) -> list[Omission]:
        """Audits a row.

        Returns the omissions that the user has not allowed or, if there are none, notes the allowed ones.
        """
        fields, paths = (row.with_images.rest, row.with_images.paths) if row.with_images else (row.fields, set())
        if is_dropped:  # The notes say why, and the store counts such rows.
            row.accounted += texts_of([fields.get(name) for name in (*row.shape.columns, *row.shape.extras)])
        has_chosen_columns = batch.reading.source.shape_columns is not None
        accounted = "\n".join(row.accounted)
        audit = Audit(fields, row.shape, row.notes, accounted, has_chosen_columns, paths, batch.reading.answers)
        omissions = list(audit.omissions())
        if refused := [omission for omission in omissions if not self.ignore_list.allows(*omission.names)]:
            return refused
        for omission in omissions:
            row.notes.add(omission.warning, *filter(None, [omission.subject]))
        for warning in row.notes:
            if warning in OMISSIONS and not OMISSIONS[warning] and not row.is_lenient:
                raise BadRow(warning.value)
        return []

    def _read_images(self, row: ParsedRow, batch: RowBatch) -> None:
        if self.images and row.shape.is_chat:
            row.with_images = found = read_chat_with_images(row.fields, row.shape, row.default_system, row.notes)
            row.images = self.images.read(found.sources, batch.reading)
            if not row.images and any(TYPED_MARK in message["content"] for message in found.chat.messages):
                row.notes.add(RowWarning.MARK_WITHOUT_IMAGE)

    def _truncate(self, example: Example, row: ParsedRow) -> _FittedExample | None:
        """Truncates each sequence to `max_length`.

        Returns None if truncation is not allowed, or if a sequence is left with no token to train.
        """
        truncated = any(len(ids) > self.max_length for ids, _ in example)
        if truncated and (self.drops_long_rows or not self.truncates):
            row.notes.add(RowWarning.BEYOND_MAX_LENGTH if self.truncates else RowWarning.BEYOND_CONTEXT)
            return None
        end, images = self.max_length, list[EncodedImage]()
        if self.images:
            end, images = self.images.truncation_point(example[0].input_ids, row.images, self.max_length)
        fitted = tuple(self.truncated(sequence, end, row) for sequence in example)
        trained = [int(np.count_nonzero(labels[self.first_predicted :] != IGNORED)) for _, labels in fitted]
        if truncated:
            row.notes.add(RowWarning.TRUNCATED if all(trained) else RowWarning.ANSWER_BEYOND_MAX_LENGTH)
        return _FittedExample(fitted, images, sum(trained), truncated) if all(trained) or self.stores_prompts else None

    def _store(
        self, fitted: _FittedExample, result: EncodedBatch, row: ParsedRow, number: int, line: int, *, opens_row: bool
    ) -> None:
        start = len(result.input_ids)
        for ids, labels in fitted.example:
            result.input_ids += ids.astype(STORED, copy=False).tobytes()
            result.labels += labels.astype(STORED, copy=False).tobytes()
            result.sequence_lengths.append(len(ids))
        result.images += [(start // STORED.itemsize, image) for image in fitted.images]
        pixels = b"".join(image.pixel_hash for image in fitted.images)
        result.digests += hashlib.blake2b(result.input_ids[start:] + pixels, digest_size=8).digest()
        prompts = self.prompt_hashes(fitted.example, row) if opens_row else []
        result.prompts += b"".join(prompts)
        is_single = len(prompts) == len(fitted.example) == 1 and row.has_own_answer
        result.class_labels.append(label_of(row.rendered_chat) if row.rendered_chat and is_single else None)
        if row.label is not None:
            result.label_cells.append(row.label)
        result.summaries.append(
            (fitted.trained, fitted.truncated, _computed_tokens(fitted.example), len(prompts), number, line)
        )

    def _note_unknown(self, ids: Tokens | list[int], row: ParsedRow) -> None:
        if self._unknown_id is not None and self._unknown_id in ids:
            row.notes.add(RowWarning.UNKNOWN_TOKENS)

    @cached_property
    def _unknown_id(self) -> int | None:
        """The id of the unknown token, or None if that is also the EOS or BOS token.

        GPT-2's unknown token is its end token, for example, and is never produced for unknown text.
        """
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


def _checked_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"its text holds {text[error.start]!a}, which is half of a surrogate pair and not valid Unicode"
        ) from error
    return text
