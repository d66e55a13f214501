"""Reads a model's gradients in the form in which the checks compare them."""

import torch
from torch import nn

from finetune_trainer.model.parameters import gathered


def named_gradients(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the full gradient of every trained weight, on the CPU. This is a collective for a sharded model."""
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients[f"the gradient of {name}"] = gathered(gradient).cpu().contiguous()
    return gradients
