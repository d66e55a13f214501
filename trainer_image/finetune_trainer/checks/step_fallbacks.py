"""Acts on the step check's result: the job trains as planned, falls back to a plainer path, or is refused."""

import logging
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import first_failure, persistent_failure
from finetune_trainer.checks.step import StepCheck
from finetune_trainer.kernels.attention.segmentwise import eager
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.patches import recurrent_kernels

logger = logging.getLogger(__name__)

MakeCheck = Callable[[BuildSettings], StepCheck]


class _Path(NamedTuple):
    fuse: bool
    recurrent_kernels: bool


def verify_step(
    make_check: MakeCheck, settings: BuildSettings, *, has_recurrent_kernels: bool
) -> tuple[BuildSettings, list[str]]:
    """Collective. Returns the settings to train with, and notes on what was left out or could not be checked.

    A half-precision job first takes the step in fp32 on the plainest path. The fp32 tolerance is a fortieth of bf16's,
    so it exposes much smaller faults in loading, sharding, routing or accumulation.
    """
    if settings.plan.precision == "fp8":
        # FP8's tolerance would hide a fault of a fused layer, so the path is chosen in bf16.
        in_bf16 = replace(settings, plan=settings.plan.model_copy(update={"precision": "bf16"}))
        in_bf16, bf16_notes = verify_step(make_check, in_bf16, has_recurrent_kernels=has_recurrent_kernels)
        settings = replace(settings, fuse=in_bf16.fuse)
        _, fp8_notes = _first_passing_path(make_check, settings, [_Path(settings.fuse, recurrent_kernels=True)])
        return settings, bf16_notes + fp8_notes
    plainest = _Path(fuse=False, recurrent_kernels=False)
    notes: list[str] = []
    if settings.plan.precision != "fp32":
        with torch.backends.cudnn.flags(enabled=False):  # In a half-precision job, cuDNN may round fp32 to TF32.
            _, notes = _first_passing_path(make_check, _in_fp32(settings), [plainest])
    paths = [_Path(fuse, recurrent_kernels=True) for fuse in (True, False)]
    if has_recurrent_kernels:
        paths += [_Path(fuse=True, recurrent_kernels=False), plainest]
    path, own_notes = _first_passing_path(make_check, settings, paths)
    if not path.recurrent_kernels:
        recurrent_kernels.switch_off()
    return replace(settings, fuse=path.fuse), notes + own_notes


def _in_fp32(settings: BuildSettings) -> BuildSettings:
    """Returns settings for the fp32 step, with eager attention and without torch.compile.

    Flash attention does not support fp32, and compiling the blocks once more would only cost time.
    """
    return replace(
        settings,
        runtime=settings.runtime.model_copy(update={"compile": False}),
        plan=settings.plan.model_copy(update={"precision": "fp32"}),
        attention=settings.attention if settings.kernel else "eager",
        kernel=eager if settings.kernel else None,
    )


def _first_passing_path(make_check: MakeCheck, settings: BuildSettings, paths: list[_Path]) -> tuple[_Path, list[str]]:
    check, world, precision = make_check(settings), settings.mesh.world, settings.plan.precision

    def stock_failure(*, condition_config: bool) -> str | None:
        save = partial(check.save_miniature, condition_config=condition_config)
        return persistent_failure(save, world) or persistent_failure(check.prepare_stock_reference, world)

    # A model that rejects the conditioned config is still checked on its plain miniature, though less precisely.
    if cause := stock_failure(condition_config=True) and stock_failure(condition_config=False):
        return paths[0], [f"No step in {precision} was checked, as stock transformers cannot take one: {cause}."]
    unchecked: list[str] = []

    def run(path: _Path) -> None:
        with nullcontext() if path.recurrent_kernels else recurrent_kernels.switched_off():
            unchecked[:] = check.run(fuse=path.fuse)

    failures = []
    for path in paths:
        if failure := first_failure(partial(run, path), world):
            failures.append(failure)
        else:
            return path, _fallback_notes(path, failures) + _unchecked_notes(unchecked, precision)
    advice = "Run `finetune doctor` on this node"
    if precision != "fp32":
        advice += f"; if it passes, set runtime.precision to {'bf16' if precision == 'fp8' else 'fp32'}"
    if settings.plan.expert_parallel > 1:
        advice += ". This job divides its experts among ranks, which runtime.expertParallel: 1 turns off"
    problem = f"A step of this model's miniature in {precision} differs from stock transformers': {failures[-1]}"
    field = None if precision == "fp32" else "spec.runtime.precision"
    raise JobError(Reason.KERNEL_CHECK_FAILED, f"{problem}. {advice}.", field)


def _fallback_notes(path: _Path, failures: list[str]) -> list[str]:
    if not failures:
        return []
    left_out = [] if path.fuse else ["fused layers"]
    if not path.recurrent_kernels:
        left_out.append("the Mamba, convolution and linear-attention kernels")
    return [f"Training without {' and '.join(left_out)}: with them, {failures[-1]}."]


def _unchecked_notes(names: list[str], precision: str) -> list[str]:
    """Returns a short note that names each kind of unchecked tensor once, without the miniature's layer numbers."""
    if not names:
        return []
    logger.info("Unchecked in %s: %s", precision, ", ".join(names))
    kinds = dict.fromkeys(re.sub(r"^the gradient of (.*?\.\d+\.)?|\.default|\.weight$", "", name) for name in names)
    return [
        f"Unchecked in {precision}, as rounding in stock transformers is as large: the gradients of {', '.join(kinds)}."
    ]
