"""Mamba, convolution and linear-attention layers carry their state from one packed document into the next.

See https://github.com/huggingface/transformers/issues/46093. Fused kernels are told where documents end. Without them,
or if they prove not to listen, the layer runs one document at a time.
"""

import copy
import logging
import re
from collections.abc import Callable
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from finetune_trainer.base.comparison import gradients_of, mismatch, randomize, tolerance_for
from finetune_trainer.model.blocks import outermost
from finetune_trainer.model.per_document import Runner, isolate_documents, one_by_one

logger = logging.getLogger(__name__)

NAME = "recurrent-state-per-document"
_RECURRENT = re.compile(r"(Mixer|DeltaNet|(Delta|Linear|Lightning)Attention|Short(Conv|Convolution)|RecurrentBlock)$")
_TRIAL_LENGTHS = (5, 70, 3, 9, 41)


def apply(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    mixers = outermost([module for module in model.modules() if _RECURRENT.search(type(module).__name__)])
    runners = {kind: _runner(mixer, device, dtype) for kind, mixer in {type(mixer): mixer for mixer in mixers}.items()}
    for mixer in mixers:
        isolate_documents(mixer, runners[type(mixer)])
    return bool(mixers)


def with_boundaries(
    forward: Callable[..., Any], lengths: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    device = (args[0] if args else kwargs["hidden_states"]).device
    documents = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(torch.tensor(lengths))
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    boundaries = {"seq_idx": documents[None], "cu_seq_lens_q": bounds}
    return forward(*args, **kwargs | {name: value.to(device, non_blocking=True) for name, value in boundaries.items()})


def fused_kernels_installed(device: torch.device) -> bool:
    return device.type == "cuda" and any(find_spec(package) for package in ("mamba_ssm", "causal_conv1d", "fla"))


def _runner(mixer: nn.Module, device: torch.device, dtype: torch.dtype) -> Runner:
    if not fused_kernels_installed(device):
        return one_by_one
    try:
        objection = _boundaries_ignored(mixer, device, dtype)
    except Exception as error:  # Kernels refuse arguments and shapes with errors of every type.
        objection = repr(error)
    if objection:
        logger.warning("%s runs one document at a time. Given boundaries: %s", type(mixer).__name__, objection)
    return one_by_one if objection else with_boundaries


def _boundaries_ignored(mixer: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    trial = copy.deepcopy(mixer).to_empty(device=device).to(dtype).train()
    randomize(trial)
    hidden = torch.randn(1, sum(_TRIAL_LENGTHS), mixer.hidden_size, device=device, dtype=dtype, requires_grad=True)
    together, apart = (
        gradients_of(run(trial, _TRIAL_LENGTHS, (hidden,), {}), {"input": hidden})
        for run in (with_boundaries, one_by_one)
    )
    return mismatch(together, apart, tolerance_for(dtype))
