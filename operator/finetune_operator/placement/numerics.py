"""Chooses the precision and the attention kernel for one kind of device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from finetune_api import kernels
from finetune_api.errors import JobError
from finetune_api.facts import ModelFacts
from finetune_api.kernels import AttentionNeeds
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import Attention, Precision, RuntimeSpec
from finetune_operator.placement.labels import Gpu

_NVIDIA_ONLY = ("flash_attention_3", "flash_attention_4")


@dataclass(frozen=True)
class Numerics:
    attention: Attention
    precision: Precision
    reasons: tuple[str, ...]
    fp8: bool
    """Whether the large linear layers train in FP8. `precision` is then bf16."""


def choose_numerics(
    runtime: RuntimeSpec, model: ModelFacts | None, gpu: Gpu | None, teacher: ModelFacts | None = None
) -> Numerics:
    """Chooses the precision, and an attention kernel for both models. Without `model`, only the hardware counts.

    Raises JobError if the spec names one that cannot run.
    """
    architecture = gpu.architecture if gpu else kernels.CPU
    precision, why_precision = _precision(runtime, architecture)
    needs = AttentionNeeds.of(model, precision) if model else AttentionNeeds(precision, head_size=128)
    # The teacher is never in training mode, so its dropout is off.
    teacher_needs = replace(AttentionNeeds.of(teacher, precision), dropout=False) if teacher else None

    def obstacle_to(kernel: Attention) -> str | None:
        for_teacher = kernels.obstacle(kernel, architecture, teacher_needs) if teacher_needs else None
        return kernels.obstacle(kernel, architecture, needs) or (for_teacher and f"{for_teacher} in the teacher")

    best = next(kernel for kernel in kernels.ranking(architecture) if not obstacle_to(kernel))
    fp8 = runtime.precision == "fp8"
    if runtime.attention == "auto":
        return Numerics(best, precision, (_why_best(best, architecture, obstacle_to), why_precision), fp8)
    obstacle = obstacle_to(runtime.attention)
    if gpu and gpu.vendor == "amd" and runtime.attention in _NVIDIA_ONLY:
        obstacle = f"needs {kernels.KERNELS[runtime.attention].hardware}"
    if obstacle:
        message = f"{runtime.attention} {obstacle}; use {best} or auto"
        raise JobError(Reason.ATTENTION_UNSUPPORTED, message, "spec.runtime.attention")
    why_attention = as_asked(runtime.attention)
    if architecture and best != runtime.attention:
        why_attention += f"; {best} is usually faster on {architecture}"
    return Numerics(runtime.attention, precision, (why_attention, why_precision), fp8)


def as_asked(choice: str) -> str:
    """Returns the plan's reason for a choice that the spec made."""
    return f"{choice}: as asked"


def refuse_impossible_attention(
    runtime: RuntimeSpec, model: ModelFacts | None, vendor: str, teacher: ModelFacts | None
) -> None:
    """Raises JobError for a kernel that no GPU of the vendor could run, so that the job does not wait for one."""
    if vendor == "cpu":
        choose_numerics(runtime, model, None, teacher)
    elif runtime.attention != "auto":
        most_capable = Gpu("amd", "", "gfx942") if vendor == "amd" else Gpu("nvidia", "", "sm_90")
        choose_numerics(runtime, model, most_capable, teacher)


def _precision(runtime: RuntimeSpec, architecture: str | None) -> tuple[Precision, str]:
    if runtime.precision == "bf16" and architecture and not kernels.has_bf16(architecture):
        raise JobError(Reason.INVALID_SPEC, f"{architecture} has no bf16; use fp16 or auto", "spec.runtime.precision")
    if runtime.precision == "fp8":
        if not (architecture and kernels.has_fp8(architecture)):
            lacking = f"{architecture} has no FP8" if architecture else "an unidentified GPU may have no FP8"
            message = f"{lacking}, which needs an NVIDIA Ada or AMD MI300 GPU, or newer; use auto"
            raise JobError(Reason.INVALID_SPEC, message, "spec.runtime.precision")
        return "bf16", f"{as_asked('fp8')}, in large feed-forward layers; attention, experts and evaluation use bf16"
    if runtime.precision != "auto":
        return runtime.precision, as_asked(runtime.precision)
    if architecture == kernels.CPU:
        return "fp32", "fp32: 16-bit arithmetic is slower on most CPUs"
    if architecture is None and runtime.attention.startswith("flash"):
        return "bf16", f"bf16: every GPU that runs {runtime.attention} has it"
    if architecture is None:
        return "fp32", "fp32: safe on an unidentified GPU; set runtime.precision to bf16 if it has that"
    if kernels.has_bf16(architecture):
        return "bf16", f"bf16: {architecture} supports it"
    return "fp16", f"fp16 with loss scaling: {architecture} has no bf16"


def _why_best(best: Attention, architecture: str | None, obstacle_to: Callable[[Attention], str | None]) -> str:
    usual = kernels.ranking(architecture)[0]
    if best != usual:
        return f"{best}: {usual} {obstacle_to(usual)}"
    if architecture is None:
        return f"{best}: runs on any GPU"
    return f"{best}: the fastest kernel for {architecture}"
