"""The stock side of the step check: transformers and PEFT on the CPU, without any kernel that a job would use."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from finetune_trainer.base.comparison import Tensors, stock_code
from finetune_trainer.checks.gradients import named_gradients
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.patches import recurrent_kernels
from finetune_trainer.model.quantized_targets import round_weights
from finetune_trainer.model.roles import Adapted, Trained
from finetune_trainer.model.transforms.lora import lora_config, with_adapters
from finetune_trainer.model.whole_modules import untie_trained_tables, weight_names
from finetune_trainer.objectives.objective import Objective
from finetune_trainer.packing.documents import Document

Examples = Sequence[Sequence[Document]]

LOSS = "the loss"
_FP32_ROUNDING = 1e-6
"""About the relative error that fp32 leaves in a sum of a hundred products."""


def loss_scale(dtype: torch.dtype) -> float:
    """Returns the loss scale for the check. As in training, small fp16 gradients would underflow without one."""
    return 256.0 if dtype == torch.float16 else 1.0


class StockStep:
    """A miniature in stock transformers. Its methods raise CheckFailed only when transformers or PEFT fails."""

    def __init__(self, architecture: Architecture, folder: Path, settings: BuildSettings, dtype: torch.dtype) -> None:
        self._images = settings.images
        self._loss_scale = loss_scale(dtype)
        with stock_code():
            self.model: Any = architecture.class_to_build.from_pretrained(
                folder,
                config=copy.deepcopy(architecture.config),
                attn_implementation="eager",
                experts_implementation="eager",
                dtype=dtype,
            )
        role = settings.role
        if isinstance(role, Trained):
            for name in role.frozen:
                self.model.get_parameter(name).requires_grad_(False)
        elif isinstance(role, Adapted):
            whole = role.lora.train_modules
            if quantization := settings.model.quantization:
                round_weights(self.model, quantization, settings.dtype, weight_names(self.model, whole))
            untie_trained_tables(self.model, whole)
            config = lora_config(self.model, role.lora, settings.new_token_ids, causal=settings.causal)
            self.model = with_adapters(self.model, config, whole)
            self._randomize_adapters(config.lora_alpha / config.r, settings.dtype)

    def adapters(self) -> dict[str, torch.Tensor]:
        return {name: parameter.detach() for name, parameter in self.model.named_parameters() if ".lora_" in name}

    def take(self, objective: Objective, batches: Sequence[tuple[Examples, int]]) -> Tensors:
        """Returns a step's loss and gradients. Each batch comes with the number of data-parallel ranks that run it."""
        self.model.zero_grad()
        count = sum(ranks * sum(map(objective.count, examples)) for examples, ranks in batches)
        with recurrent_kernels.switched_off():
            forwards = ((objective.head.stock_forward(self.model, own, self._images), ranks) for own, ranks in batches)
            sums = [ranks * objective.loss(forward).loss for forward, ranks in forwards]
            loss = torch.stack(sums).sum() / count
            with stock_code():
                (loss * self._loss_scale).backward()
        gradients = {name: own.float() / self._loss_scale for name, own in named_gradients(self.model).items()}
        return {LOSS: loss.detach(), **gradients}

    @torch.no_grad()
    def perturb_weights(self) -> None:
        """Moves the weights by about one rounding error, which shows how sensitive the model is to fp32's rounding."""
        generator = torch.Generator().manual_seed(0)
        for parameter in self.model.parameters():
            if parameter.is_floating_point():
                parameter *= 1 + _FP32_ROUNDING * torch.randn(parameter.shape, generator=generator)

    def _randomize_adapters(self, scaling: float, dtype: torch.dtype) -> None:
        """Randomizes the adapters so that each adds about an eighth to its layer's output.

        LoRA's B starts at zero, which would leave A without a gradient.
        """
        generator = torch.Generator().manual_seed(0)
        for weight in self.adapters().values():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_((noise * (8 * scaling * weight.size(-1)) ** -0.5).to(dtype))
