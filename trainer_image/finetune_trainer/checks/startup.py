"""Everything that is patched and verified before the weights are loaded."""

from dataclasses import dataclass, replace

import torch.distributed as dist
from transformers.utils import is_flash_attn_2_available

from finetune_api.errors import JobError
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import RuntimeSpec
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.checks.execution_mode import Route, find_route
from finetune_trainer.checks.kernel_choice import ADAPTERS, Demands, choose_kernel
from finetune_trainer.kernels.attention.interface import Kernel
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.patches import nemotron_flash, rocm_sdpa


@dataclass(frozen=True)
class Verified:
    route: Route
    attention: str
    """The name under which the kernel is reported."""
    kernel: Kernel
    patches: list[str]
    notes: list[str]


def verify(
    architecture: Architecture, runtime: RuntimeSpec, plan: Plan, mesh: Mesh, *, dropout: bool, prefixes_pay: bool
) -> Verified:
    patches = []
    if architecture.remote and nemotron_flash.NAME not in runtime.disabled_patches:
        patches += [nemotron_flash.NAME] if nemotron_flash.apply(architecture.model_class) else []
    avoid_torch_flash = rocm_sdpa.applies(dist.get_world_size()) and rocm_sdpa.NAME not in runtime.disabled_patches
    if avoid_torch_flash:
        rocm_sdpa.apply()  # Before the trials, so that they see the back end that will train.

    route = find_route(architecture, runtime, mesh.context_group, prefixes_pay=prefixes_pay)
    if route.attention == PACKED_ATTENTION:
        demands = Demands(route.uses, dropout, plan.precision, mesh.device)
        explicit, torch_flash = runtime.attention != "auto", mesh.device.type != "cpu" and not avoid_torch_flash
        choice = choose_kernel(plan.attention, demands, explicit=explicit, torch_flash=torch_flash)
        verified = Verified(route, choice.name, choice.kernel, patches, route.notes + choice.notes)
    else:
        half_on_gpu = mesh.device.type != "cpu" and plan.precision != "fp32"
        attention = stock_attention(architecture, route, runtime.attention, half_on_gpu=half_on_gpu)
        verified = Verified(replace(route, attention=attention), attention, ADAPTERS["eager"], patches, route.notes)

    if avoid_torch_flash and verified.attention == "sdpa":
        note = "On ROCm with several ranks, SDPA runs without its flash back end and torch's varlen kernel."
        return replace(verified, patches=[*patches, rocm_sdpa.NAME], notes=[*verified.notes, note])
    return verified


def stock_attention(architecture: Architecture, route: Route, asked: str, *, half_on_gpu: bool) -> str:
    """Which of transformers' own implementations serves a model that cannot take the packed attention function."""
    usable = ["eager"] if architecture.remote else [route.attention, "eager"]
    declares_flash = architecture.remote and architecture.model_class._supports_flash_attn
    if declares_flash and half_on_gpu and is_flash_attn_2_available():
        usable.insert(0, "flash_attention_2")
    if asked not in ("auto", *usable):
        choices = " or ".join(dict.fromkeys(usable))
        message = f"This model runs its own attention, here only as {choices}. Set it to auto."
        raise JobError(Reason.ATTENTION_UNSUPPORTED, message, "spec.runtime.attention")
    return usable[0] if asked == "auto" else asked
