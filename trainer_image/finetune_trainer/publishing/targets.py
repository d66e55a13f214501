"""Checks an address before training, and publishes a finished result to it."""

from upath import UPath

from finetune_api.publishing import Published


def check_target(target: str, *, overwrite: bool, output: UPath | None = None) -> None:
    """Tries the right to push, and refuses a target that holds something else unless `overwrite` is set.

    If `output` holds a finished run, then that run's own result may be at the target already.
    """
    raise NotImplementedError


def publish(output: UPath, target: str, *, overwrite: bool, if_worse: bool) -> Published:
    """Sends the output's model to the target. If the target holds that model already, nothing is changed."""
    raise NotImplementedError
