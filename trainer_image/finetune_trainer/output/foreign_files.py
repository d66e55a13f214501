"""Handles files and symlinks that others have put at the paths that the trainer uses in an output."""

import io
import json
import zipfile
from collections.abc import Collection, Sequence

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.links import link_leading_out
from finetune_trainer.base.storage.locations import WORK_FOLDER, is_local
from finetune_trainer.output.attempts import ATTEMPTS_FOLDER, REPLACED_FOLDER, OutputAttempt
from finetune_trainer.output.files import Digest, list_names, matches_digest, read_if_present
from finetune_trainer.output.log_files import LOGS_FOLDER
from finetune_trainer.output.predictions import PREDICTIONS_NAME, Choice, Prediction, predictions_file
from finetune_trainer.output.samples import SAMPLES_NAME, holds_samples

_RECORD = "run.json"
_REPORT = "report.html"
_ARRAYS = ("prompts.npz", "reference.npz")
_FOLDERS = ("model", "merged", "base", "checkpoints", "unverified", LOGS_FOLDER)
RUN_FILES = (_RECORD, "metrics.jsonl", _REPORT, PREDICTIONS_NAME, SAMPLES_NAME, *_ARRAYS)
OWN_NAMES = frozenset({*RUN_FILES, *_FOLDERS, "tensorboard", "wandb", REPLACED_FOLDER, WORK_FOLDER, ATTEMPTS_FOLDER})
"""The names of everything that the trainer creates at the top level of an output."""


def refuse_links_out(output: UPath, names: Collection[str] = OWN_NAMES) -> None:
    """Refuses symlinks that lead out of the output.

    The trainer writes none, and following one would expose the files of whoever reads or resumes the output.
    """
    if link := link_leading_out(output, names):
        problem = f"{link!r} in {output} is a link that leads out of that output"
        message = f"{problem}; delete the link, or replace it with a copy of its target"
        raise JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")


def is_report(content: bytes) -> bool:
    """Whether it is a page that the trainer or `finetune report` wrote, in any version."""
    return content.lstrip().startswith(b"<!doctype html>") and b": fine-tuning report</title>" in content


def is_foreign(file: UPath) -> bool:
    """Tells whether the content of one of the `RUN_FILES` shows that no trainer wrote it."""
    if file.name in _ARRAYS:
        return not _holds_our_arrays(file)
    if file.name == PREDICTIONS_NAME:
        return not _holds_our_predictions(file)
    if file.name == SAMPLES_NAME:
        return not (_run_has_sampled(file.parent) and holds_samples(file))
    return file.name == _REPORT and not _holds_a_report(file)


def back_up_foreign_files(attempt: OutputAttempt, *, writes_samples: bool) -> None:
    """Moves to replaced/ whatever this attempt would overwrite although no trainer wrote it for this output."""
    output = attempt.output
    names = [name for name in _ARRAYS if (output / name).exists() and not _holds_our_arrays(output / name)]
    if (output / _REPORT).exists() and not ((output / _RECORD).exists() and _holds_a_report(output / _REPORT)):
        names.append(_REPORT)
    if writes_samples and (output / SAMPLES_NAME).exists() and not _run_has_sampled(output):
        names.append(SAMPLES_NAME)
    own_logs = f"attempt-{attempt.number}-node-"
    names += [f"{LOGS_FOLDER}/{name}" for name in list_names(output / LOGS_FOLDER) if name.startswith(own_logs)]
    if is_local(output):
        names += [name for name in _FOLDERS if (output / name).is_file()]
    for name in names:
        attempt.back_up(name)


def publish_report(attempt: OutputAttempt, page: bytes) -> None:
    """Publishes report.html, first backing up any file of that name that a user has put there during the run."""
    file = attempt.output / _REPORT
    if file.exists() and not _holds_a_report(file):
        attempt.back_up(_REPORT)
    attempt.publish(file, page)


def publish_predictions(attempt: OutputAttempt, predictions: Sequence[Prediction | Choice]) -> None:
    """Publishes predictions.jsonl, first backing up a user's file of that name.

    That is done only now, and not when the attempt starts, because many jobs never write the file.
    """
    file, content = attempt.output / PREDICTIONS_NAME, predictions_file(predictions)
    if file.exists() and not (file.is_file() and file.read_bytes() == content) and not _holds_our_predictions(file):
        attempt.back_up(PREDICTIONS_NAME)
    attempt.publish(file, content)


def _holds_our_predictions(file: UPath) -> bool:
    """Whether the file is the one that run.json describes, and so neither another run's nor one that was edited."""
    try:
        recorded = json.loads(read_if_present(file.parent / _RECORD) or b"{}")["answers"]["predictions"]
        return file.is_file() and matches_digest(file, Digest.model_validate(recorded))
    except (KeyError, TypeError, ValueError):
        return False


def _run_has_sampled(output: UPath) -> bool:
    """Whether the run in run.json samples answers. If not, samples.jsonl is a user's, perhaps from another run."""
    try:
        return bool(json.loads(read_if_present(output / _RECORD) or b"{}")["runtime"]["sampler"])
    except (KeyError, TypeError, ValueError):
        return False


def _holds_a_report(file: UPath) -> bool:
    return file.is_file() and is_report(file.read_bytes())


def _holds_our_arrays(file: UPath) -> bool:
    content = io.BytesIO((read_if_present(file) if file.is_file() else None) or b"")
    try:
        return "formatVersion.npy" in zipfile.ZipFile(content).namelist()
    except zipfile.BadZipFile:
        return False
