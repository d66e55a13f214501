"""The start-up check, which applies patches and verifies the fast path before the real weights are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from transformers.utils import is_flash_attn_2_available

from finetune_api.errors import JobError
from finetune_api.facts import Facts
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import Quantization
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.comparison import first_failure
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.checks.execution_mode import ExecutionMode, find_execution_mode
from finetune_trainer.checks.grouped_matmul import check_grouped_matmul
from finetune_trainer.checks.kernel import AttentionVariant, KernelCheck
from finetune_trainer.checks.kernel_choice import choose_kernel
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.checks.quantized import check_quantization
from finetune_trainer.checks.step import AccumulateGradients, StepCheck
from finetune_trainer.checks.step_fallbacks import verify_step
from finetune_trainer.data.images.families import ImageFamily
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.experts import is_routed
from finetune_trainer.model.patches import nemotron_flash, recurrent_kernels, recurrent_state, rocm_sdpa
from finetune_trainer.model.roles import tuned_role
from finetune_trainer.objectives.objective import Objective
from finetune_trainer.packing.packer import Packer


@dataclass(frozen=True)
class TrainingSetup:
    """The parts of a job that the start-up check needs."""

    spec: FineTuneJobSpec
    plan: Plan
    mesh: Mesh
    facts: Facts
    architecture: Architecture
    objective: Objective
    new_token_ids: list[int]
    has_shared_prefixes: bool
    images: ImageFamily | None = None
    frozen: Sequence[str] = ()
    """The names of the parameters that training.freeze matches."""


@dataclass(frozen=True)
class Verified:
    settings: BuildSettings
    packer: Packer
    kernel_name: str
    patches: list[str]
    notes: list[str]
    miniature: MiniatureCheck | None


def verify(setup: TrainingSetup, accumulate: AccumulateGradients) -> Verified:
    """Finds the execution mode, then the attention kernel, and last checks the loss and gradients with both."""
    architecture, runtime, mesh = setup.architecture, setup.spec.runtime, setup.mesh
    patches = []
    may_patch_nemotron = architecture.remote and nemotron_flash.NAME not in runtime.disabled_patches
    if may_patch_nemotron and nemotron_flash.apply(architecture.model_class):
        patches.append(nemotron_flash.NAME)
    avoid_sdpa_flash = rocm_sdpa.applies(mesh.world.size) and rocm_sdpa.NAME not in runtime.disabled_patches
    if avoid_sdpa_flash:
        rocm_sdpa.apply()  # The checks must see the back end that will train.

    if quantization := setup.spec.model.quantization:
        _verify_quantization(setup, quantization)
    with torch.device("meta"):
        model = architecture.build("eager")
    if any(map(is_routed, model.modules())):
        _verify_grouped_matmul(setup)
    recurrent = recurrent_state.recurrent_layers(model)
    notes = _set_up_recurrent_kernels(recurrent, mesh.device)
    mode = find_execution_mode(
        architecture, runtime, mesh, share_prefixes=setup.has_shared_prefixes, images=setup.images
    )
    notes += mode.notes
    if mode.miniature is not None and mode.attention == PACKED_ATTENTION:
        choice = choose_kernel(
            setup.plan,
            _kernel_check(setup, mode.miniature),
            mesh.world,
            explicit=runtime.attention != "auto",
        )
        attention, kernel, kernel_name = PACKED_ATTENTION, choice.kernel, choice.name
        notes += choice.notes
    else:
        half_on_gpu = mesh.device.type != "cpu" and setup.plan.precision != "fp32"
        attention = stock_attention(architecture, mode, runtime.attention, half_on_gpu=half_on_gpu)
        kernel, kernel_name = None, attention
    if avoid_sdpa_flash and kernel_name == "sdpa":
        patches.append(rocm_sdpa.NAME)
        notes.append("On ROCm with several ranks, SDPA runs without its flash back end.")

    transform = mode.miniature.logit_transform if mode.miniature else None
    settings = BuildSettings(
        setup.spec.model,
        tuned_role(setup.spec, setup.frozen),
        runtime,
        setup.plan,
        mesh,
        attention,
        kernel,
        transform,
        architecture.head.predicts_next_token,
        setup.new_token_ids,
        pooling=mode.miniature.pooling if mode.miniature else None,
        seed=setup.spec.training.seed,
    )
    if mode.miniature is None:
        step_notes = ["No step was checked, as this model has no miniature."]
    else:
        make_check = partial(StepCheck, mode.miniature, setup.objective, mode.packer, accumulate)
        has_kernels = bool(recurrent) and recurrent_kernels.are_in_use(mesh.device)
        with torch.random.fork_rng(devices=[]):
            settings, step_notes = verify_step(make_check, settings, has_recurrent_kernels=has_kernels)
    # The step check's notes come first, because the status holds few notes and must say what was not checked.
    return Verified(settings, mode.packer, kernel_name, patches, step_notes + notes, mode.miniature)


def stock_attention(architecture: Architecture, mode: ExecutionMode, asked: str, *, half_on_gpu: bool) -> str:
    """Returns the transformers attention implementation for a model that cannot use packed attention."""
    usable = ["eager"] if architecture.remote else [mode.attention, "eager"]
    declares_flash = architecture.remote and architecture.model_class._supports_flash_attn
    if declares_flash and half_on_gpu and is_flash_attn_2_available():
        usable.insert(0, "flash_attention_2")
    if asked not in ("auto", *usable):
        choices = " or ".join(dict.fromkeys(usable))
        message = f"This model uses its own attention, which here can only be {choices}. Set runtime.attention to auto."
        raise JobError(Reason.ATTENTION_UNSUPPORTED, message, "spec.runtime.attention")
    return usable[0] if asked == "auto" else asked


def _verify_quantization(setup: TrainingSetup, quantization: Quantization) -> None:
    check = partial(check_quantization, quantization, setup.mesh.device, DTYPES[setup.plan.base_precision])
    if failure := first_failure(check, setup.mesh.world):
        advice = "Run `finetune doctor` on this node, or remove the field"
        message = f"The {quantization.upper()} kernels do not work on this device: {failure}. {advice}."
        raise JobError(Reason.KERNEL_CHECK_FAILED, message, "spec.model.quantization")


def _verify_grouped_matmul(setup: TrainingSetup) -> None:
    precision = setup.plan.base_precision
    if failure := first_failure(partial(check_grouped_matmul, setup.mesh.device, DTYPES[precision]), setup.mesh.world):
        problem = f"The grouped matmul of this model's experts is wrong on this device in {precision}: {failure}"
        raise JobError(Reason.KERNEL_CHECK_FAILED, f"{problem}. Run `finetune doctor` on this node.")


def _set_up_recurrent_kernels(layers: list[nn.Module], device: torch.device) -> list[str]:
    """Switches off recurrent kernels that lack code for this GPU, and returns notes on all unusable ones."""
    if not (layers and recurrent_kernels.are_in_use(device)):
        return []
    cost = "layers run in plain torch, which is slower and takes more memory than planned"
    if recurrent_kernels.are_unsupported_on(device):
        recurrent_kernels.switch_off()
        return [f"Recurrent {cost}: their kernels have no code for this GPU."]
    failures = recurrent_kernels.import_failures(layers)
    return [f"Some recurrent {cost}: {package} cannot be imported ({cause})." for package, cause in failures.items()]


def _kernel_check(setup: TrainingSetup, miniature: MiniatureCheck) -> KernelCheck:
    model, generation = setup.facts.model, setup.spec.resolved().generation
    new_tokens = generation.max_new_tokens if generation and setup.spec.training.answers_per_prompt else 0

    def at_full_size(variant: AttentionVariant) -> AttentionVariant:
        """Restores the real model's GQA group size, since the miniature has at most two query heads per key head."""
        if variant.group_size == 1 or not model.key_value_heads:
            return variant
        return replace(variant, group_size=max(model.attention_heads // model.key_value_heads, 2))

    return KernelCheck(
        variants=[at_full_size(variant) for variant in miniature.variants],
        device=setup.mesh.device,
        dtype=DTYPES[setup.plan.base_precision],
        dropout=model.attention_dropout,
        longest=setup.facts.data.longest + new_tokens,
        context_parallel=setup.mesh.context.size,
    )
