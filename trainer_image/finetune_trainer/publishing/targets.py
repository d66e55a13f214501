"""Checks an address before training, and publishes a finished result to it."""

from typing import Protocol

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.images import is_image
from finetune_api.publishing import Published, valid_target
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.output.record import RunRecord, read_record
from finetune_trainer.publishing.hub_target import HubTarget
from finetune_trainer.publishing.result import OUTPUT_FIELD, PUBLISH_FIELD, Result, open_result


class Target(Protocol):
    def check(self, finished: RunRecord | None, *, overwrite: bool) -> None: ...

    def publish(self, result: Result, *, overwrite: bool) -> Published: ...


def check_target(target: str, *, overwrite: bool, output: UPath | None = None) -> None:
    """Tries the right to push, and refuses a target that holds something else unless `overwrite` is set.

    If `output` holds a finished run, then that run's own result may be at the target already.
    """
    with named_storage_errors(OUTPUT_FIELD):
        record = read_record(output) if output else None
    _open(target).check(record if record and record.export else None, overwrite=overwrite)


def publish(output: UPath, target: str, *, overwrite: bool, if_worse: bool) -> Published:
    """Sends the output's model to the target. If the target holds that model already, nothing is changed."""
    with named_storage_errors(OUTPUT_FIELD):
        return _open(target).publish(open_result(output, if_worse=if_worse), overwrite=overwrite)


def _open(target: str) -> Target:
    try:
        valid_target(target)
    except ValueError as error:
        raise JobError(Reason.INVALID_SPEC, str(error), PUBLISH_FIELD) from error
    if not is_image(target):
        return HubTarget(target)
    from finetune_trainer.publishing.image_target import ImageTarget  # Most jobs need not import oras.

    return ImageTarget(target)
