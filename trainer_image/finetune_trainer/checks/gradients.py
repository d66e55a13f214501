"""Reads a model's gradients in the form in which the checks compare them."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor


def named_gradients(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the full gradient of every trained weight, on the CPU. This is a collective for a sharded model."""
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            gradients[f"the gradient of {name}"] = whole.cpu().contiguous()
    return gradients
