"""Heartbeats from the forward and backward passes. The watchdog has no earlier step to judge the first one by."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_parameter_registration_hook
from torch.utils._pytree import tree_leaves

from finetune_trainer.base.liveness import report_alive
from finetune_trainer.model.blocks import outermost
from finetune_trainer.model.build import ModelBuild


def send_heartbeats(build: ModelBuild) -> None:
    build.fsdp_root.register_forward_pre_hook(lambda *_: report_alive())
    if build.settings.mesh.device.type == "cpu":  # On a CPU, a single micro-batch can take longer than the stall limit.
        for block in outermost(build.blocks):
            block.register_forward_hook(_report_in_both_passes)


@contextmanager
def heartbeats_from_all_modules() -> Iterator[None]:
    """Reports each weight that is loaded and each layer that runs, in models that the trainer has not built itself."""
    with (
        register_module_parameter_registration_hook(lambda *_: report_alive()),
        register_module_forward_hook(lambda *_: report_alive()),
    ):
        yield


def _report_in_both_passes(block: nn.Module, inputs: object, output: Any) -> None:
    report_alive()
    hidden = tree_leaves(output)[0]
    if getattr(hidden, "requires_grad", False):
        hidden.register_hook(lambda _: report_alive())
