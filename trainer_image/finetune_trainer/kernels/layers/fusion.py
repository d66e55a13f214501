"""Replaces a layer's forward with a fused one, after checking on this device that the two match."""

import dis
import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from types import CodeType
from typing import Any, ClassVar

import torch
from torch import nn

from finetune_trainer.base.comparison import Tensors, first_failure, require_close, under_test
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.mesh import Axis

logger = logging.getLogger(__name__)

_TIMED_ROUNDS, _CALLS_PER_ROUND = 4, 4
_TIE = 1.05
"""Times within this factor count as equal, so that noise seldom makes a restarted job choose other kernels."""


def sample_token_count(device: torch.device) -> int:
    """Returns the number of tokens in a check's input.

    On a GPU the number is realistic, because a kernel is autotuned for the first size that it sees.
    """
    return 9 if device.type == "cpu" else 1031


class Fusion(ABC):
    name: ClassVar[str]
    """The name under which `status.runtime.fusedLayers` lists this fusion."""
    rivals: ClassVar[Sequence["Fusion"]] = ()
    """Other fusions of the same layers. One is used in place of this if it is faster, or if this fails its check."""

    @abstractmethod
    def variant(self, layer: Any) -> Hashable | None:
        """Returns a key for the layer's variant, or None if this fusion does not apply.

        Layers of the same variant are checked only once.
        """

    @abstractmethod
    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the layer's own forward."""

    @abstractmethod
    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        """Returns the outputs and gradients for a fixed input, from the fused or the original code.

        The layer's weights may still be on the meta device.
        """

    def runs_on(self, device: torch.device) -> bool:
        return True

    def workload(self, layer: Any, device: torch.device, dtype: torch.dtype, tokens: int) -> Callable[[], object]:
        """Returns the fused forward and backward pass of a micro-batch, for timing. Only rivals need it."""
        raise NotImplementedError

    def check(self, layer: Any, device: torch.device, dtype: torch.dtype) -> None:
        plain = self.sample(layer, device, dtype, fused=False)
        # Run twice, because a compiled kernel bypasses torch.compile's dispatch from its second call on.
        for _ in range(2):
            with under_test():
                fused = self.sample(layer, device, dtype, fused=True)
            require_close(fused, plain, dtype)

    def install(self, layers: Sequence[nn.Module], modules: Sequence[nn.Module]) -> None:
        """Gives `layers` the fused forward. `modules` are all that may be fused, and include the layers' parents."""
        for layer in layers:
            layer.forward = partial(self.forward, layer)

    def is_patched(self, layer: nn.Module) -> bool:
        return "forward" in vars(layer)

    def layers_by_variant(self, modules: Iterable[nn.Module]) -> list[list[nn.Module]]:
        """Groups the layers that can be fused by variant, skipping those whose forward is already patched."""
        layers: dict[Hashable, list[nn.Module]] = defaultdict(list)
        for module in modules:
            if not self.is_patched(module) and (variant := self.variant(module)) is not None:
                layers[variant].append(module)
        return list(layers.values())


def fuse(
    fusions: Iterable[Fusion],
    modules: list[nn.Module],
    device: torch.device,
    dtype: torch.dtype,
    ranks: Axis,
    timed_tokens: int | None = None,
) -> tuple[list[str], list[str]]:
    """Returns the names of the fusions in use, and a note for each cause that left some out.

    Of a fusion and its rivals, those that pass their check are timed on `timed_tokens`. Without it the first is used.
    """
    in_use = []
    left_out: dict[str, list[str]] = defaultdict(list)
    for fusion in fusions:
        variants = fusion.layers_by_variant(modules)
        passed: list[Fusion] = []
        for candidate in (fusion, *fusion.rivals) if variants else ():
            if (passed and timed_tokens is None) or not all(ranks.all_gather(candidate.runs_on(device))):
                continue
            checks = (partial(candidate.check, layers[0], device, dtype) for layers in variants)
            if failure := next(filter(None, (first_failure(check, ranks) for check in checks)), None):
                left_out[failure].append(candidate.name)
            else:
                passed.append(candidate)
        if len(passed) > 1 and timed_tokens:
            passed = [_fastest(passed, max(variants, key=len)[0], device, dtype, ranks, timed_tokens)]
        for chosen in passed:
            in_use.append(chosen.name)
            for layers in variants:
                chosen.install(layers, modules)
    return in_use, [f"Training without the fused {', '.join(names)}: {cause}." for cause, names in left_out.items()]


def _fastest(
    candidates: list[Fusion], layer: nn.Module, device: torch.device, dtype: torch.dtype, ranks: Axis, tokens: int
) -> Fusion:
    """Collective. A step waits for its slowest rank, so that rank's time counts, and all ranks choose alike."""
    own = [seconds_of(candidate.workload(layer, device, dtype, tokens), device) for candidate in candidates]
    seconds = dict(zip(candidates, map(max, zip(*ranks.all_gather(own), strict=True)), strict=True))
    times = ", ".join(f"{candidate.name} {1000 * spent:.2f} ms" for candidate, spent in seconds.items())
    logger.info("Timed the fused layers: %s", times)
    return next(candidate for candidate in candidates if seconds[candidate] <= _TIE * min(seconds.values()))


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    """Returns the time of one call among several that are queued together, as the layers of a model are.

    The best round counts, which leaves out the first one's compilation and allocations.
    """
    rounds = []
    for _ in range(_TIMED_ROUNDS):
        torch.get_device_module(device).synchronize(device)
        started = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):
            run()
        torch.get_device_module(device).synchronize(device)
        rounds.append(time.perf_counter() - started)
        report_alive()
    return min(rounds) / _CALLS_PER_ROUND


def same_code(function: Callable[..., Any] | None, stock: Callable[..., Any]) -> bool:
    """Returns whether two functions have the same bytecode instructions.

    Names cannot decide this: transformers copies a layer's code into each model that uses it, and one name can stand
    for different code.
    """
    own, wanted = getattr(function, "__code__", None), getattr(stock, "__code__", None)
    return own is not None and wanted is not None and _instructions(own) == _instructions(wanted)


@cache
def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Returns the decoded instructions, which unlike raw bytecode are the same with or without a docstring."""
    return [(instruction.opname, instruction.argval) for instruction in dis.get_instructions(code)]
