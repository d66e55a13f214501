"""The GPU kernels of mamba-ssm, causal-conv1d and flash-linear-attention, and a switch that turns them off.

transformers calls them whenever they are installed, and has no setting against that.
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import nn
from transformers.integrations import hub_kernels

from finetune_trainer.base.comparison import CheckFailed, under_test

PACKAGES = ("mamba_ssm", "causal_conv1d", "fla")
_OLDEST_NVIDIA_GPU = (7, 5)
"""The lowest compute capability (Turing) for which causal-conv1d and mamba-ssm are compiled."""


def are_in_use(device: torch.device) -> bool:
    is_switched_off = hub_kernels.is_torchdynamo_exporting is _always
    return device.type == "cuda" and not is_switched_off and any(map(find_spec, PACKAGES))


def are_unsupported_on(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) < _OLDEST_NVIDIA_GPU


def switch_off() -> None:
    """Makes this process use transformers' plain torch fallbacks, by pretending that torch.export is running."""
    hub_kernels.is_torchdynamo_exporting = _always


@contextmanager
def switched_off() -> Iterator[None]:
    before = hub_kernels.is_torchdynamo_exporting
    switch_off()
    try:
        yield
    finally:
        hub_kernels.is_torchdynamo_exporting = before


def import_failures(layers: Iterable[nn.Module]) -> dict[str, str]:
    """Returns the import error of each installed package that these layers use, which transformers would hide."""
    sources = [inspect.getsource(import_module(name)) for name in {type(layer).__module__ for layer in layers}]
    failures = {}
    for package in PACKAGES:
        if find_spec(package) and any(f'"{package}"' in source for source in sources):
            try:
                with under_test():
                    import_module(package)
            except CheckFailed as failure:
                failures[package] = str(failure)
    return failures


def _always() -> bool:
    return True
