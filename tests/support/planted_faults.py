"""Faults to plant in a job. Each takes pytest's monkeypatch, and forked ranks inherit it."""

import inspect
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers.integrations import hub_kernels, moe

from finetune_trainer.model import assembly
from finetune_trainer.model.parameters import gathered, named_slots
from finetune_trainer.model.patches import recurrent_kernels
from finetune_trainer.output.export.merging import Merger
from finetune_trainer.training.accumulation import Accumulator


def scale_gradient(monkeypatch, ending, factor, dtype):
    """Only steps in `dtype` are wrong, so that the check in fp32 cannot stand in for the one in bf16."""
    backward = Accumulator.backward

    def wrong(accumulator, *arguments):
        result, build = backward(accumulator, *arguments), accumulator._build
        if build.settings.dtype == dtype:
            weight = next(own for name, own in build.checkpoint_model.named_parameters() if name.endswith(ending))
            weight.grad *= factor
        return result

    monkeypatch.setattr(Accumulator, "backward", wrong)


def send_tokens_to_the_wrong_experts(monkeypatch, dtype):
    """Stock transformers runs the same kernel, as it does on a GPU."""
    multiply = moe._grouped_mm

    def wrong(rows, weights, offs):
        return multiply(rows, weights.roll(1, 0) if weights.dtype == dtype else weights, offs)

    monkeypatch.setattr(moe, "_grouped_mm", wrong)


def leave_idle_experts_gradients_unwritten(monkeypatch, dtype):
    multiply = moe._grouped_mm

    def wrong(rows, weights, offs):
        idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        stale = (weights[idle] - weights[idle].detach()).sum() * 1e-6 if weights.dtype == dtype else 0
        return multiply(rows, weights, offs) + stale

    monkeypatch.setattr(moe, "_grouped_mm", wrong)


def install_recurrent_kernel(monkeypatch, model_type, function, change):
    """Installs a package whose kernel is transformers' torch function with `change` made to its arguments.

    transformers' own dispatch calls it, for stock as for the trainer, as it calls mamba-ssm or causal-conv1d on a GPU.
    """
    modeling = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    forward = inspect.unwrap(type(getattr(modeling, function)).forward)  # The kernels library makes it a module.
    plain = inspect.unwrap(inspect.getclosurevars(forward).nonlocals["func"])

    def kernel(*args, **kwargs):
        arguments = inspect.signature(plain).bind(*args, **kwargs)
        change(arguments.arguments)
        return plain(*arguments.args, **arguments.kwargs)

    kernel.__signature__ = inspect.signature(plain)
    package = ModuleType("planted_kernels")
    package.__spec__, package.kernel = ModuleSpec(package.__name__, None), kernel
    monkeypatch.setitem(sys.modules, package.__name__, package)
    dispatch = hub_kernels.use_kernel_func_from_hub_with_fallback("kernel", package.__name__)
    monkeypatch.setattr(modeling, function, dispatch(plain))
    monkeypatch.setattr(recurrent_kernels, "PACKAGES", (package.__name__,))
    are_in_use = recurrent_kernels.are_in_use
    monkeypatch.setattr(recurrent_kernels, "are_in_use", lambda _: are_in_use(torch.device("cuda")))


def load_one_shard_wrongly(monkeypatch, ending, dtype, only_from=None):
    """The last rank gets the rows of one weight in reverse order. With `only_from`, the miniature loads rightly."""
    load = assembly.load_weights

    def wrong(architecture, directory, settings):
        loaded = load(architecture, directory, settings)
        is_last = dist.get_rank() == dist.get_world_size() - 1
        if is_last and settings.dtype == dtype and only_from in (None, directory):
            value = next(
                loaded.values[slot] for name, slot in named_slots(loaded.model).items() if name.endswith(ending)
            )
            shard = (value._local_tensor if isinstance(value, DTensor) else value).data
            shard.copy_(shard.flip(0))
        return loaded

    monkeypatch.setattr(assembly, "load_weights", wrong)


def lose_the_merge(monkeypatch):
    monkeypatch.setattr(Merger, "gather", lambda _, tensor: gathered(tensor))
