"""Builds a folder of examples from data files and a tokenizer. `prepare` keeps it, and `finetune check` reads it."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.facts import MAX_WARNING_LENGTH, MAX_WARNINGS, DataFacts
from finetune_api.printable import printable
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import LONGEST_EXAMPLE
from finetune_trainer.data import mixing
from finetune_trainer.data.accounting import IgnoreList
from finetune_trainer.data.chat.train_on import TRAIN_ON_FIELD
from finetune_trainer.data.dataset import Dataset, Source, has_chats
from finetune_trainer.data.drops import check_drops, check_unknown_tokens
from finetune_trainer.data.encoder import RowEncoder
from finetune_trainer.data.examples import Example, save_places, save_split, shared_when_split
from finetune_trainer.data.graded_rows import GradedRows, RowOrigins, write_graded_rows
from finetune_trainer.data.held_out import Prompts, split_held_out
from finetune_trainer.data.images.facts import image_facts
from finetune_trainer.data.images.preparing import image_encoder
from finetune_trainer.data.images.survey import ImageSurvey
from finetune_trainer.data.labels.choice import LabelledExamples, choose_labels, require_classifier
from finetune_trainer.data.prepared import RECORD_FILE, TOKENIZER_FOLDER, TOKENS_FILE, DataRecord, TokenRecord
from finetune_trainer.data.prompt_rows import HELD_OUT_ROWS_FILE, TRAINING_OFFSETS_FILE, TRAINING_ROWS_FILE
from finetune_trainer.data.readers.json_values import to_json
from finetune_trainer.data.row_warnings import FileOmission, RowWarning
from finetune_trainer.data.scored_rows import write_scored_rows
from finetune_trainer.data.shapes.fields import RowFields
from finetune_trainer.data.shared_system import save_shared_system
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import has_tokenizer, unsupported
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_support import ModelTask, check_trainable
from finetune_trainer.data.store import StoredSource, TokenStore
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.data.trained_prompts import NO_PROMPTS, PROMPTS_FILE, TrainedPrompts
from finetune_trainer.data.workers import map_in_order

logger = logging.getLogger(__name__)

_ANY_TOKEN = 2**31 - 1
_WITH_POSITION_TABLE = (
    *("albert", "bert", "camembert", "distilbert", "electra", "esm", "gpt2", "mpnet", "roberta", "xlm-roberta"),
)
"""Common families that learn an embedding for each position. Others can run beyond their context, if less well."""


@dataclass(frozen=True)
class SourceCounts:
    """What one source adds to an epoch, after holding out and repeating."""

    uri: str
    format: str
    rows: int
    dropped: int
    eval_examples: int
    repeat: float
    examples: int
    tokens: int
    trained_tokens: int


@dataclass(frozen=True)
class BuiltExamples:
    record: DataRecord
    tokenizer: Tokenizer | None
    sources: list[SourceCounts]
    warning_samples: dict[str, Example | str]
    """For each warning about rows, the first such row's example or, if it gave none, its text."""


def build_examples(
    dataset: Dataset,
    model: ModelFolder,
    spec: FineTuneJobSpec,
    task: ModelTask,
    folder: Path,
    survey: ImageSurvey | None,
) -> BuiltExamples:
    dataset.check_first_rows()
    _check_train_on(dataset, spec.dataset.train_on)
    file_warnings = [*dataset.file_warnings, *_shape_warnings(dataset)]
    ignore_list = IgnoreList(spec.dataset.ignore or (), allows_all=dataset.is_lenient)
    _refuse_omitted_files(file_warnings, ignore_list)
    own_head = ClassifierConfig.read(model.adapter_path or model.path)
    if own_head and not spec.training.scores_sequences:  # With a tied embedding, it would even load without an error.
        message = f"this model is a classifier or a reward model, with no head for {task}; name the model it came from"
        raise unsupported(message)
    encoder, context_length = _encoder(dataset, model, spec, task, ignore_list, file_warnings)
    if spec.training.reads_labels and spec.training.only_evaluates:
        require_classifier(own_head)
    elif spec.training.scores_sequences and spec.training.only_evaluates:
        ClassifierConfig.of_job(None).require_trained_in(own_head)
    with ExitStack() as stack:
        if survey:
            encoder.images = stack.enter_context(image_encoder(survey, model, spec.model, encoder.tokenizer, folder))
        return _build(dataset, encoder, context_length, own_head, spec, folder, file_warnings)


