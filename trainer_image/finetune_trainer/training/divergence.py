"""Tells the user how to restart a run whose loss is no longer finite."""

from collections.abc import Sequence

from upath import UPath

from finetune_api.errors import JobError
from finetune_trainer.output.checkpoints.catalog import committed_checkpoints
from finetune_trainer.output.metrics import StepMetrics
from finetune_trainer.training.engine import LEARNING_RATE_FIELD


def add_restart_advice(error: JobError, uri: str, output: UPath, history: Sequence[StepMetrics]) -> JobError:
    """Names the last good checkpoint. Another learning rate makes a new run, which needs a new output."""
    if error.field != LEARNING_RATE_FIELD:
        return error
    message = f"{error.message} That is a new run, so change output.uri too."
    for checkpoint in committed_checkpoints(output):
        # A step's loss is taken before its update, so the next step's loss judges the checkpoint's weights.
        if checkpoint.step < len(history) and history[checkpoint.step].loss < history[0].loss:
            message += f" To keep the steps before it diverged, set model.uri to {uri.rstrip('/')}/{checkpoint.path}."
            break
    return JobError(error.reason, message, error.field)
