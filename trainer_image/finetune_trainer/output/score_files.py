"""Stores the results of an objective's scoring pass, with a hash of everything that they were computed from."""

import io
import logging
import zipfile

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.files import read_if_present
from finetune_trainer.output.foreign_files import RUN_FILES

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1


def write_scores(attempt: OutputAttempt, name: str, key: str, scores: dict[str, NDArray[np.float32]]) -> None:
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, formatVersion=_FORMAT_VERSION, key=key, **scores)
    attempt.publish(attempt.output / _file_name(name), content.getvalue())


def read_scores(output: UPath, name: str, key: str, splits: list[str]) -> dict[str, NDArray[np.float32]] | None:
    """Returns None unless the file is intact and has that key. The scores can always be computed again."""
    content = read_if_present(output / _file_name(name))
    if content is None:
        return None
    try:
        with np.load(io.BytesIO(content)) as stored:
            if (stored["formatVersion"].item(), stored["key"].item()) == (_FORMAT_VERSION, key):
                return {split: stored[split] for split in splits}
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        log.warning("%s is damaged, so it is computed again: %s", _file_name(name), error)
    return None


def _file_name(name: str) -> str:
    """Returns the file's name, which must be in `RUN_FILES`.

    Only those files are checked for symlinks, kept from overwriting a user's file, and deleted with a run.
    """
    file_name = f"{name}.npz"
    if file_name not in RUN_FILES:
        raise ValueError(f"{file_name} must be listed among an output's files, in output/foreign_files.py")
    return file_name