def _build(
    dataset: Dataset,
    encoder: RowEncoder,
    context_length: int | None,
    own_head: ClassifierConfig | None,
    spec: FineTuneJobSpec,
    folder: Path,
    file_warnings: list[str],
) -> BuiltExamples:
    sources, ignore_list = dataset.train + dataset.eval, encoder.ignore_list
    store = TokenStore(folder, sys.maxsize if dataset.is_lenient else spec.dataset.max_bad_rows)
    stored = [_add(source, encoder, store, file_warnings) for source in sources]
    _refuse_omitted_files(file_warnings, ignore_list)
    check_unknown_tokens(store, ignore_list)
    summaries = store.summaries
    training_examples = stored[len(dataset.train) - 1].examples.stop
    digests = np.concatenate([part.digests for part in stored])
    prompts = Prompts.of(store.prompts, summaries["prompts"], digests, training_examples)
    row_of = partial(_row_of, store, sources, stored)
    label_warnings = list(store.class_labels.warnings(prompts.last[prompts.row_of], partial(_first_field, row_of)))
    split = split_held_out(prompts, training_examples, dataset, spec)
    held_out = split.is_held_out
    lengths = store.sequence_lengths.astype(np.int64).reshape(len(summaries), encoder.sequences_per_example)
    example_lengths = lengths.sum(axis=1)

    chosen, counts = [], []
    for number, (source, part) in enumerate(zip(dataset.train, stored, strict=False)):
        kept = np.flatnonzero(~held_out[part.examples]) + part.examples.start
        chosen.append(mixing.repeated(kept, summaries["prompts"] > 0, source, (spec.training.seed, number)))
        if not len(kept) and not spec.holds_out_all_rows:
            file_warnings.append(f"every row of {source.spec.uri} is held out; lower evalFraction, or change the seed")
        counts.append(
            SourceCounts(
                uri=source.spec.uri,
                format="+".join(sorted(source.shapes)),
                rows=part.rows,
                dropped=part.dropped,
                eval_examples=int(held_out[part.examples].sum()),
                repeat=1 if spec.holds_out_all_rows else source.spec.repeat,
                examples=len(chosen[-1]),
                tokens=int(example_lengths[chosen[-1]].sum()),
                trained_tokens=int(summaries["trained"][chosen[-1]].sum()),
            )
        )
    train = np.concatenate(chosen)
    starts = np.cumsum(lengths).reshape(lengths.shape) - lengths
    save_split(folder, "train", starts[train], lengths[train])
    save_split(folder, "eval", starts[held_out], lengths[held_out])
    if held_out.any():
        names = [file.name for source in sources for file in source.files]
        save_places(folder, "eval", names, _file_numbers(sources, stored, held_out), summaries["line"][held_out])

    index, images, processor = store.images.finish(), None, None
    if encoder.images and len(index):
        images = image_facts(index, starts[train, 0], encoder.images.tokens)
        processor = encoder.images.tokens.settings_hash

    def origins(chosen: NDArray[np.bool_]) -> RowOrigins:
        first, end = (np.searchsorted(index["sequence"], starts[chosen, 0], side) for side in ("left", "right"))
        rows = summaries["row"][chosen].astype(np.int64)
        return RowOrigins(_file_numbers(sources, stored, chosen), rows, end - first)

    def graded_rows(chosen: NDArray[np.bool_], name: str) -> GradedRows:
        return write_graded_rows(sources, origins(chosen), encoder, spec, context_length, folder / name)

    choice = None
    if spec.training.reads_labels:
        labelled = LabelledExamples(
            store.label_cells, digests, training_examples, train, held_out, lambda example: row_of(example)[0]
        )
        choice = choose_labels(
            labelled, own_head, only_evaluates=spec.training.only_evaluates, is_from_a_run=dataset.follows_a_run
        )
        choice.of_split(train).save(folder, "train")
        choice.of_split(held_out).save(folder, "eval")
    if spec.training.scores_sequences and held_out.any():
        write_scored_rows(sources, origins(held_out), encoder, spec, folder / HELD_OUT_ROWS_FILE)
    graded = graded_rows(held_out, HELD_OUT_ROWS_FILE) if spec.graders and held_out.any() else None
    sampled = None
    if encoder.stores_prompts and not spec.training.only_evaluates:
        sampled = graded_rows(np.isin(np.arange(len(summaries)), train), TRAINING_ROWS_FILE)
        np.save(folder / TRAINING_OFFSETS_FILE, np.array(sampled.offsets)[np.unique(train, return_inverse=True)[1]])
    all_graded = [rows for rows in (graded, sampled) if rows]
    row_warnings = store.warnings(only_evaluated=spec.training.only_evaluates)
    samples = {printable(warning): sample for warning, sample in row_warnings.items()}
    grading_warnings = (printable(warning) for rows in all_graded for warning in rows.warnings)
    warnings = [
        *map(printable, choice.warnings if choice else ()),
        *split.warnings,
        *grading_warnings,
        *samples,
        *dict.fromkeys(map(printable, label_warnings + file_warnings)),
    ]
    facts = DataFacts(
        format="+".join(dataset.shapes),
        rows=sum(source.rows for source in counts),
        examples=len(train),
        dropped=sum(source.dropped for source in counts),
        truncated=int(summaries["truncated"][train if len(train) else held_out].sum()),
        tokens=sum(source.tokens for source in counts),
        trained_tokens=sum(source.trained_tokens for source in counts),
        longest=int(max(example_lengths[train].max(initial=0), example_lengths[held_out].max(initial=0))),
        longest_computed=int(summaries["computed"].max()) if encoder.sequences_per_example > 1 else None,
        longest_computed_split=_longest_pair_when_split(lengths, summaries["computed"]),
        median_length=int(np.percentile(example_lengths[train if len(train) else held_out], 50, method="inverted_cdf")),
        eval_examples=int(held_out.sum()),
        graded_rows=len(graded.offsets) if graded else None,
        longest_prompt=max((rows.longest_prompt for rows in all_graded), default=None),
        images=images,
        warnings=[_shortened(warning) for warning in warnings[:MAX_WARNINGS]],
    )
    record = DataRecord(
        facts=facts,
        data_hash=store.digest(held_out, train, processor, choice.digest() if choice else b""),
        graded_rows_hash="".join(rows.hash for rows in all_graded) or None,
        warnings=warnings,
        stop_token_ids=sorted(store.stop_token_ids),
        template_token_ids=_template_token_ids(encoder, store.stop_token_ids) if has_chats(dataset.shapes) else [],
        labels=choice.labels if choice else None,
    )
    _save(folder, record, encoder.tokenizer, store)
    if not store.notes.keys() & {RowWarning.SYSTEM_LOST, RowWarning.SYSTEM_NOT_ADDED}:
        save_shared_system(dataset, folder)  # An export must not add a prompt that training has left out.
    own_prompts = NO_PROMPTS if spec.training.only_evaluates else prompts.answered(split.is_trained)
    trained_prompts = TrainedPrompts(own_prompts, dataset.trained_before)
    (folder / PROMPTS_FILE).write_bytes(trained_prompts.to_bytes())
    if spec.dataset.mix and not spec.training.only_evaluates:
        for count in counts:
            logger.info("%s gives %s examples of the mix", count.uri, f"{count.examples:,}")
    return BuiltExamples(record, encoder.tokenizer, counts, samples)


