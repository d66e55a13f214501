"""Implements `finetune export`."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.output.origins import BaseNotFound, find_checkpoint
from finetune_trainer.preparation.checkpoint_export import export_checkpoint
from finetune_trainer.preparation.fetching import fetch_start
from finetune_trainer.preparation.start import scratch_assignment

logger = logging.getLogger(__name__)


def export_step(
    uri: str, step: int | None, folder: Path, claims: dict[str, str], *, base_uri: str | None, trust_code: bool
) -> int:
    """Exports a checkpoint. `uri` is an output or one of its checkpoints. Returns the step that was exported."""
    origin = find_checkpoint(ModelSpec(uri=uri, trust_remote_code=trust_code), claims, step)
    if origin.record.facts.model.remote_code and not trust_code:
        raise JobError(Reason.FORBIDDEN, "the run used the model's own code; pass --trust-remote-code to run it here")
    logger.info("Exporting step %d of %s", origin.checkpoint.step, origin.record.name)
    with tempfile.TemporaryDirectory(prefix="work-", dir=folder.parent) as scratch:
        origin = replace(origin, moved_base_uri=base_uri)
        try:
            export_checkpoint(origin, scratch_assignment(origin.spec, Path(scratch), claims), folder, fetch_start)
        except BaseNotFound as error:
            raise JobError(error.reason, f"{error.message}, or pass its address as --base") from error
    return origin.checkpoint.step
