"""Chooses the fastest attention kernel that passes its check on every rank."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch

from finetune_api.errors import JobError
from finetune_api.kernels import KERNELS, AttentionNeeds, obstacle, ranking
from finetune_api.plan import Plan
from finetune_api.process import prepare_process
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import CheckFailed, first_failure, under_test
from finetune_trainer.base.devices import DTYPES, gpu_architecture_of
from finetune_trainer.base.mesh import Axis
from finetune_trainer.checks.kernel import KernelCheck
from finetune_trainer.kernels.attention import segmentwise, varlen
from finetune_trainer.kernels.attention.interface import AttentionKernel

TORCH_VARLEN = "torch_varlen"
ADAPTERS: dict[str, AttentionKernel] = {
    "flash_attention_4": varlen.flash_4,
    "flash_attention_3": varlen.flash_3,
    "flash_attention_2": varlen.flash_2,
    TORCH_VARLEN: varlen.torch_varlen,
    "sdpa": segmentwise.sdpa,
    "eager": segmentwise.eager,
}
_PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class KernelChoice:
    name: str
    kernel: AttentionKernel
    notes: list[str]


def choose_kernel(plan: Plan, check: KernelCheck, ranks: Axis, *, explicit: bool) -> KernelChoice:
    """Returns the plan's kernel if it passes, or else, unless `explicit`, the next slower one that does.

    torch's varlen kernel is tried before `sdpa` wherever it supports the model.
    """
    ranked = ranking(gpu_architecture_of(check.device))
    slower = ranked[ranked.index(plan.attention) + 1 :] if plan.attention in ranked else ranked
    candidates: list[str] = [plan.attention] if explicit else [plan.attention, *slower]
    if "sdpa" in candidates and not limitation(TORCH_VARLEN, check):
        candidates.insert(candidates.index("sdpa"), TORCH_VARLEN)
    notes: list[str] = []
    for name in candidates:
        failure = first_failure(partial(check_kernel, name, check), ranks)
        if failure is None:
            return KernelChoice(name, ADAPTERS[name], notes)
        notes.append(f"{name} failed the start-up check: {failure}.")
    advice = (
        "Set runtime.attention to auto, or name another kernel." if explicit else "Run `finetune doctor` on this node."
    )
    raise JobError(Reason.KERNEL_CHECK_FAILED, f"{notes[-1]} {advice}", "spec.runtime.attention")


def limitation(name: str, check: KernelCheck) -> str | None:
    """Returns why the kernel is known not to support this check, or None. It does not run the kernel."""
    gpu_architecture = gpu_architecture_of(check.device)
    for variant in check.variants:
        needs = AttentionNeeds(
            _PRECISIONS[check.dtype], variant.head_size, check.dropout, variant.softcap, variant.sinks, variant.windowed
        )
        if lacking := obstacle(name, gpu_architecture, needs):
            return f"it {lacking}"
    return None


def is_installed(name: str) -> bool:
    module = varlen.MODULES.get(name)
    with under_test():  # Looking for a submodule imports its package, whose binary may not suit this torch.
        return module is None or bool(find_spec(module.partition(".")[0]) and find_spec(module))


def check_kernel(name: str, check: KernelCheck) -> None:
    """Raises CheckFailed if the kernel is unsupported, not installed or wrong."""
    if reason := limitation(name, check):
        raise CheckFailed(reason)
    if check.device.type == "cpu" or not KERNELS[name].flash:
        check.run(ADAPTERS[name])
    elif is_installed(name):
        run_in_own_process(check, ADAPTERS[name])
    else:
        raise CheckFailed("it is not installed")


def run_in_own_process(check: KernelCheck, kernel: AttentionKernel) -> None:
    """Runs the check in a subprocess, so that a faulty kernel cannot take the rank down.

    After an illegal memory access a process cannot use its GPU again, and flash-attn 3 exits on any CUDA error.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process) as pool:
        try:
            could_run = pool.submit(_run_on_device, check, kernel).result()
        except BrokenProcessPool as error:
            raise CheckFailed("it crashed the process that tried it; see the log") from error
    if not could_run:
        check.run(kernel)


def _run_on_device(check: KernelCheck, kernel: AttentionKernel) -> bool:
    """Runs the check. Returns False instead if the GPU is in exclusive-process mode and admits only the rank."""
    if check.device.type != "cpu":
        try:
            torch.cuda.set_device(check.device)
            torch.empty(1, device=check.device)
        except RuntimeError as error:
            if "busy or unavailable" in str(error):
                return False
            raise
    check.run(kernel)
    return True