def _add(source: Source, encoder: RowEncoder, store: TokenStore, file_warnings: list[str]) -> StoredSource:
    with closing(map_in_order(encoder.encode, source.batches(file_warnings.append))) as encoded:
        part = store.add(encoded, source.field)
    if part.examples.start == part.examples.stop:
        only_evaluated = source.scanner.answers.is_only_evaluated
        cause = "; ".join(list(store.warnings(only_evaluated=only_evaluated))[:2]) if part.rows else "it has no rows"
        action = "evaluate" if only_evaluated else "train on"
        raise JobError(Reason.DATASET_INVALID, f"the dataset has nothing to {action}: {cause}", source.field)
    check_drops(source, part, store, encoder.ignore_list)
    file_warnings += mixing.overlap_warnings(source, part.file_numbers, part.digests)
    return part


def _file_numbers(sources: list[Source], parts: list[StoredSource], chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Returns the file of each chosen example, as an index among the files of all sources."""
    firsts = np.cumsum([0, *(len(source.files) for source in sources[:-1])])
    numbers = [part.file_numbers[chosen[part.examples]] + first for part, first in zip(parts, firsts, strict=True)]
    return np.concatenate(numbers, dtype=np.int64)


def _refuse_omitted_files(warnings: list[str], ignore_list: IgnoreList) -> None:
    for omission in (
        text for text in warnings if isinstance(text, FileOmission) and not ignore_list.allows(*text.words)
    ):
        if omission.words:
            raise ignore_list.refusal_for(str(omission), *omission.words)
        raise JobError(Reason.DATASET_INVALID, str(omission), "spec.dataset")


def _row_of(store: TokenStore, sources: list[Source], parts: list[StoredSource], example: int) -> tuple[str, RowFields]:
    """Reads an example's row again for a message, and returns its location and its trained columns."""
    source, part = next(own for own in zip(sources, parts, strict=True) if example < own[1].examples.stop)
    file, number = part.file_numbers[example - part.examples.start], store.summaries["row"][example]
    return source.row_at(int(file), int(number))


def _first_field(row_of: Callable[[int], tuple[str, RowFields]], example: int) -> str:
    place, fields = row_of(example)
    return f"{place}: {to_json(next(iter(fields.values()))):.100}"


def _save(folder: Path, record: DataRecord, tokenizer: Tokenizer | None, store: TokenStore) -> None:
    if tokenizer:
        tokenizer.stock.save_pretrained(folder / TOKENIZER_FOLDER)
    tokens = TokenRecord(
        requested_ids=tokenizer.requested_ids if tokenizer else [],
        trained_added_ids=sorted(store.trained_added_ids),
        has_only_plain_rows=store.has_only_plain_rows,
    )
    (folder / TOKENS_FILE).write_text(tokens.model_dump_json())
    (folder / RECORD_FILE).write_text(record.model_dump_json())


def _check_train_on(dataset: Dataset, train_on: str) -> None:
    """Plain text is always trained in full, so `all` holds for it too."""
    if train_on != "answers" and "pre-tokenized" in dataset.shapes:
        problem = "rows of token ids say by their own labels what is trained"
    elif train_on == "last" and not has_chats(dataset.shapes):
        problem = "the rows are plain text, which has no last answer"
    else:
        return
    raise JobError(Reason.DATASET_INVALID, f"{problem}; remove this field", TRAIN_ON_FIELD)


def _shape_warnings(dataset: Dataset) -> list[str]:
    warnings = []
    for source in dataset.train:
        if "text" in source.shapes and has_chats(source.shapes):
            used = "evaluated" if source.scanner.answers.is_only_evaluated else "trained"
            problem = f"some files of {source.spec.uri} are plain text, which is {used} beside the chats"
            advice = "name the files that you mean with a glob, or as sources of a mix"
            warnings.append(FileOmission(f"{problem}; {advice}") if source.is_folder else problem)
        if source.spec.system and source.shapes and not has_chats(source.shapes):
            warnings.append(f"{source.spec.uri} holds no chats, so its system prompt is not used")
    return warnings


def _encoder(
    dataset: Dataset,
    model: ModelFolder,
    spec: FineTuneJobSpec,
    task: ModelTask,
    ignore_list: IgnoreList,
    file_warnings: list[str],
) -> tuple[RowEncoder, int | None]:
    """Returns the job's encoder and the model's context length."""
    folder = model.local(weights=False)
    config = ModelConfig(UPath(folder), spec.model.config_overrides)
    check_trainable(config, task, trust_code=spec.model.trust_remote_code)
    tokenizer = Tokenizer(folder, spec.model) if has_tokenizer(model.tokenizing_files[1]) else None
    if tokenizer is None and (set(dataset.shapes) - {"pre-tokenized"} or spec.model.special_tokens):
        raise unsupported("it has no tokenizer; save one into its folder, or give rows of token ids")
    if tokenizer is None and spec.graders:
        raise unsupported("it has no tokenizer to decode answers; save one into its folder, or remove spec.graders")
    if tokenizer and has_chats(dataset.shapes) and not tokenizer.stock.chat_template:
        if spec.training.scores_sequences and not tokenizer.stock.eos_token:
            advice = "set spec.model.chatTemplate"
            if spec.training.reads_labels:
                advice += ", or write each chat as one text and name that column in spec.dataset.columns.text"
            raise unsupported(
                f"it has no chat template, nor an eos_token with which a plain one could end turns; {advice}"
            )
        tokenizer.use_default_template()
        file_warnings.append("the model has no chat template, so a plain one is used and exported with it")
    window = spec.training.window(config.context_length)
    truncates = spec.training.max_length is not None or dataset.is_lenient
    max_length = window if truncates else config.context_length or LONGEST_EXAMPLE
    if config.context_length and max_length > config.context_length:
        file_warnings.append(
            f"maxLength is {max_length:,}, beyond the {config.context_length:,} that the model was built for"
        )
    requested = tokenizer.requested_ids if tokenizer else []
    vocabulary_size = max(config.vocabulary_size or _ANY_TOKEN, max(requested, default=0) + 1)
    encoder = dataset.encoder(tokenizer, vocabulary_size, max_length, truncates, window, ignore_list)
    encoder.train_on = spec.dataset.train_on
    encoder.drops_long_rows = not spec.training.truncate
    is_absolute = config.values.get("position_embedding_type", "absolute") == "absolute"
    if is_absolute and config.values.get("model_type") in _WITH_POSITION_TABLE:
        encoder.positions = config.context_length
    return encoder, config.context_length


def _template_token_ids(encoder: RowEncoder, stop_token_ids: set[int]) -> list[int]:
    template = encoder.template
    return sorted(stop_token_ids | {template.tokenizer.added[token] for token in template.written_tokens})


def _longest_pair_when_split(lengths: NDArray[np.int64], computed: NDArray[np.int32]) -> int | None:
    if lengths.shape[1] != 2:
        return None
    both = lengths.sum(axis=1)
    return int((both - shared_when_split(both - computed, lengths[:, 1])).max())


def _shortened(warning: str) -> str:
    content = warning.encode(errors="replace")
    if len(content) <= MAX_WARNING_LENGTH:
        return content.decode()
    return content[: MAX_WARNING_LENGTH - 3].decode(errors="ignore") + "..."
