"""FP8 in emulation, against torchao's own layers in stock transformers."""

import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from finetune_api.errors import JobError
from finetune_api.kernels import has_fp8
from finetune_api.process import import_torchao
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import CheckFailed, gradients_of, random_input
from finetune_trainer.base.devices import gpu_architecture_of
from finetune_trainer.checks.step import gradient_errors
from finetune_trainer.kernels import fp8
from finetune_trainer.kernels.fp8_check import check_fp8
from finetune_trainer.model.assembly import build_model
from finetune_trainer.model.transforms.fp8 import _chosen_layers
from finetune_trainer.training import engine
from support.engines import Case
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.runs import TinyJob
from support.stock import random_rows, stock_step, with_random_adapters

CPU = torch.device("cpu")
ROWS = random_rows([9, 40, 23, 31])
FP8 = {"precision": "fp8"}
LORA = {"rank": 4, "alpha": 8}
WIDE = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 3}
WIDE |= {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 64}


@pytest.fixture
def float8():
    import_torchao()
    return import_module("torchao.float8")


def with_torchaos_layers(float8, module):
    config = replace(float8.Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
    return float8.convert_to_float8_training(module, config=config)


def test_a_layer_gives_torchaos_output_and_input_gradient_and_the_weight_gradient_of_bf16(float8):
    plain = nn.Linear(64, 48, dtype=torch.bfloat16)
    own, torchaos = deepcopy(plain), with_torchaos_layers(float8, deepcopy(plain))
    fp8.multiply_in_fp8(own)
    x = random_input(3, 7, 64, device=CPU, dtype=torch.bfloat16)

    found, expected, in_bf16 = (
        gradients_of(layer(x), {"x": x, **dict(layer.named_parameters())}) for layer in (own, torchaos, plain)
    )

    of_weight = "the gradient of weight"
    torch.testing.assert_close(found, expected | {of_weight: in_bf16[of_weight]}, rtol=0, atol=0)
    assert not torch.equal(found["the output"], in_bf16["the output"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "ranks", "plan"),
    [(None, 2, {"contextParallel": 2, "activationCheckpointing": True}), (LORA, 1, {})],
    ids=["full", "lora"],
)
def test_a_step_is_about_as_far_from_fp32_as_torchaos(float8, tmp_path, monkeypatch, lora, ranks, plan):
    folder = save_tiny_model(tmp_path, "llama", attention_bias=True)

    def stock(dtype):
        model, adapters = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), {}
        if dtype == torch.bfloat16:
            with_torchaos_layers(float8, model.model.layers)
        if lora:
            model, adapters = with_random_adapters(model, **lora)
        return stock_step(model, ROWS)[1], adapters

    (exact, adapters), (torchaos, _) = stock(torch.float32), stock(torch.bfloat16)
    monkeypatch.setattr(engine, "build_model", lambda *own: build_model(*own[:2], replace(own[2], fp8_everywhere=True)))
    record = Case(folder, ROWS, {"lora": lora}, FP8 | plan, adapters=adapters).train(ranks)

    found, allowed = gradient_errors(record.gradients[0], exact), gradient_errors(torchaos, exact)
    assert {name: own for name, own in found.items() if not own <= 2 * allowed[name]} == {}
    assert sum(found.values()) > sum(allowed.values()) / 2, "a step in bf16 would be this close"
    assert "fp8" in record.runtime.fused_layers


