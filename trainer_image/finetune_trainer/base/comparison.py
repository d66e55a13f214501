"""Helpers that compare a fast path's outputs and gradients with those of a plain implementation."""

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
"""Tensors keyed by the phrase that names them in a message, such as "the gradient of keys"."""

# Each tolerance is several times its dtype's rounding error, and far below the error from a wrong mask or scale.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# Some gradients are zero in theory and only rounding noise in practice. So this fraction of the norm of all results is
# added to the denominator of each relative error.
_FLOOR = 1e-3
_LONGEST_REASON = 160
_STOCK_PACKAGES = ("transformers", "peft", "torch.autograd")
"""Prefixes of module names. A model's remote code is imported under `transformers_modules`."""


class CheckFailed(Exception):
    """The code under test gave a wrong result or could not run. The message is a clause that gives the cause."""


@contextmanager
def under_test() -> Iterator[None]:
    """Turns an error from the code under test into CheckFailed.

    Wrap only that code, because an error in the check itself must end the job. Models and kernels reject what they
    cannot do with exceptions of every type. An OOM says nothing about their correctness, so it is re-raised and the job
    gets a plan that needs less memory.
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
    """Wraps the stock side of a check, where CheckFailed means that the check cannot be made.

    Only an error from inside transformers, PEFT or their backward pass becomes CheckFailed. An error in the trainer's
    own code is re-raised and ends the job, because it must never switch a check off.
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


def persistent_failure(check: Callable[[], object], ranks: Axis) -> str | None:
    """Calls `first_failure` and retries once, so that a transient error, such as a full thread pool, is ignored."""
    return first_failure(check, ranks) and first_failure(check, ranks)


def first_failure(check: Callable[[], object], ranks: Axis) -> str | None:
    """Runs a check on every rank, and returns the reason of the lowest rank that failed, or None.

    All ranks get the same result, so they take the same path afterwards.
    """
    try:
        check()
        own = None
    except CheckFailed as failure:
        own = str(failure)[:_LONGEST_REASON].rstrip(".")
    report_alive()
    return next((reason for reason in ranks.all_gather(own) if reason), None)


def relative_errors(found: Tensors, expected: Tensors) -> dict[str, float]:
    """Returns each tensor's L2 distance from the expected tensor, relative to the norm of the expected one."""
    norms = {name: float(tensor.float().norm()) for name, tensor in expected.items()}
    floor = _FLOOR * float(torch.tensor(list(norms.values())).norm())
    return {
        name: float((found[name].float() - tensor.float()).norm()) / (norms[name] + floor)
        for name, tensor in expected.items()
    }


def require_close(found: Tensors, expected: Tensors, dtype: torch.dtype) -> None:
    """Raises CheckFailed for the first tensor whose error is NaN or exceeds the tolerance for `dtype`."""
    for name, error in relative_errors(found, expected).items():
        if not error <= TOLERANCES[dtype]:
            raise CheckFailed(f"{name} is off by {error:.2%}")


def gradients_of(output: torch.Tensor, inputs: Tensors) -> Tensors:
    """Returns the output, and each input's gradient for a fixed random weighting of the output."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    gradients = torch.autograd.grad(output, list(inputs.values()), weights)
    named = {f"the gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {"the output": output.detach(), **named}


def random_input(*shape: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    """Returns a leaf tensor of standard normal values that requires grad. The seed determines the values."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype).requires_grad_()


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Randomizes all parameters, since the usual small or zero values would hide a fault in what they multiply."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim < 2:
            parameter.copy_(0.5 + noise / 8)
        else:
            parameter.copy_(noise * parameter.size(-1) ** -0.5)
