"""Applies the stand-in's changes to each module as it is imported, so a process that needs no torch imports none."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType

_PATCHES = {
    "torch": "cuda_standin.values:install",
    "flash_attn.cute.interface": "cuda_standin.flash_attn_4:patch_interface",
    "finetune_trainer.kernels.layers.compiled": "cuda_standin.trainer:compute_row_kernels",
    "finetune_trainer.kernels.layers.fusion": "cuda_standin.trainer:adapt_fusion_checks",
    "finetune_trainer.checks.kernel": "cuda_standin.trainer:shorten_attention_check",
    "finetune_trainer.doctor.jobs": "cuda_standin.trainer:shorten_speed_job",
    "finetune_cli.local_gpus": "cuda_standin.trainer:pretend_device_file",
}
# flash-linear-attention launches Triton kernels of its own, whose values nothing here computes.
_HIDDEN = ("fla",)


def install() -> None:
    for name in _HIDDEN:
        sys.modules[name] = None  # type: ignore[assignment]
    sys.meta_path.insert(0, _PatchingFinder())


class _PatchingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            import_module("torch")  # Its patch imports modules of this package, which must not be half imported then.
            resolve_name(_PATCHES[name])(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
