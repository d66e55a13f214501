"""Keeps a copy of the grader code that the user has run on this machine, so that `evaluate` can run it again unasked.

An output may come from anyone, so nothing in it can show that its graders are the user's own. Only this cache can.
"""

import logging
import os
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.entries import content_key, ensure_entry, is_complete
from finetune_trainer.preparation.code import hash_of_code, read_code, write_code

logger = logging.getLogger(__name__)


def remember_graders(assignment: Assignment) -> None:
    if not _functions(assignment.spec):
        return
    files = read_code(assignment)
    try:
        ensure_entry(_entry(assignment.spec, hash_of_code(files)), lambda folder: write_code(files, folder))
    except OSError as error:
        logger.warning("`finetune evaluate` will ask before it runs these graders, which could not be kept: %s", error)


def remembered_graders(spec: FineTuneJobSpec, code_hash: str | None) -> str | None:
    """Returns the folder of the code with this hash, if the user has run the spec's functions from it."""
    entry = _entry(spec, code_hash or hash_of_code({}))
    return entry.path if _functions(spec) and is_complete(entry) else None


def _functions(spec: FineTuneJobSpec) -> list[str]:
    return sorted({grader.function for grader in spec.graders or () if grader.function})


def _entry(spec: FineTuneJobSpec, code_hash: str) -> UPath:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "finetune-operator")
    return UPath(os.environ.get("FINETUNE_CACHE") or cache) / "graders" / content_key(code_hash, _functions(spec))
