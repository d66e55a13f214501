"""From data files and a tokenizer to a folder of examples. `prepare` keeps the folder; `finetune check` reads it."""

from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.facts import MAX_WARNING_LENGTH, MAX_WARNINGS, DataFacts
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.chat.template import MARK
from finetune_trainer.data.dataset import EVAL_URI_FIELD, URI_FIELD, Dataset, has_chats
from finetune_trainer.data.encoder import RowEncoder
from finetune_trainer.data.examples import save_split
from finetune_trainer.data.prepared import RECORD_FILE, TOKENIZER_FOLDER, DataRecord
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.sources.dataset import DataFile
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import has_tokenizer, unsupported
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_support import ModelTask, check_trainable
from finetune_trainer.data.store import TokenStore
from finetune_trainer.data.tokenizer import Tokenizer
from finetune_trainer.data.workers import map_in_order

_ANY_TOKEN = 2**31 - 1


def build_examples(
    dataset: Dataset, model: ModelFolder, spec: FineTuneJobSpec, task: ModelTask, folder: Path
) -> tuple[DataRecord, Tokenizer | None]:
    dataset.check_first_rows()
    file_warnings = list(dataset.file_warnings)
    if "text" in dataset.shapes and has_chats(dataset.shapes):
        file_warnings.append(
            "some files are plain text, which is trained beside the chats; a glob would leave them out"
        )
    encoder = _encoder(dataset, model, spec, task, file_warnings)
    store = TokenStore(folder, spec.dataset.max_bad_rows)

    def add(files: list[DataFile], field: str) -> None:
        batches = (batch for file in files for batch in dataset.scanner.batches(file, file_warnings.append))
        with closing(map_in_order(encoder.encode, batches)) as encoded:
            store.add(encoded, field)

    add(dataset.train, URI_FIELD)
    rows, dropped, examples = store.rows, store.dropped, len(store.summaries)
    if not examples:
        raise _nothing_to_train(store, URI_FIELD)
    add(dataset.eval, EVAL_URI_FIELD)
    summaries = store.summaries
    if dataset.eval and len(summaries) == examples:
        raise _nothing_to_train(store, EVAL_URI_FIELD)
    held_out = np.arange(len(summaries)) >= examples
    if spec.dataset.eval_fraction:
        held_out = _hold_out(summaries["opens_group"], spec.dataset.eval_fraction, spec.training.seed)

    lengths = store.sequence_lengths.astype(np.int64).reshape(len(summaries), encoder.sequences_per_example)
    starts = np.cumsum(lengths).reshape(lengths.shape) - lengths
    save_split(folder, "train", starts[~held_out], lengths[~held_out])
    save_split(folder, "eval", starts[held_out], lengths[held_out])
    train = summaries[~held_out]
    example_lengths = lengths.sum(axis=1)
    warnings = [*store.warnings(), *dict.fromkeys(file_warnings)]
    record = DataRecord(
        facts=DataFacts(
            format="+".join(dataset.shapes),
            rows=rows,
            examples=len(train),
            dropped=dropped,
            truncated=int(train["truncated"].sum()),
            tokens=int(example_lengths[~held_out].sum()),
            trained_tokens=int(train["trained"].sum()),
            longest=int(example_lengths.max()),
            median_length=int(np.percentile(example_lengths[~held_out], 50, method="inverted_cdf")),
            eval_examples=int(held_out.sum()),
            warnings=[_shortened(warning) for warning in warnings[:MAX_WARNINGS]],
        ),
        data_hash=store.digest(held_out),
        warnings=warnings,
        stop_token_ids=sorted(store.stop_token_ids),
        template_token_ids=_template_token_ids(encoder, store.stop_token_ids) if has_chats(dataset.shapes) else [],
    )
    if encoder.tokenizer:
        encoder.tokenizer.stock.save_pretrained(folder / TOKENIZER_FOLDER)
    (folder / RECORD_FILE).write_text(record.model_dump_json())
    return record, encoder.tokenizer


def _encoder(
    dataset: Dataset, model: ModelFolder, spec: FineTuneJobSpec, task: ModelTask, file_warnings: list[str]
) -> RowEncoder:
    folder = model.local(weights=False)
    config = ModelConfig(UPath(folder))
    check_trainable(config, task, trust_code=spec.model.trust_remote_code)
    tokenizer = Tokenizer(folder, spec.model) if has_tokenizer(model.files) else None
    if tokenizer is None and set(dataset.shapes) - {"pre-tokenized"}:
        raise unsupported("it has no tokenizer; save one into its folder, or give rows of input_ids")
    if tokenizer and has_chats(dataset.shapes) and not tokenizer.stock.chat_template:
        tokenizer.use_default_template()
        file_warnings.append("the model has no chat template, so a plain one is used and exported with it")
    max_length = spec.training.resolved(lora=False, context_length=config.context_length).max_length
    assert max_length is not None
    if config.context_length and max_length > config.context_length:
        file_warnings.append(
            f"maxLength is {max_length:,}, beyond the {config.context_length:,} that the model was built for"
        )
    vocabulary_size = config.vocabulary_size or _ANY_TOKEN
    return dataset.encoder(tokenizer, vocabulary_size, max_length, columns_given=bool(spec.dataset.columns))


def _hold_out(opens_group: NDArray[np.bool_], fraction: float, seed: int) -> NDArray[np.bool_]:
    group = np.cumsum(opens_group) - 1
    groups = int(group[-1]) + 1
    if groups == 1:
        message = "there is only one row, so none can be held out; add rows, or remove this field"
        raise JobError(Reason.DATASET_INVALID, message, "spec.dataset.evalFraction")
    count = min(max(round(fraction * groups), 1), groups - 1)
    # RandomState's stream is frozen across numpy versions; the newer Generator's is not.
    return np.isin(group, np.flatnonzero(np.random.RandomState(seed).permutation(groups) < count))


def _template_token_ids(encoder: RowEncoder, stop_token_ids: set[int]) -> list[int]:
    tokenizer = encoder.template.tokenizer
    chat = Chat([{"role": role, "content": MARK} for role in ("user", "assistant")], None, {})
    written = tokenizer.added_in(encoder.template.render(chat.messages, chat))
    return sorted(stop_token_ids | {tokenizer.added[token] for token in written})


def _nothing_to_train(store: TokenStore, field: str) -> JobError:
    cause = "; ".join(store.warnings()[:2]) or "it has no rows"
    return JobError(Reason.DATASET_INVALID, f"the dataset has nothing to train on: {cause}", field)


def _shortened(warning: str) -> str:
    content = warning.encode(errors="replace")
    if len(content) <= MAX_WARNING_LENGTH:
        return content.decode()
    return content[: MAX_WARNING_LENGTH - 3].decode(errors="ignore") + "..."
