"""Decides how often each training example is repeated in an epoch."""

import math
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.dataset import Source

MAX_EXAMPLES = 100_000_000

Indices = NDArray[np.int64]


def repeated(examples: Indices, opens_group: NDArray[np.bool_], source: Source, seed: Sequence[int]) -> Indices:
    """Repeats a source's examples: whole copies, and then a seeded sample of its rows for the fractional part."""
    fraction, copies = math.modf(source.spec.repeat)
    if len(examples) * copies > MAX_EXAMPLES:
        message = f"repeating gives more than {MAX_EXAMPLES:,} examples; lower it, and raise training.epochs"
        raise JobError(Reason.DATASET_INVALID, message, source.field.replace(".uri", ".repeat"))
    whole = np.tile(examples, int(copies))
    if not fraction or not len(examples):
        return whole
    group = np.cumsum(opens_group[examples]) - 1
    groups = int(group[-1]) + 1
    count = max(round(fraction * groups), 0 if copies else 1)
    return np.concatenate([whole, examples[draw_groups(group, groups, count, seed)]])


def overlap_warnings(source: Source, file_numbers: Indices, digests: NDArray[np.uint64]) -> list[str]:
    """Warns of a file whose examples all occur in other files.

    If that is true of a whole subfolder, the folder holds overlapping subsets, and the job is refused.
    """
    names = [file.name for file in source.files]
    folders = [str(PurePosixPath(name).parent) for name in names]
    used = "evaluated" if source.scanner.answers.is_only_evaluated else "trained"
    if source.is_folder and (folder := _repeated_part(folders, file_numbers, digests)):
        message = (
            f"every row in the folder {folder} is also elsewhere in {source.spec.uri}, and would be {used} twice; "
            "choose one folder with subset, or several with a glob"
        )
        raise JobError(Reason.DATASET_INVALID, message, source.field)
    name = _repeated_part(names, file_numbers, digests)
    return [f"every row of {name} is in another file too, and is {used} twice; leave one out"] if name else []


def _repeated_part(part_of_file: list[str], file_numbers: Indices, digests: NDArray[np.uint64]) -> str | None:
    """Returns the last file or folder whose examples all occur in other ones too, if there is one."""
    parts = list(dict.fromkeys(part_of_file))
    if len(parts) == 1:
        return None
    number_of = {part: number for number, part in enumerate(parts)}
    part_numbers = np.array([number_of[part] for part in part_of_file], np.int32)[file_numbers]
    _, example = np.unique(digests, return_inverse=True)
    lowest, highest = np.full(len(digests), len(parts), np.int32), np.zeros(len(digests), np.int32)
    np.minimum.at(lowest, example, part_numbers)
    np.maximum.at(highest, example, part_numbers)
    with_own_examples = part_numbers[lowest[example] == highest[example]]
    without = np.setdiff1d(part_numbers, with_own_examples)
    return parts[without[-1]] if len(without) else None


def draw_groups(group: NDArray[np.int64], groups: int, count: int, seed: Sequence[int]) -> NDArray[np.bool_]:
    """Draws `count` of the groups in `range(groups)` at random, and returns a mask of their members."""
    # RandomState's stream is frozen across numpy versions; the newer Generator's is not.
    random = np.random.RandomState(seed[0] if len(seed) == 1 else list(seed))
    return np.isin(group, np.flatnonzero(random.permutation(groups) < count))
