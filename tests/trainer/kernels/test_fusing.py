"""Fused layers match the models' own, and only layers with the very same code are fused.

The GPU's fused layers are plain functions that torch.compile turns into kernels. The tests here run or trace them.
`benchmarks/fused_layers.py` also generates their code.
"""

from importlib import import_module

import pytest
import torch
from peft import LoraConfig, get_peft_model

from finetune_trainer.base.comparison import gradients_of, random_input, randomize, relative_errors
from finetune_trainer.base.mesh import Axis
from finetune_trainer.kernels.cpu.layers import CpuGate, CpuRmsNorm
from finetune_trainer.kernels.layers.adapted_linear import FusedLora
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.fusion import fuse
from finetune_trainer.kernels.layers.gate import FusedGate
from finetune_trainer.kernels.layers.gated_norm import FusedGatedRmsNorm
from finetune_trainer.kernels.layers.norm import FusedRmsNorm
from finetune_trainer.model.transforms import fusing
from support.engines import Case, use_gpu_fusions
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step
from support.tracing import skip_code_generation

CPU = torch.device("cpu")
ROWS = random_rows([2, 45, 5, 31])
ALL = ["rms-norm", "gated-activation", "rope", "cross-entropy"]


def adapted_llama(**settings):
    return get_peft_model(tiny_model(), LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj"], **settings))


def first_layer(fusion, model):
    layer = fusion.layers_by_variant(model.modules())[0][0]
    randomize(layer)
    return layer


def fused_classes(model):
    return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}


@pytest.mark.parametrize("shape", [(), (5,), (0,), (1, 7), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("kind", [FusedLora, CpuGate, CpuRmsNorm, FusedGate, FusedRmsNorm])
def test_output_and_gradients_are_the_layers_own(monkeypatch, kind, shape):
    use_gpu_fusions(monkeypatch)
    fusion = kind()
    layer = first_layer(fusion, adapted_llama() if kind is FusedLora else tiny_model())
    x = random_input(*shape, 48, device=CPU, dtype=torch.float32)
    inputs = {"x": x} | {name: weight for name, weight in layer.named_parameters() if weight.requires_grad}

    fused, stock = (gradients_of(output, inputs) for output in (fusion.forward(layer, x), layer(x)))

    if x.numel():
        assert max(relative_errors(fused, stock).values()) < 1e-5
    else:  # An expert that got no token.
        torch.testing.assert_close(fused, stock)


@pytest.mark.parametrize(
    ("model", "name", "options"),
    [
        ("bamba", "Bamba", {"group_size": 16}),
        ("falcon_h1", "FalconH1", {"n_groups": 2, "norm_before_gate": False}),
        ("falcon_h1", "FalconH1", {"n_groups": 3, "norm_before_gate": True}),
        ("qwen3_next", "Qwen3Next", {}),
        ("lara_mini", "LaraMini", {}),
    ],
)
def test_every_kind_of_gated_norm_is_fused_and_passes_its_check(monkeypatch, model, name, options):
    use_gpu_fusions(monkeypatch)
    norm = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), f"{name}RMSNormGated")(48, **options)

    assert fuse([FusedGatedRmsNorm()], [norm], CPU, torch.float32, Axis()) == (["gated-rms-norm"], [])


def test_the_fused_adapter_follows_pefts_switches():
    model, tokens = adapted_llama(lora_dropout=0.5), torch.arange(9)[None]
    randomize(model)

    def logits_on_and_off():
        torch.manual_seed(0)
        on = model.train()(input_ids=tokens).logits
        with model.disable_adapter():
            return on, model.eval()(input_ids=tokens).logits

    stock = logits_on_and_off()
    assert fuse([FusedLora()], list(model.modules()), CPU, torch.float32, Axis()) == (["lora"], [])

    torch.testing.assert_close(logits_on_and_off(), stock)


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

    fuse(fusing.fusions_for(CPU, torch.float32), list(model.modules()), CPU, torch.float32, Axis())

    assert fused_classes(model) == expected


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3", ALL),
        ("gemma3_text", ALL),
        ("gemma2", ALL),
        ("qwen3_5_text", ["rms-norm", "gated-rms-norm", "gated-activation", "cross-entropy"]),
        ("gpt_oss", ["rms-norm", "expert-activation", "cross-entropy"]),
        ("cohere", ["gated-activation", "cross-entropy"]),  # Its RoPE has Llama's name, and interleaves.
    ],
)
def test_a_step_with_the_gpus_fused_layers_matches_stock(tmp_path, monkeypatch, family, expected):
    use_gpu_fusions(monkeypatch)

    record = Case(
        save_tiny_model(tmp_path, family), ROWS, plan={"activationCheckpointing": True, "attention": "eager"}
    ).train()

    assert (record.runtime.fused_layers, record.runtime.notes) == (expected, [])
    assert_matches_stock(record.result(), stock_step(tiny_model(family), ROWS))


