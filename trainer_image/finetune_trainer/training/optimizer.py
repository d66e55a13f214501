"""AdamW, its learning rate, and gradient clipping."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import get_scheduler

from finetune_api.spec.training import AdamSpec, TrainingSpec
from finetune_trainer.model.parameters import local

# transformers' plain "constant" would silently drop warmupRatio.
_SCHEDULERS = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


class _LocalAdamW(torch.optim.AdamW):
    """AdamW that gives its kernel this rank's shards as plain tensors. Its state is still made of DTensors.

    A weight, its gradient and its moments are sharded alike, and the update is elementwise. DTensor takes much longer
    to work that out for every parameter than the kernel takes to update a small one.
    """

    has_unwrapped_shards = False

    def _init_group(self, group: dict[str, Any], *kernel_inputs: list[torch.Tensor]) -> Any:
        self.has_unwrapped_shards = True
        has_complex = super()._init_group(group, *kernel_inputs)  # type: ignore[no-untyped-call]
        for tensors in kernel_inputs:
            tensors[:] = map(local, tensors)
        return has_complex


def build_optimizer(model: nn.Module, training: TrainingSpec) -> torch.optim.AdamW:
    assert training.learning_rate is not None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim >= 2], "weight_decay": training.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim < 2], "weight_decay": 0.0},
    ]
    adam = training.adam or AdamSpec()
    optimizer = _LocalAdamW(
        [group for group in groups if group["params"]],
        lr=training.learning_rate,
        betas=(adam.beta1, adam.beta2),
        eps=adam.epsilon,
        fused=True,
    )
    optimizer.register_step_post_hook(_assert_override_ran)
    return optimizer


def _assert_override_ran(optimizer: Any, *_: object) -> None:
    assert optimizer.has_unwrapped_shards, "this version of torch's AdamW does not call _init_group"


def learning_rates(optimizer: torch.optim.Optimizer, training: TrainingSpec, steps: int) -> Callable[[int], float]:
    """Returns the learning rate as a function of the step (from 1), so there is no scheduler state to save."""
    by_ratio = math.ceil(training.warmup_ratio * steps)
    warmup_steps = by_ratio if training.warmup_steps is None else training.warmup_steps
    floor = training.min_learning_rate_ratio or 0
    scheduler = get_scheduler(_SCHEDULERS[training.schedule], optimizer, warmup_steps, steps)

    def rate(step: int) -> float:
        factor = scheduler.lr_lambdas[0](step - 1)
        if step > warmup_steps:
            factor = factor * (1 - floor) + floor
        elif training.warmup_steps is None:
            # transformers' warm-up starts at 0, which wastes the first step, and so the whole of a one-step run.
            factor = step / (warmup_steps + 1)
        return float(scheduler.base_lrs[0] * factor)

    return rate


@torch.no_grad()
def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float) -> torch.Tensor:
    """Clips the gradients, unless `max_norm` is 0, and returns the norm before clipping as a device tensor."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    if isinstance(norm, DTensor):
        norm = norm.full_tensor()  # This is an all-reduce of the shards' norms.
    if max_norm > 0 and gradients:
        # This is the factor of torch's `clip_grads_with_norm_`, which cannot be given the shards as plain tensors.
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_(list(map(local, gradients)), factor)
    return norm
