"""Measures the free space on the output's volume, with which the plan compares the checkpoints and the export.

A claim's stated capacity cannot serve for that: NFS, EFS and host paths ignore it, and other files use up part of it.
"""

import shutil
from pathlib import Path

from upath import UPath

from finetune_api.facts import Facts, OutputFacts
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.output.checkpoints.catalog import committed_checkpoints, list_checkpoints
from finetune_trainer.output.record import RunRecord

_LARGEST_JSON_NUMBER = 2**53
"""The cap on free bytes. An elastic file system such as EFS reports 8 EiB, which the operator would reject."""


def with_output_space(facts: Facts, output: UPath, record: RunRecord | None) -> Facts:
    """Returns the facts with the output's free and used space added. `record` describes the run already there."""
    if not is_local(output):
        return facts
    with named_storage_errors("spec.output.uri"):
        usage, whole = shutil.disk_usage(output.path), committed_checkpoints(output)
        folders = (Path(output.path, checkpoint.path) for checkpoint in list_checkpoints(output))
        used = sum(file.lstat().st_size for folder in folders for file in folder.glob("*"))
    # Some FUSE drivers report no size at all. A run that is already exported only rewrites missing files, so its space
    # is not checked.
    if usage.total == 0 or (record and record.export and whole):
        return facts
    space = OutputFacts(
        free_bytes=min(usage.free, _LARGEST_JSON_NUMBER),
        checkpoints=len(whole),
        checkpoint_bytes=used,
        steps_left=max(0, record.total_steps - whole[0].step) if record and whole else None,
    )
    return facts.model_copy(update={"output": space})