@pytest.mark.slow
def test_only_the_steps_of_large_layers_change(tmp_path):
    folder = save_tiny_model(tmp_path, "llama", **WIDE)

    def train(precision):
        trainer = Case(folder, ROWS[:1], plan={"precision": precision}, eval_rows=ROWS[:1]).trainer()
        model = trainer.engine.model
        in_fp8 = [name for name, layer in model.named_modules() if fp8.is_in_fp8(layer)]
        return (
            in_fp8,
            trainer.evaluate(0).loss,
            trainer.step(1).loss,
            {name: own.dtype for name, own in model.state_dict().items()},
        )

    ((in_fp8, held_out, loss, kept),), ((_, bf16_held_out, bf16_loss, bf16_kept),) = (
        run_ranks(1, train, precision) for precision in ("fp8", "bf16")
    )

    assert in_fp8 == [f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")]
    assert (held_out, kept) == (bf16_held_out, bf16_kept)
    assert 0 < abs(loss / bf16_loss - 1) < 0.05


def test_attention_and_experts_stay_in_bf16_as_remote_code_builds_them():
    def block():
        attention = type("OwnFlashAttention2", (nn.Sequential,), {})
        layers = [nn.Linear(1024, 1024, device="meta") for _ in range(3)]
        return nn.ModuleDict({"mixer": attention(layers[0]), "experts": nn.ModuleList(layers[1:2]), "mlp": layers[2]})

    blocks = nn.ModuleList(block() for _ in range(3))
    settings = SimpleNamespace(fp8_everywhere=False)
    build = SimpleNamespace(hf_model=blocks, blocks=list(blocks), kept_in_fp32=set(), settings=settings)

    assert _chosen_layers(build) == [blocks[1].mlp]


def _one_scale_for_all_rows(monkeypatch, float8):
    scaling = float8.float8_scaling_utils
    cast = scaling.hp_tensor_to_float8_dynamic
    shared = {"scaling_granularity": float8.ScalingGranularity.TENSORWISE, "axiswise_dim": None}
    monkeypatch.setattr(scaling, "hp_tensor_to_float8_dynamic", lambda *args, **own: cast(*args, **own | shared))


def _two_bits_of_mantissa(monkeypatch, float8):
    monkeypatch.setattr(float8.config, "e4m3_dtype", torch.float8_e5m2)


def _gradient_three_percent_too_large(monkeypatch, float8):
    right = fp8._input_gradient
    monkeypatch.setattr(fp8, "_input_gradient", lambda *args: right(*args) * 1.03)


@pytest.mark.parametrize("plant", [_one_scale_for_all_rows, _two_bits_of_mantissa, _gradient_three_percent_too_large])
def test_the_check_of_the_matmuls_catches_a_fault(monkeypatch, float8, plant):
    check_fp8((96, 64), CPU)
    plant(monkeypatch, float8)

    with pytest.raises(CheckFailed, match="away from bf16's"):
        check_fp8((96, 64), CPU)


@pytest.mark.slow
def test_a_job_whose_fp8_layers_pass_on_a_wrong_gradient_is_refused(tmp_path, monkeypatch):
    right = fp8._Linear.backward

    def wrong(*args):
        d_x, d_weight = right(*args)
        return d_x, d_weight * 1.3

    monkeypatch.setattr(fp8._Linear, "backward", wrong)

    with pytest.raises(JobError, match=r"in fp8 differs.*set runtime.precision to bf16") as raised:
        Case(save_tiny_model(tmp_path, "llama"), ROWS, plan=FP8).train()
    assert raised.value.reason == Reason.KERNEL_CHECK_FAILED


@pytest.mark.slow
def test_a_process_that_needs_no_fp8_does_not_import_torchao():
    """Its import would initialise CUDA and print warnings."""
    program = (
        "from finetune_api.process import prepare_process; prepare_process();"
        "import sys, finetune_trainer.training.engine; print(any(name.startswith('torchao.') for name in sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, stderr=subprocess.STDOUT) == "False\n"


@pytest.mark.gpu
@pytest.mark.parametrize("sections", [{}, {"lora": LORA}], ids=["full", "lora"])
def test_a_job_on_a_gpu_follows_the_curve_of_bf16_and_exports_the_same_types(tmp_path, sections):
    (architecture,) = run_ranks(1, gpu_architecture_of, torch.device("cuda"))
    if not has_fp8(architecture):
        pytest.skip(f"{architecture} has no FP8")
    training = {"maxSteps": 2, "learningRate": 1e-4}
    in_bf16 = TinyJob.create(tmp_path, model_settings=WIDE, training=training, **sections)
    in_fp8 = in_bf16.variant("fp8", runtime={"precision": "fp8"})

    for job in (in_bf16, in_fp8):
        subprocess.run(job.command(), check=True)

    found, expected = ([line["loss"] for line in job.metrics()] for job in (in_fp8, in_bf16))
    assert found != expected
    assert found == pytest.approx(expected, rel=0.01)
    assert "fp8" in in_fp8.record()["runtime"]["fusedLayers"]
    assert {name: own.dtype for name, own in in_fp8.weights().items()} == {
        name: own.dtype for name, own in in_bf16.weights().items()
    }