@pytest.mark.slow
def test_training_compiles_no_kernel_but_those_that_were_checked(tmp_path, monkeypatch):
    graphs = skip_code_generation(monkeypatch)
    use_gpu_fusions(monkeypatch, compiled=True)
    case = Case(save_tiny_model(tmp_path), random_rows([9, 14, 30, 5, 21, 40, 2]), {"training": {"batchSize": 2}})

    def train():
        trainer = case.trainer()
        checked = len(graphs)
        for step in range(1, 5):
            trainer.step(step)
        return trainer.engine.runtime, checked, len(graphs)

    ((runtime, checked, last),) = run_ranks(1, train)

    assert runtime.fused_layers == ALL
    assert 0 < checked == last


def test_a_fusion_that_differs_is_left_out_with_a_note(tmp_path, monkeypatch):
    normalize = CpuRmsNorm.normalize
    monkeypatch.setattr(CpuRmsNorm, "normalize", lambda *arguments: normalize(*arguments) * 1.01)

    record = Case(save_tiny_model(tmp_path), ROWS).train()

    assert record.runtime.fused_layers == ["gated-activation"]
    # The comparison's floor takes a little off the 1% that was put in.
    assert record.runtime.notes == ["Training without the fused rms-norm: the output is off by 0.99%."]
    assert_matches_stock(record.result(), stock_step(tiny_model(), ROWS))


def test_an_adapter_far_smaller_than_bf16s_rounding_still_moves_the_output_by_its_share():
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(256, 256))
    (layer,) = get_peft_model(base, LoraConfig(r=4, lora_alpha=4, target_modules=["0"])).base_model.model.bfloat16()
    x = torch.randn(512, 256, dtype=torch.bfloat16)
    with torch.no_grad():
        before = FusedLora().forward(layer, x)
        layer.lora_B.default.weight.normal_(std=2e-4)
        change = (FusedLora().forward(layer, x) - before).float()
        wanted = layer.float().lora_B.default(layer.lora_A.default(x.float()))

    assert float((change * wanted).sum() / wanted.square().sum()) == pytest.approx(1, abs=0.05)


def test_without_a_compiler_one_note_names_all_that_is_left_out(tmp_path, monkeypatch):
    def launch(*_):
        raise RuntimeError("Failed to find C compiler.")

    use_gpu_fusions(monkeypatch)
    monkeypatch.setattr(TokenwiseKernel, "launch", launch)

    record = Case(save_tiny_model(tmp_path), ROWS, {"lora": {}}).train()

    assert record.runtime.fused_layers == ["lora"]
    assert record.runtime.notes == [
        f"Training without the fused {', '.join(ALL)}: RuntimeError: Failed to find C compiler."
    ]


@pytest.mark.parametrize(
    ("precision", "expected"), [("fp32", ["lora", "rms-norm", "gated-activation"]), ("bf16", ["lora"])]
)
def test_what_a_job_fuses_on_cpu(tmp_path, precision, expected):
    record = Case(save_tiny_model(tmp_path), random_rows([9]), {"lora": {}}, {"precision": precision}).train()

    assert record.runtime.fused_layers == expected


def test_adapters_on_layers_that_are_sharded_one_by_one_still_train_alike(tmp_path):
    folder, rows = save_tiny_model(tmp_path), random_rows([9, 14])
    by_layer = Case(folder, rows, {"lora": {}, "runtime": {"fsdpWrap": ["Linear"]}}).train(2)

    assert_matches_stock(by_layer.result(), Case(folder, rows, {"lora": {}}).train().result())
