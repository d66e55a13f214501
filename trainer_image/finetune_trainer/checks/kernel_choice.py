"""Choosing the fastest attention kernel that proves right on every rank."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import torch

from finetune_api.errors import JobError
from finetune_api.kernels import CPU, AttentionNeeds, obstacle, ranking
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import Attention, Precision
from finetune_trainer.base.comparison import objection_to
from finetune_trainer.checks.kernel import Use, kernel_fault
from finetune_trainer.kernels.attention import segmentwise, varlen
from finetune_trainer.kernels.attention.interface import Kernel

DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ADAPTERS: dict[str, Kernel] = {
    "flash_attention_4": varlen.flash_4,
    "flash_attention_3": varlen.flash_3,
    "flash_attention_2": varlen.flash_2,
    "torch_varlen": varlen.torch_varlen,
    "sdpa": segmentwise.sdpa,
    "eager": segmentwise.eager,
}


@dataclass(frozen=True)
class KernelChoice:
    name: Attention
    kernel: Kernel
    notes: list[str]


@dataclass(frozen=True)
class Demands:
    """What the kernel will be asked to do, and where."""

    uses: Collection[Use]
    dropout: bool
    precision: Precision
    device: torch.device

    def objection(self, adapter: str) -> str | None:
        architecture = architecture_of(self.device)
        for use in self.uses:
            needs = AttentionNeeds(self.precision, use.head_size, self.dropout, use.softcap, use.sinks)
            if lacking := obstacle(adapter, architecture, needs):
                return f"it {lacking}"
            if fault := kernel_fault(ADAPTERS[adapter], use, self.device, DTYPES[self.precision]):
                return fault
        return None


def architecture_of(device: torch.device) -> str:
    if device.type == "cpu":
        return CPU
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # MI300 reports capability 9, like Hopper.
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def choose_kernel(planned: Attention, demands: Demands, *, explicit: bool, torch_flash: bool) -> KernelChoice:
    """`torch_flash` allows torch's varlen kernel, the fast form of `sdpa`."""
    ranked = ranking(architecture_of(demands.device))
    slower = ranked[ranked.index(planned) + 1 :] if planned in ranked else ranked
    objections: list[str] = []
    for name in [planned] if explicit else [planned, *slower]:
        if name == "sdpa" and torch_flash and objection_to(partial(demands.objection, "torch_varlen")) is None:
            return KernelChoice(name, ADAPTERS["torch_varlen"], objections)
        if (objection := objection_to(partial(demands.objection, name))) is None:
            return KernelChoice(name, ADAPTERS[name], objections)
        objections.append(f"{name} failed the start-up check: {objection}.")
    advice = "Set it to auto, or name another kernel." if explicit else "Check this node's GPU and driver."
    raise JobError(Reason.KERNEL_CHECK_FAILED, f"{objections[-1]} {advice}", "spec.runtime.attention")
