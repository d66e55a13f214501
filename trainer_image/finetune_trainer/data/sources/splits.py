"""Infers the split of each file in a folder from the file names."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

TRAIN = "train"

_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ENDING = "(?:s|sets?|data|splits?|files?)?"
_SPLIT_WORDS = {
    "validation": re.compile(rf"\b(?:val|valid|validate|validation|dev){_ENDING}\b"),
    "test": re.compile(rf"\b(?:test|testing|eval|evaluation){_ENDING}\b"),
    "holdout": re.compile(rf"\b(?:(?:hold|held) ?(?:out|back)|unseen){_ENDING}\b"),
}
HELD_OUT = tuple(_SPLIT_WORDS)


def splits_by_name(names: Sequence[str]) -> dict[str, list[str]]:
    """Infers splits as `datasets` does, but leaves out no file, and trains none that is named like held-out data.

    The library would take holdout.csv for training data, and would skip data.jsonl when test.jsonl is beside it.
    """
    if len(names) == 1:
        inferred = {split: list(names) for split in sorted(held_out_words(names[0]))[:1]}
    else:
        from finetune_trainer.data.sources.hub_layout import inferred_splits

        inferred = inferred_splits(names)
    split_of = {name: split for split, members in reversed(inferred.items()) for name in members}
    # A word that all names share, as in blood_test_train.csv and blood_test_val.csv, is the dataset's subject.
    subject = set.intersection(*map(held_out_words, names))
    splits: dict[str, list[str]] = {}
    for name in names:
        split = split_of.get(name, TRAIN)
        if split == TRAIN:
            split = min(held_out_words(name) - subject, default=TRAIN)
        splits.setdefault(split, []).append(name)
    return splits


def held_out_words(name: str) -> set[str]:
    """Returns the held-out splits that a file's path names."""
    path = PurePosixPath(name)
    words = " ".join(_WORD.findall(f"{path.parent}/{path.stem}")).lower()
    return {split for split, pattern in _SPLIT_WORDS.items() if pattern.search(words)}


def standard_name(split: str) -> str:
    """Returns the standard name of a split, such as `validation` for `dev`."""
    names = _SPLIT_WORDS | {TRAIN: re.compile("train(?:ing)?")}
    return next((name for name, pattern in names.items() if pattern.fullmatch(split.lower())), split)
