"""From data files and a tokenizer to a folder of examples. `prepare` keeps the folder; `finetune check` reads it."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.facts import MAX_WARNING_LENGTH, MAX_WARNINGS, DataFacts
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.chat.template import MARK
from finetune_trainer.data.encoder import Encoder
from finetune_trainer.data.examples import save_split
from finetune_trainer.data.record import RECORD_FILE, TOKENIZER_FOLDER, DataRecord
from finetune_trainer.data.scan import Scanner
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.store import Store
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.data.workers import map_in_order
from finetune_trainer.sources.dataset import DataFile, find_data_files
from finetune_trainer.sources.model import ModelFolder
from finetune_trainer.sources.model_config import ModelConfig
from finetune_trainer.sources.model_files import has_tokenizer, unsupported
from finetune_trainer.sources.model_support import check_trainable

_URI, _EVAL_URI = "spec.dataset.uri", "spec.dataset.evalUri"
_ANY_TOKEN = 2**31 - 1


@dataclass(frozen=True)
class Dataset:
    train: list[DataFile]
    eval: list[DataFile]
    scanner: Scanner
    shapes: list[str]
    remarks: list[str]


def open_dataset(assignment: Assignment) -> Dataset:
    """Finds the files and reads the first rows of each, so that most mistakes show before a model is downloaded."""
    spec = assignment.spec.dataset
    masked = assignment.spec.training.objective == "masked-lm"
    remarks: list[str] = []
    train = find_data_files(spec.uri, _URI, assignment, remarks.append)
    held_out = find_data_files(spec.eval_uri, _EVAL_URI, assignment, remarks.append) if spec.eval_uri else []
    scanner = Scanner(spec.columns, text_by_line=masked)
    firsts = (next(scanner.batches(file, lambda _: None), None) for file in train + held_out)
    shapes: list[str] = sorted({batch.shape.name for batch in firsts if batch})
    dataset = Dataset(train, held_out, scanner, shapes, remarks)
    if "text" in shapes and _has_chats(dataset):
        remarks.append("some files are plain text, which is trained beside the chats; a glob would leave them out")
    if masked and _has_chats(dataset):
        message = "masked-lm trains on plain text, and these rows are chats; name a column, as in {text: COLUMN}"
        raise JobError(Reason.DATASET_INVALID, message, "spec.dataset.columns")
    return dataset


def build_examples(
    dataset: Dataset, model: ModelFolder, spec: FineTuneJobSpec, folder: Path
) -> tuple[DataRecord, Tokenizer | None]:
    remarks = dict.fromkeys(dataset.remarks)
    encoder = _encoder(dataset, model, spec, remarks)
    store = Store(folder, spec.dataset.max_bad_rows)

    def add(files: list[DataFile], field: str) -> None:
        batches = (batch for file in files for batch in dataset.scanner.batches(file, remarks.setdefault))
        with closing(map_in_order(encoder.encode, batches)) as encoded:
            store.add(encoded, field)

    add(dataset.train, _URI)
    rows, dropped, examples = store.rows, store.dropped, len(store.summaries)
    if not examples:
        raise _nothing_to_train(store, _URI)
    add(dataset.eval, _EVAL_URI)
    summaries = store.summaries
    if dataset.eval and len(summaries) == examples:
        raise _nothing_to_train(store, _EVAL_URI)
    held_out = np.arange(len(summaries)) >= examples
    if spec.dataset.eval_fraction:
        held_out = _hold_out(summaries["opens_group"], spec.dataset.eval_fraction, spec.training.seed)

    lengths = summaries["length"].astype(np.int64)
    starts = np.cumsum(lengths) - lengths
    save_split(folder, "train", starts[~held_out], lengths[~held_out])
    save_split(folder, "eval", starts[held_out], lengths[held_out])
    train = summaries[~held_out]
    warnings = [*store.warnings(), *remarks]
    record = DataRecord(
        facts=DataFacts(
            format="+".join(dataset.shapes),
            rows=rows,
            examples=len(train),
            dropped=dropped,
            truncated=int(train["truncated"].sum()),
            tokens=int(train["length"].sum()),
            trained_tokens=int(train["trained"].sum()),
            longest=int(lengths.max()),
            median_length=int(np.percentile(train["length"], 50, method="inverted_cdf")),
            eval_examples=int(held_out.sum()),
            warnings=[_shortened(warning) for warning in warnings[:MAX_WARNINGS]],
        ),
        data_hash=store.digest(held_out),
        warnings=warnings,
        stop_token_ids=sorted(store.stop_token_ids),
        template_token_ids=_template_token_ids(encoder, store.stop_token_ids) if _has_chats(dataset) else [],
    )
    if encoder.tokenizer:
        encoder.tokenizer.stock.save_pretrained(folder / TOKENIZER_FOLDER)
    (folder / RECORD_FILE).write_text(record.model_dump_json())
    return record, encoder.tokenizer


def _has_chats(dataset: Dataset) -> bool:
    return bool(set(dataset.shapes) - {"text", "pre-tokenized"})


def _encoder(dataset: Dataset, model: ModelFolder, spec: FineTuneJobSpec, remarks: dict[str, None]) -> Encoder:
    folder = model.local(weights=False)
    config = ModelConfig(UPath(folder))
    check_trainable(config, spec.training.objective, trust_code=spec.model.trust_remote_code)
    tokenizer = Tokenizer(folder, spec.model) if has_tokenizer(model.files) else None
    if tokenizer is None and set(dataset.shapes) - {"pre-tokenized"}:
        raise unsupported("it has no tokenizer; save one into its folder, or give rows of input_ids")
    if tokenizer and _has_chats(dataset) and not tokenizer.stock.chat_template:
        tokenizer.use_default_template()
        remarks["the model has no chat template, so a plain one is used and exported with it"] = None
    max_length = spec.training.resolved(lora=False, context_length=config.context_length).max_length
    assert max_length is not None
    if config.context_length and max_length > config.context_length:
        remarks[f"maxLength is {max_length:,}, beyond the {config.context_length:,} that the model was built for"] = (
            None
        )
    masked = spec.training.objective == "masked-lm"
    return Encoder(tokenizer, config.vocabulary_size or _ANY_TOKEN, max_length, masked, bool(spec.dataset.columns))


def _hold_out(opens_group: NDArray[np.bool_], fraction: float, seed: int) -> NDArray[np.bool_]:
    group = np.cumsum(opens_group) - 1
    groups = int(group[-1]) + 1
    if groups == 1:
        message = "there is only one row, so none can be held out; add rows, or remove this field"
        raise JobError(Reason.DATASET_INVALID, message, "spec.dataset.evalFraction")
    count = min(max(round(fraction * groups), 1), groups - 1)
    # RandomState's stream is frozen across numpy versions; the newer Generator's is not.
    return np.isin(group, np.flatnonzero(np.random.RandomState(seed).permutation(groups) < count))


def _template_token_ids(encoder: Encoder, stop_token_ids: set[int]) -> list[int]:
    tokenizer = encoder.template.tokenizer
    chat = Chat([{"role": role, "content": MARK} for role in ("user", "assistant")], None, {})
    written = tokenizer.added_in(encoder.template.render(chat.messages, chat))
    return sorted(stop_token_ids | {tokenizer.added[token] for token in written})


def _nothing_to_train(store: Store, field: str) -> JobError:
    cause = "; ".join(store.warnings()[:2]) or "it has no rows"
    return JobError(Reason.DATASET_INVALID, f"the dataset has nothing to train on: {cause}", field)


def _shortened(warning: str) -> str:
    content = warning.encode(errors="replace")
    if len(content) <= MAX_WARNING_LENGTH:
        return content.decode()
    return content[: MAX_WARNING_LENGTH - 3].decode(errors="ignore") + "..."
