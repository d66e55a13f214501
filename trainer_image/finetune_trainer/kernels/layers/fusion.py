"""Replaces a layer's forward with a fused one, after checking on this device that the two match."""

import dis
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from types import CodeType
from typing import Any, ClassVar

import torch
from torch import nn

from finetune_trainer.base.comparison import Tensors, first_failure, require_close, under_test
from finetune_trainer.base.mesh import Axis


def sample_token_count(device: torch.device) -> int:
    """Returns the number of tokens in a check's input.

    On a GPU the number is realistic, because a kernel is autotuned for the first size that it sees.
    """
    return 9 if device.type == "cpu" else 1031


class Fusion(ABC):
    name: ClassVar[str]
    """The name under which `status.runtime.fusedLayers` lists this fusion."""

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

    def layers_by_variant(self, modules: Iterable[nn.Module]) -> list[list[nn.Module]]:
        """Groups the layers that can be fused by variant, skipping those whose forward is already patched."""
        layers: dict[Hashable, list[nn.Module]] = defaultdict(list)
        for module in modules:
            if "forward" not in vars(module) and (variant := self.variant(module)) is not None:
                layers[variant].append(module)
        return list(layers.values())


def fuse(
    fusions: Iterable[Fusion], modules: list[nn.Module], device: torch.device, dtype: torch.dtype, ranks: Axis
) -> tuple[list[str], list[str]]:
    """Returns the names of the fusions in use, and a note for each cause that left some out."""
    in_use = []
    left_out: dict[str, list[str]] = defaultdict(list)
    for fusion in fusions:
        variants = fusion.layers_by_variant(modules)
        failures = (first_failure(partial(fusion.check, layers[0], device, dtype), ranks) for layers in variants)
        if failure := next(filter(None, failures), None):
            left_out[failure].append(fusion.name)
        elif variants:
            in_use.append(fusion.name)
            for layers in variants:
                fusion.install(layers, modules)
    return in_use, [f"Training without the fused {', '.join(names)}: {cause}." for cause, names in left_out.items()]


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
