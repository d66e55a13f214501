"""Mamba, convolution and linear-attention layers carry their state from one packed document into the next.

See https://github.com/huggingface/transformers/issues/46093. Fused kernels are told where documents end. Without them,
or if they prove to ignore the boundaries, the layer runs one document at a time.
"""

import copy
import re
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from finetune_trainer.base.comparison import (
    first_failure,
    gradients_of,
    random_input,
    randomize,
    require_close,
    under_test,
)
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.model.blocks import outermost
from finetune_trainer.model.parameters import Slot, slots
from finetune_trainer.model.patches import divided_scan, recurrent_kernels
from finetune_trainer.model.patches.per_document import DocumentRunner, one_by_one, run_per_document

NAME = "recurrent-state-per-document"
_RECURRENT = re.compile(
    r"(Mixer|MambaLayer|DeltaNet|(Delta|Linear|Lightning)Attention|Short(Conv|Convolution)|RecurrentBlock)$"
)
_CHECK_LENGTHS = (5, 70, 3, 9, 41)


def apply(model: nn.Module) -> bool:
    mixers = recurrent_layers(model)
    for mixer in mixers:
        if "forward" not in vars(mixer):  # Otherwise `pass_boundaries` has patched it.
            _isolate(mixer, one_by_one)
    return bool(mixers)


def pass_boundaries(model: nn.Module, kept_in_fp32: Collection[Slot], mesh: Mesh, dtype: torch.dtype) -> list[str]:
    """Passes document boundaries to the layers whose fused kernels are verified to respect them.

    Returns a note for each kind of layer that fails the check.
    """
    if not fused_kernels_installed(mesh.device):
        return []
    mixers, notes = recurrent_layers(model), []
    for kind, sample in {type(mixer): mixer for mixer in mixers}.items():
        if failure := first_failure(partial(_check_boundaries, sample, kept_in_fp32, mesh.device, dtype), mesh.world):
            notes.append(f"{kind.__name__} runs one example at a time: with packed examples, {failure}.")
            continue
        for mixer in mixers:
            if type(mixer) is kind:
                _isolate(mixer, _with_boundaries)
    return notes


def fused_kernels_installed(device: torch.device) -> bool:
    return recurrent_kernels.are_in_use(device)


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    return outermost([module for module in model.modules() if _RECURRENT.search(type(module).__name__)])


def _isolate(mixer: nn.Module, run: DocumentRunner) -> None:
    run_per_document(mixer, run, divided_scan.divided if divided_scan.is_divisible(mixer) else None)


def _with_boundaries(
    forward: Callable[..., Any], lengths: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    hidden = args[0] if args else kwargs["hidden_states"]
    return forward(*args, **kwargs | _boundaries(lengths, hidden.device))


@lru_cache(maxsize=1)
def _boundaries(lengths: tuple[int, ...], device: torch.device) -> dict[str, torch.Tensor]:
    """Returns the document boundaries as the fused kernels take them.

    All layers get the same tensor objects, because fla caches what it derives from them by identity.
    """
    documents = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(torch.tensor(lengths))
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return {
        "seq_idx": documents[None].to(device, non_blocking=True),
        "cu_seq_lens_q": bounds.to(device, non_blocking=True),
    }


def _check_boundaries(mixer: Any, kept_in_fp32: Collection[Slot], device: torch.device, dtype: torch.dtype) -> None:
    sample = copy.deepcopy(mixer).to_empty(device=device).train()
    for original, slot in zip(slots(mixer), slots(sample), strict=True):
        if original not in kept_in_fp32:
            setattr(*slot, nn.Parameter(getattr(*slot).to(dtype)))
    randomize(sample)
    with under_test():
        hidden = random_input(1, sum(_CHECK_LENGTHS), mixer.hidden_size, device=device, dtype=dtype)
        together = gradients_of(_with_boundaries(sample, _CHECK_LENGTHS, (hidden,), {}), {"its input": hidden})
        apart = gradients_of(one_by_one(sample, _CHECK_LENGTHS, (hidden,), {}), {"its input": hidden})
    require_close(together, apart, dtype)
