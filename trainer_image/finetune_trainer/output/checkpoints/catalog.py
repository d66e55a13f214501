"""Names and lists the checkpoints in an output, reads their manifests, and prunes old ones."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from upath import UPath

from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.paths import ConfinedPath
from finetune_api.printable import printable
from finetune_api.progress import CheckpointReport
from finetune_api.reasons import Reason
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.files import Digest, list_names, read_if_present, remove_folder

FORMAT_VERSION = 2
MANIFEST_NAME = "manifest.json"
CHECKPOINTS_FOLDER = "checkpoints"
_NAME = re.compile(r"step-(\d{8,})-attempt-([1-9]\d*)")
_OWN_FILE = re.compile(
    r"shard-\d+\.safetensors|shards\.json|metrics\.jsonl|export\.json"
    r"|__\d+_\d+\.distcp|\.metadata(\.tmp)?"  # These are of format 1.
)


class CheckpointManifest(ApiModel):
    format_version: int = FORMAT_VERSION
    step: int
    scaler: dict[str, float | int]
    files: dict[ConfinedPath, Digest]


@dataclass(frozen=True, order=True)
class Checkpoint:
    """A checkpoint's identity. It sorts by step first, as a copied output of format 1 may restart its attempts at 1."""

    step: int
    attempt: int

    @property
    def path(self) -> str:
        return f"{CHECKPOINTS_FOLDER}/step-{self.step:08d}-attempt-{self.attempt}"

    @classmethod
    def named(cls, name: str) -> "Checkpoint | None":
        match = _NAME.fullmatch(name)
        return cls(step=int(match[1]), attempt=int(match[2])) if match else None

    def report(self) -> CheckpointReport:
        return CheckpointReport(step=self.step, path=self.path)


def is_checkpoint_file(name: str) -> bool:
    """Returns whether the trainer uses this file name in a checkpoint of any format."""
    return bool(_OWN_FILE.fullmatch(name))


def list_checkpoints(output: UPath) -> list[Checkpoint]:
    """Returns all checkpoints, complete or not, newest first."""
    return sorted(filter(None, map(Checkpoint.named, list_names(output / CHECKPOINTS_FOLDER))), reverse=True)


def read_manifest(output: UPath, checkpoint: Checkpoint) -> CheckpointManifest | None:
    """Returns None if the manifest is missing or was only partly written."""
    try:
        fields: Any = json.loads(read_if_present(output / checkpoint.path / MANIFEST_NAME) or b"")
    except ValueError:
        return None
    version = fields.get("formatVersion") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        message = (
            f"{checkpoint.path} has format {version}, and this trainer reads up to format {FORMAT_VERSION}; "
            "use the trainer that wrote it, or another output"
        )
        raise JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
    try:
        manifest = CheckpointManifest.model_validate(fields)
    except ValidationError as error:
        # An interrupted write cannot produce an unsafe file name. Skipping the checkpoint would let the next save
        # delete it.
        if any(entry["loc"][-1:] == ("[key]",) for entry in error.errors()):
            raise malformed_checkpoint(output / checkpoint.path / MANIFEST_NAME, error) from error
        return None
    return manifest if manifest.step == checkpoint.step else None


def malformed_checkpoint(file: UPath, problem: str | Exception) -> JobError:
    """Returns the error for a file of a committed checkpoint that must not be used, whatever its hash says."""
    if isinstance(problem, ValidationError):
        problem = problem.errors()[0]["msg"].removeprefix("Value error, ")
    cause = printable(f"{file.parent.name}/{file.name} is malformed: {problem}")
    return JobError(Reason.OUTPUT_CONFLICT, f"{cause}; copy that checkpoint again, or delete it to use an older one")


def committed_checkpoints(output: UPath) -> list[Checkpoint]:
    """Returns the checkpoints that were committed, newest first."""
    return [checkpoint for checkpoint in list_checkpoints(output) if read_manifest(output, checkpoint)]


def commit(attempt: OutputAttempt, checkpoint: Checkpoint, manifest: CheckpointManifest) -> None:
    attempt.publish(attempt.output / checkpoint.path / MANIFEST_NAME, manifest.model_dump_json(indent=1).encode())


def prune(attempt: OutputAttempt, keep: int, corrupt: Collection[Checkpoint], best_step: int | None = None) -> None:
    """Keep the newest complete checkpoints and the best. Call it only after a commit, when none is being written."""
    checkpoints = list_checkpoints(attempt.output)
    if any(checkpoint.attempt > attempt.number for checkpoint in checkpoints):
        return  # A newer attempt does the pruning now, and may be resuming from one of the older ones.
    kept = 0
    for checkpoint in checkpoints:
        is_wanted = kept < keep or checkpoint.step == best_step
        if is_wanted and checkpoint not in corrupt and read_manifest(attempt.output, checkpoint):
            kept += 1
        else:
            _remove(attempt.output / checkpoint.path)


def remove_unfinished(attempt: OutputAttempt) -> None:
    """Remove what an interrupted save of this attempt left behind. On a full disk, this frees the space again."""
    for checkpoint in list_checkpoints(attempt.output):
        if checkpoint.attempt == attempt.number and not read_manifest(attempt.output, checkpoint):
            _remove(attempt.output / checkpoint.path)


def _remove(folder: UPath) -> None:
    """Deletes a checkpoint, but keeps any files that a user has put there, such as a model converted from it."""
    (folder / MANIFEST_NAME).unlink(missing_ok=True)
    names = list_names(folder)
    own_names = list(filter(is_checkpoint_file, names))
    if own_names == names:
        remove_folder(folder)
        return
    for name in own_names:
        (folder / name).unlink(missing_ok=True)
