"""Rows that are tokenized already."""

import numpy as np

from finetune_trainer.data.examples import IGNORED, Tokens, TokenSequence
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.fields import RowFields, as_list


def read_tokens(fields: RowFields, vocabulary_size: int) -> TokenSequence:
    ids = read_ids(fields, "input_ids", vocabulary_size)
    given = {
        name: _integers(fields, name)
        for name in ("labels", "attention_mask", "completion_mask", "assistant_masks")
        if fields.get(name) not in (None, "")
    }
    for name, values in given.items():
        if len(values) != len(ids):
            raise BadRow(f"field {name} has {len(values)} values, but input_ids has {len(ids)}")
    labels = given.get("labels", ids)
    _check_vocabulary(labels[labels != IGNORED], "labels", vocabulary_size)
    for name in ("completion_mask", "assistant_masks"):
        if name in given:
            labels = np.where(given[name] == 0, IGNORED, labels)
    # Examples are packed end to end, so padding is removed.
    real = given["attention_mask"] != 0 if "attention_mask" in given else slice(None)
    return TokenSequence(ids[real], labels[real])


def read_ids(fields: RowFields, name: str, vocabulary_size: int) -> Tokens:
    ids = _integers(fields, name)
    _check_vocabulary(ids, name, vocabulary_size)
    return ids


def _check_vocabulary(values: Tokens, name: str, vocabulary_size: int) -> None:
    if len(outside := values[(values < 0) | (values >= vocabulary_size)]):
        raise BadRow(
            f"field {name} holds {outside[0]}, outside the model's vocabulary of {vocabulary_size:,}; "
            "tokenize with this model's tokenizer"
        )


def _integers(fields: RowFields, name: str) -> Tokens:
    values = as_list(fields.get(name), name)
    if not set(map(type, values)) <= {int}:
        raise BadRow(f"field {name} must be a flat list of whole numbers")
    try:
        return np.array(values, np.int64)
    except OverflowError as error:
        raise BadRow(f"field {name} holds a number that is too large to be a token id") from error
