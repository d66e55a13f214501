"""AdamW, its learning rate, and gradient clipping."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import get_scheduler

from finetune_api.spec.training import TrainingSpec

# transformers' plain "constant" would silently drop warmupRatio.
_SCHEDULERS = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


def build_optimizer(model: nn.Module, training: TrainingSpec) -> torch.optim.AdamW:
    assert training.learning_rate is not None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim >= 2], "weight_decay": training.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=training.learning_rate, fused=True)


def learning_rates(optimizer: torch.optim.Optimizer, training: TrainingSpec, steps: int) -> Callable[[int], float]:
    """The rate as a function of the step (from 1), so that there is no schedule state to save."""
    scheduler = get_scheduler(
        _SCHEDULERS[training.schedule], optimizer, math.ceil(training.warmup_ratio * steps), steps
    )
    return lambda step: float(scheduler.base_lrs[0] * scheduler.lr_lambdas[0](step - 1))


def clip_gradients(model: nn.Module, max_norm: float) -> float:
    """Returns the norm before clipping. Reading it is the step's one wait for the device."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    total = torch.nn.utils.get_total_norm(gradients)
    norm = float(total.full_tensor() if isinstance(total, DTensor) else total)
    if 0 < max_norm < norm + 1e-6:
        shards = [gradient.to_local() if isinstance(gradient, DTensor) else gradient for gradient in gradients]
        torch._foreach_mul_(shards, max_norm / (norm + 1e-6))
    return norm
