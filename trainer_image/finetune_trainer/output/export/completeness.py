"""Checks whether the exported files in run.json are intact, and whether a checkpoint can recreate them."""

from functools import cache

from upath import UPath

from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.entries import stamp_of
from finetune_trainer.output.checkpoints.catalog import list_checkpoints, read_manifest
from finetune_trainer.output.export.folder import CARD
from finetune_trainer.output.files import Digest, matches_digest


def export_folders(spec: FineTuneJobSpec) -> list[str]:
    """Returns the export's folders in publishing order. merged/ comes first, so that it exists whenever model/ does."""
    if spec.training.only_evaluates:
        return []
    return ["merged", "model"] if spec.lora and spec.output.merged else ["model"]


def unfinished_folders(output: UPath, export: dict[str, Digest], spec: FineTuneJobSpec) -> dict[str, str]:
    """Returns the folders that still have to be exported, each with what is wrong with it."""
    problems = {}
    for folder in export_folders(spec):
        paths = [path for path in export if path.startswith(f"{folder}/")]
        if not paths:
            problems[folder] = f"{folder}/ has not been exported"
        elif path := next((path for path in paths if not _is_intact(output / path, export[path])), None):
            problems[folder] = f"{path} is missing or has changed"
    return problems


def has_intact_checkpoint(output: UPath, step: int) -> bool:
    for checkpoint in list_checkpoints(output):
        manifest = read_manifest(output, checkpoint) if checkpoint.step == step else None
        if manifest and all(_is_intact(output / checkpoint.path / name, own) for name, own in manifest.files.items()):
            return True
    return False


def _is_intact(file: UPath, digest: Digest) -> bool:
    if not file.is_file():
        return False
    return file.name == CARD or _matches(file, digest, stamp_of(file))


@cache
def _matches(file: UPath, digest: Digest, stamp: str) -> bool:
    """Checks a file's hash. Startup asks several times, so the result is cached until the file's stamp changes."""
    return matches_digest(file, digest)
