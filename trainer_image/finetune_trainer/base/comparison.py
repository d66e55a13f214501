"""Comparing a fast path's results and gradients with a reference."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from finetune_api.errors import JobError
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.memory_errors import is_gpu_oom, is_host_oom
from finetune_trainer.base.mesh import Axis

logger = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]
"""Results by the words that a message uses for them, such as "the gradient of keys"."""

# Each is several times the rounding of its type, and far below what a wrong mask or scale causes.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# Some gradients are zero in theory and all rounding in practice, so errors count against this share of all results too.
_FLOOR = 1e-3
_LONGEST_REASON = 160
_STOCK_PACKAGES = ("transformers", "peft", "torch.autograd")
"""Prefixes of module names. A model's remote code is imported under `transformers_modules`."""


class CheckFailed(Exception):
    """The code under test gave a wrong result or could not run. The text is a clause that says which."""


@contextmanager
def under_test() -> Iterator[None]:
    """Wraps the code that a check judges, and nothing else: an error in the check itself must end the job.

    Models and kernels refuse what they cannot do with errors of every type. An OOM says nothing about them, and is
    raised as it is, so that the job gets a leaner plan.
    """
    try:
        yield
    except (CheckFailed, JobError):
        raise
    except Exception as error:
        if is_gpu_oom(error) or is_host_oom(error):
            raise
        logger.debug("The code under test raised an error", exc_info=True)
        first_line = str(error).strip().partition("\n")[0]
        if isinstance(error, NotImplementedError) and first_line:
            raise CheckFailed(first_line) from error
        raise CheckFailed(f"{type(error).__name__}: {first_line}") from error


@contextmanager
def stock_code() -> Iterator[None]:
    """Wraps the reference side of a check, where a failure means that the check cannot be made.

    Only an error from inside transformers, PEFT or their backward pass counts as that. An error in the trainer's own
    code is raised as it is and ends the job, because it must never switch a check off.
    """
    try:
        yield
    except Exception as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        innermost = next(name for name in reversed(modules) if name.startswith((*_STOCK_PACKAGES, "finetune_")))
        if not innermost.startswith(_STOCK_PACKAGES):
            raise
        with under_test():
            raise


def lasting_failure(check: Callable[[], object], ranks: Axis) -> str | None:
    """Like `first_failure`, but tries twice, so that a passing error such as a full thread pool decides nothing."""
    return first_failure(check, ranks) and first_failure(check, ranks)


def first_failure(check: Callable[[], object], ranks: Axis) -> str | None:
    """Runs a check on every rank, and gives all of them the first one's reason, so that they take the same path."""
    try:
        check()
        own = None
    except CheckFailed as failure:
        own = str(failure)[:_LONGEST_REASON].rstrip(".")
    report_alive()
    return next((reason for reason in ranks.all_gather(own) if reason), None)


def relative_errors(found: Tensors, reference: Tensors) -> dict[str, float]:
    """The distance of each tensor from its reference, in the 2-norm and relative to the reference."""
    norms = {name: float(expected.float().norm()) for name, expected in reference.items()}
    floor = _FLOOR * float(torch.tensor(list(norms.values())).norm())
    return {
        name: float((found[name].float() - expected.float()).norm()) / (norms[name] + floor)
        for name, expected in reference.items()
    }


def require_close(found: Tensors, reference: Tensors, dtype: torch.dtype) -> None:
    """Raises CheckFailed for the first tensor that differs by more than `dtype` explains. NaN differs from all."""
    for name, error in relative_errors(found, reference).items():
        if not error <= TOLERANCES[dtype]:
            raise CheckFailed(f"{name} is off by {error:.2%}")


def gradients_of(output: torch.Tensor, inputs: Tensors) -> Tensors:
    """The output, and the gradients of a fixed random weighting of it."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    gradients = torch.autograd.grad(output, list(inputs.values()), weights)
    named = {f"the gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {"the output": output.detach(), **named}


def random_input(*shape: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Standard normal values that are the same at every call, as a leaf that takes a gradient."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype).requires_grad_()


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Usual initial values are small or zero, and would hide a fault in whatever they multiply."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim < 2:
            parameter.copy_(0.5 + noise / 8)
        else:
            parameter.copy_(noise * parameter.size(-1) ** -0.5)
