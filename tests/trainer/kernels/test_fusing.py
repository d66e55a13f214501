"""Fused layers match their own forward, and only layers with the very same code are fused."""

from dataclasses import replace

import pytest
import torch

from finetune_trainer.base.comparison import gradients_of, mismatch, randomize
from finetune_trainer.kernels.cpu.gate import SILU_GATE
from finetune_trainer.kernels.cpu.norm import RMS_NORM
from finetune_trainer.kernels.layers.adapted_linear import ADAPTED_LINEAR
from finetune_trainer.kernels.layers.fusing import SAMPLE_WIDTH, fuse
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows

CPU = torch.device("cpu")
FUSIONS = {"adapter": ADAPTED_LINEAR, "gate": SILU_GATE, "norm": RMS_NORM}


def fused_classes(model):
    return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}


@pytest.mark.parametrize("shape", [(), (5,), (1, 7), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)
def test_output_and_gradients_are_the_layers_own(fusion, shape):
    layer, x = fusion.sample(), torch.randn(*shape, SAMPLE_WIDTH, generator=torch.Generator().manual_seed(0))
    randomize(layer)
    inputs = {"x": x.requires_grad_()} | {name: p for name, p in layer.named_parameters() if p.requires_grad}
    stock = gradients_of(layer(x), inputs)

    fuse(fusion, [layer], CPU, torch.float32)

    assert fused_classes(layer)
    assert mismatch(gradients_of(layer(x), inputs), stock, 1e-5) is None


@pytest.mark.parametrize("fusion", FUSIONS.values(), ids=FUSIONS)
def test_an_expert_that_gets_no_token_gives_no_row(fusion):
    layer, x = fusion.sample(), torch.empty(0, SAMPLE_WIDTH, requires_grad=True)

    output = fusion.forward(layer, x)
    output.sum().backward()

    assert (output.shape, x.grad.shape) == (layer(x).shape, x.shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_adapter_passes_its_check_in_half_precision(dtype):
    layer = ADAPTED_LINEAR.sample()

    fuse(ADAPTED_LINEAR, [layer], CPU, dtype)

    assert fused_classes(layer) == {"Linear"}


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("qwen3", {}, {"Qwen3RMSNorm", "Qwen3MLP"}),
        ("llama", {"hidden_act": "gelu"}, {"LlamaRMSNorm"}),
        ("gemma2", {}, set()),  # Its norm adds one to the weight.
    ],
)
def test_layers_are_known_by_their_code_and_not_their_name(family, settings, expected):
    model = tiny_model(family, **settings)

    for fusion in (RMS_NORM, SILU_GATE):
        fuse(fusion, model.modules(), CPU, torch.float32)

    assert fused_classes(model) == expected


def test_a_fusion_that_fails_its_check_is_left_out_and_reported(caplog):
    wrong = replace(RMS_NORM, forward=lambda norm, x: RMS_NORM.forward(norm, x) * 1.01)
    model = tiny_model()

    fuse(wrong, model.modules(), CPU, torch.float32)

    assert not fused_classes(model)
    assert "LlamaRMSNorm keeps its own forward" in caplog.text


def test_a_job_fuses_all_three(tmp_path):
    case = Case(save_tiny_model(tmp_path), random_rows([9]), {"lora": {}})

    assert run_ranks(1, lambda: fused_classes(case.engine().model)) == [{"Linear", "LlamaMLP", "LlamaRMSNorm"}]


def test_adapters_on_layers_that_are_sharded_one_by_one_still_train_alike(tmp_path):
    folder, rows = save_tiny_model(tmp_path), random_rows([9, 14])
    by_layer = Case(folder, rows, {"lora": {}, "runtime": {"fsdpWrap": ["Linear"]}}).train(2)

    assert_matches_stock(by_layer.result(), Case(folder, rows, {"lora": {}}).train().result())
