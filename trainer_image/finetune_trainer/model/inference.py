"""Runs the training model without gradients, between two steps."""

from collections.abc import Iterator
from contextlib import contextmanager

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.transforms.sharding import defer_communication, release_gathered


@contextmanager
def inference(build: ModelBuild) -> Iterator[None]:
    """Collective. Switches dropout off. Where the plan has room for whole weights, they are gathered only once."""
    root = build.fsdp_root
    defer_communication(root, is_last=True, keep_gathered=build.settings.plan.keep_gathered)
    was_training = root.training
    root.eval()
    try:
        with build.compute_copies.in_use():
            yield
    finally:
        root.train(was_training)
    release_gathered(root)
