"""Comparing results and gradients with a reference."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import nn

from finetune_trainer.base.mesh import first_objection

logger = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]

# Several times the rounding of each type, and far below what a wrong mask or scale causes.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# Some gradients are zero in theory, and so are all rounding.
_FLOOR = 1e-3


def tolerance_for(dtype: torch.dtype) -> float:
    return _TOLERANCES[dtype]


def mismatch(found: Tensors, reference: Tensors, tolerance: float) -> str | None:
    """Names the first tensor that differs. NaN differs from everything."""
    floor = _FLOOR * float(torch.stack([tensor.float().norm() for tensor in reference.values()]).norm())
    for name, expected in reference.items():
        error = float((found[name].float() - expected.float()).norm()) / (float(expected.float().norm()) + floor)
        if not error <= tolerance:
            return f"{name} is off by {error:.2%}"
    return None


def gradients_of(output: torch.Tensor, inputs: Tensors) -> Tensors:
    """The output, and the gradients of a fixed random weighting of it."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    gradients = torch.autograd.grad(output, list(inputs.values()), weights)
    named = {f"the gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {"the output": output.detach(), **named}


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Usual initial values are small or zero, and would hide a fault in whatever they multiply."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(0.5 + noise / 8 if parameter.ndim < 2 else noise * parameter.size(-1) ** -0.5)


def objection_to(trial: Callable[[], str | None]) -> str | None:
    """Run a trial on every rank, and give all the same verdict. One that cannot run has failed."""
    try:
        objection = trial()
    except Exception as error:  # Models and kernels refuse what they cannot do with errors of every type.
        logger.debug("A start-up trial could not run", exc_info=True)
        summary = str(error).strip().partition("\n")[0]
        objection = (
            summary if isinstance(error, NotImplementedError) and summary else f"{type(error).__name__}: {summary}"
        )
    return first_objection(objection and objection[:160])
