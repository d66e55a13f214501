"""Adapters of layers that read the same input are computed together, and give what PEFT gives whatever the caller."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from finetune_trainer.base.comparison import random_input, randomize
from finetune_trainer.base.mesh import Axis
from finetune_trainer.kernels.layers import adapted_linear
from finetune_trainer.kernels.layers.adapted_linear import FusedLora
from finetune_trainer.kernels.layers.fusion import fuse
from finetune_trainer.kernels.layers.shared_inputs import children_with_shared_input
from support.models import tiny_model

CPU = torch.device("cpu")


class Together(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(8, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 8)

    def forward(self, x):
        return self.q(x) * self.k(x).tanh() + self.v(x)


class Reassigned(Together):
    def forward(self, x):
        q = self.q(x)
        x = x.flip(-1)
        return q * self.k(x) + self.v(x)


class Conditional(Together):
    def forward(self, x):
        return self.q(x) * (self.k(x) if x is None else x) + self.v(x)


class Unused(Together):
    def forward(self, x):
        q, _, v = self.q(x), self.k(x), self.v(x)
        return q * v


class Hooked(Together):
    """The source says that `k` reads the same input, and a hook gives it another."""

    def __init__(self):
        super().__init__()
        self.register_forward_pre_hook(self.add_hook)

    @staticmethod
    def add_hook(module, _):
        module.k.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1))


class ChangedInPlace(Together):
    def forward(self, x):
        q = self.q(x)
        x.mul_(2)
        return q * self.k(x) + self.v(x)


def fused_and_stock(model, targets=("q", "k", "v"), **settings):
    config = LoraConfig(r=4, lora_alpha=12, target_modules=list(targets), **settings)
    stock = inject_adapter_in_model(config, model)
    randomize(stock)
    fused = copy.deepcopy(stock)
    assert fuse([FusedLora()], list(fused.modules()), CPU, torch.float32, Axis()) == (["lora"], [])
    return fused, stock


def results(model, run=lambda model, x: model(x)):
    torch.manual_seed(0)
    x = random_input(2, 5, 8, device=CPU, dtype=torch.float32)
    output = run(model, x)
    output.square().sum().backward()
    return {"output": output, "x": x.grad} | {name: weight.grad for name, weight in model.named_parameters()}


def record_group_sizes(monkeypatch):
    sizes, apply = [], adapted_linear._AdaptedLinears.apply

    def recorded(x, scales, *tensors):
        sizes.append(len(scales))
        return apply(x, scales, *tensors)

    monkeypatch.setattr(adapted_linear._AdaptedLinears, "apply", recorded)
    return sizes


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (Together, {}, [3]),
        (Together, {"targets": ["k", "v"]}, [2]),
        (Together, {"rank_pattern": {"k": 3}, "alpha_pattern": {"v": 1}}, [3]),
        (Together, {"lora_dropout": 0.5}, []),
        (Reassigned, {}, [1, 2]),
        (Conditional, {}, [2]),
        (Unused, {}, [3]),
        (Hooked, {}, [3, 1]),
    ],
)
def test_outputs_and_gradients_are_pefts(monkeypatch, kind, settings, expected):
    fused, stock = fused_and_stock(kind(), **settings)
    sizes = record_group_sizes(monkeypatch)

    torch.testing.assert_close(results(fused), results(stock), rtol=1e-4, atol=1e-4)
    assert sizes == expected


def test_recomputation_gives_the_same_gradients():
    fused, stock = fused_and_stock(Together())

    recomputed = results(fused, lambda model, x: checkpoint(model, x, use_reentrant=False))

    torch.testing.assert_close(recomputed, results(stock), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_that_changes_in_place_is_read_again(mode):
    fused, stock = fused_and_stock(ChangedInPlace())

    with mode():
        torch.testing.assert_close(fused(torch.ones(3, 8)), stock(torch.ones(3, 8)))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_the_projections_of_a_decoder_block_are_found(family):
    block = tiny_model(family).model.layers[0]

    assert children_with_shared_input(type(block.self_attn)) == [["q_proj", "k_proj", "v_proj"]]
    assert children_with_shared_input(type(block.mlp)) == [["gate_proj", "up_proj"]]


def test_the_check_leaves_out_adapters_that_are_joined_wrongly(monkeypatch):
    joined = adapted_linear._joined
    monkeypatch.setattr(adapted_linear, "_joined", lambda matrices: joined(matrices[::-1]))
    model = inject_adapter_in_model(LoraConfig(target_modules=["q", "k"]), Together())

    in_use, (note,) = fuse([FusedLora()], list(model.modules()), CPU, torch.float32, Axis())

    assert in_use == []
    assert note.startswith("Training without the fused lora: the output is off by")
