"""What each attention kernel supports. The planner and the trainer's fallbacks both use this table.

An architecture is "sm_90", "gfx942" and so on, CPU, or None for a GPU that could not be identified.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from finetune_api.facts import ModelFacts
from finetune_api.spec.hardware import Attention, Precision

CPU = "cpu"
ROCM_FLASH_ARCHITECTURES = frozenset(
    {"gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201"}
)
_MAX_FLASH_HEAD_SIZE = 256


@dataclass(frozen=True)
class AttentionNeeds:
    """The features that a model needs from an attention kernel."""

    precision: Precision
    head_size: int
    dropout: bool = False
    softcap: bool = False
    sinks: bool = False
    window: bool = False

    @classmethod
    def of(cls, model: ModelFacts, precision: Precision) -> Self:
        window = bool(model.sliding_window)
        return cls(precision, model.head_size, model.attention_dropout, model.softcap, model.sinks, window)


def cuda_capability(architecture: str | None) -> int:
    """Returns the compute capability, such as 90 for sm_90, or 0 for anything but an NVIDIA GPU.

    AMD's MI300 also reports capability 9, and must not be mistaken for Hopper.
    """
    return int(architecture[3:]) if architecture and architecture.startswith("sm_") else 0


def has_bf16(architecture: str) -> bool:
    if architecture.startswith("gfx"):
        return architecture == "gfx908" or architecture in ROCM_FLASH_ARCHITECTURES
    return architecture == CPU or cuda_capability(architecture) >= 80


def has_fp8(architecture: str) -> bool:
    """Returns whether torch has FP8 matmuls with a scale for each row on this GPU."""
    return cuda_capability(architecture) >= 89 or architecture in ("gfx942", "gfx950")


def _runs_flash_2(architecture: str) -> bool:
    return cuda_capability(architecture) >= 80 or architecture in ROCM_FLASH_ARCHITECTURES


def _flash_2_unsupported(architecture: str | None, needs: AttentionNeeds) -> str | None:
    if needs.softcap and architecture in ROCM_FLASH_ARCHITECTURES:
        return "softcap on ROCm"  # The Composable Kernel back end accepts the argument and ignores it.
    if needs.softcap and needs.dropout:
        return "softcap together with attention dropout"
    if needs.dropout and needs.head_size > 192 and cuda_capability(architecture) in (86, 89, 120):
        return f"attention dropout at head size {needs.head_size} on {architecture}"
    return None


def _flash_4_unsupported(architecture: str | None, needs: AttentionNeeds) -> str | None:
    generation = cuda_capability(architecture) // 10
    if needs.sinks and generation == 12:
        return f"attention sinks on {architecture}"
    if needs.head_size > 128 and generation >= 10:
        if needs.head_size != 256 or generation == 12:
            return f"head size {needs.head_size} on {architecture}"
        if needs.softcap or needs.sinks:
            return f"softcap or sinks at head size 256 on {architecture}"
        if needs.window:
            return f"a sliding window at head size 256 on {architecture}"
    return None


@dataclass(frozen=True)
class Kernel:
    hardware: str
    runs_on: Callable[[str], bool]
    flash: bool = True
    """Whether it has FlashAttention's limits: 16-bit inputs only, and a head size of at most 256."""
    head_multiple: int = 1
    dropout: bool = False
    softcap: bool = False
    sinks: bool = False
    unsupported_case: Callable[[str | None, AttentionNeeds], str | None] = lambda *_: None


KERNELS: dict[str, Kernel] = {
    "flash_attention_4": Kernel(
        "an NVIDIA Hopper or Blackwell GPU",
        lambda architecture: 90 <= cuda_capability(architecture) < 130,
        head_multiple=8,
        softcap=True,
        sinks=True,
        unsupported_case=_flash_4_unsupported,
    ),
    "flash_attention_3": Kernel(
        "an NVIDIA Hopper GPU", lambda architecture: cuda_capability(architecture) == 90, head_multiple=8, softcap=True
    ),
    "flash_attention_2": Kernel(
        "an NVIDIA Ampere, AMD MI200 or RDNA 3 GPU, or newer",
        _runs_flash_2,
        dropout=True,
        softcap=True,
        unsupported_case=_flash_2_unsupported,
    ),
    # The spec cannot name torch's own varlen kernel, but the trainer may use it where the plan says sdpa.
    "torch_varlen": Kernel("an NVIDIA Ampere, AMD MI200 or RDNA 3 GPU, or newer", _runs_flash_2, head_multiple=8),
    "sdpa": Kernel("any device", lambda _: True, flash=False, dropout=True),
    "eager": Kernel("any device", lambda _: True, flash=False, dropout=True, softcap=True, sinks=True),
}


def obstacle(name: str, architecture: str | None, needs: AttentionNeeds) -> str | None:
    """Returns why the kernel cannot be used, as a clause that follows its name, or None if it can.

    An unidentified GPU rules out no kernel.
    """
    kernel = KERNELS[name]
    if architecture is not None and not kernel.runs_on(architecture):
        return f"needs {kernel.hardware}"
    if kernel.flash and needs.precision == "fp32":
        return "needs bf16 or fp16"
    if kernel.flash and (needs.head_size > _MAX_FLASH_HEAD_SIZE or needs.head_size % kernel.head_multiple):
        return f"does not support head size {needs.head_size}"
    features = (
        ("attention dropout", needs.dropout, kernel.dropout),
        ("softcap", needs.softcap, kernel.softcap),
        ("attention sinks", needs.sinks, kernel.sinks),
    )
    for feature, needed, present in features:
        if needed and not present:
            return f"does not support {feature}"
    lacking = kernel.unsupported_case(architecture, needs)
    return f"does not support {lacking}" if lacking else None


def ranking(architecture: str | None) -> list[Attention]:
    """Returns the kernels for this hardware in the order that `auto` tries them, regardless of the model."""
    if architecture is None:
        return ["sdpa", "eager"]
    order: list[Attention] = ["flash_attention_3", "flash_attention_2", "flash_attention_4", "sdpa", "eager"]
    if cuda_capability(architecture) // 10 in (10, 11):
        order = ["flash_attention_4", "flash_attention_2", "sdpa", "eager"]
    return [name for name in order if KERNELS[name].runs_on(architecture)]


def candidates(architecture: str | None, needs: AttentionNeeds) -> list[Attention]:
    """Returns the usable kernels, best first. The list is never empty, because eager attention always works."""
    return [name for name in ranking(architecture) if obstacle(name, architecture, needs) is None]
