"""`lora.targetPattern`, `lora.trainModules` and `training.freeze` against PEFT and stock transformers."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model

from finetune_trainer.model.quantized_targets import round_weights
from support.architectures import load_stock, save_tiny_checkpoint
from support.engines import Case, use_gpu_fusions
from support.models import save_tiny_model, tiny_model
from support.stock import assert_matches_stock, random_rows, stock_step

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")]

ROWS = random_rows([2, 45, 5, 31], vocabulary=64)
LORA = {"rank": 4, "alpha": 8}
SHARDED = {"activationCheckpointing": True}
REPLICATED = {"shardSize": 1, "keepGathered": True}


def adapted_by_peft(model, targets, saved=None):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, modules_to_save=saved, init_lora_weights=False)
    model = get_peft_model(model, config)
    return model, {name: weight.detach() for name, weight in model.named_parameters() if ".lora_" in name}


def peft_step(model):
    loss, gradients = stock_step(model, ROWS)
    return loss, {name.replace(".modules_to_save.default", ""): own for name, own in gradients.items()}


def frozen_by(model, patterns):
    for name, weight in model.named_parameters(remove_duplicate=False):
        if any(re.fullmatch(pattern, name) for pattern in patterns):
            weight.requires_grad_(False)
    return model


@pytest.mark.parametrize(("pattern", "ranks"), [(r".*\.(q|v)_proj", 1), (r"model\.layers\.[23]\.mlp\.(?!act)\w+", 2)])
def test_a_pattern_adapts_what_peft_adapts(tmp_path, pattern, ranks):
    stock, adapters = adapted_by_peft(tiny_model(num_hidden_layers=4), pattern)
    spec = {"lora": LORA | {"targetPattern": pattern}}

    record = Case(save_tiny_model(tmp_path, num_hidden_layers=4), ROWS, spec, adapters=adapters).train(ranks)

    assert_matches_stock(record.result(), peft_step(stock))


def test_a_pattern_reads_the_names_of_a_wrapper(tmp_path):
    save_tiny_checkpoint("gemma3", tmp_path)
    pattern = r"model\.language_model\.layers\.1\..*\.(q|up)_proj"
    stock, adapters = adapted_by_peft(load_stock(tmp_path), pattern)

    record = Case(tmp_path, ROWS, {"lora": LORA | {"targetPattern": pattern}}, adapters=adapters).train()

    assert_matches_stock(record.result(), peft_step(stock))


@pytest.mark.parametrize(
    ("family", "saved", "ranks", "plan"),
    [
        ("llama", ["embed_tokens"], 1, {}),
        ("llama", ["lm_head", "embed_tokens", "norm"], 2, REPLICATED),
        ("gemma3_text", ["lm_head", "input_layernorm", "layers.1.mlp"], 2, SHARDED),
    ],
)
def test_whole_modules_train_as_pefts_copies_do(tmp_path, monkeypatch, family, saved, ranks, plan):
    use_gpu_fusions(monkeypatch)
    stock, adapters = adapted_by_peft(tiny_model(family), ["q_proj", "up_proj"], saved)
    spec = {"lora": LORA | {"targetModules": ["q_proj", "up_proj"], "trainModules": saved}}

    record = Case(save_tiny_model(tmp_path, family), ROWS, spec, plan, adapters=adapters).train(ranks)

    assert "rms-norm" in record.runtime.fused_layers
    assert_matches_stock(record.result(), peft_step(stock))


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_whole_modules_are_not_quantized(tmp_path, quantization):
    wide = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128}
    base = tiny_model(**wide)
    round_weights(base, quantization, torch.float32)
    base.model.layers[0].mlp = tiny_model(**wide).model.layers[0].mlp
    stock, adapters = adapted_by_peft(base, ["q_proj"], ["layers.0.mlp"])
    lora = LORA | {"targetModules": ["q_proj"], "trainModules": ["layers.0.mlp"]}
    spec = {"model": {"quantization": quantization}, "lora": lora}

    record = Case(save_tiny_model(tmp_path, **wide), ROWS, spec, adapters=adapters).train(2)

    assert_matches_stock(record.result(), peft_step(stock))


@pytest.mark.parametrize(
    ("family", "patterns", "ranks", "plan"),
    [
        ("llama", [r"lm_head\.weight", r".*norm.*", r".*\.3\.mlp\.up_proj.*"], 1, {}),
        ("llama", [r"model\.embed_tokens\..*", r"model\.layers\.[0-2]\..*"], 2, SHARDED),
        ("mistral", [r"model\..*"], 2, {"keepGathered": True}),
        ("mixtral", [r".*\.experts\.down_proj", r".*\.gate\.weight"], 2, {}),
    ],
)
def test_frozen_weights_get_no_gradient_and_stay(tmp_path, monkeypatch, family, patterns, ranks, plan):
    use_gpu_fusions(monkeypatch)
    stock = frozen_by(tiny_model(family, num_hidden_layers=4), patterns)
    spec = {"training": {"freeze": patterns, "weightDecay": 0.1}}

    record = Case(save_tiny_model(tmp_path, family, num_hidden_layers=4), ROWS, spec, plan).train(ranks)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    for name, weight in stock.named_parameters():
        assert torch.equal(record.final[name], weight) != weight.requires_grad, name


@pytest.mark.parametrize(("method", "ranks"), [("freeze", 2), ("trainModules", 1)])
def test_in_bf16_only_the_trained_weights_are_held_in_fp32(tmp_path, method, ranks):
    patterns, saved = [r"lm_head.*", r".*\.0\..*"], ["embed_tokens", "norm"]

    def stock(dtype):
        if method == "freeze":
            return frozen_by(tiny_model().to(dtype), patterns), {}
        model, adapters = adapted_by_peft(tiny_model(), ["q_proj"], saved)
        return model.to(dtype), adapters

    spec = {"lora": LORA | {"targetModules": ["q_proj"], "trainModules": saved}}
    spec = {"training": {"freeze": patterns}} if method == "freeze" else spec
    (exact_model, adapters), (rounded_model, _) = stock(torch.float32), stock(torch.bfloat16)

    record = Case(save_tiny_model(tmp_path), ROWS, spec, {"precision": "bf16"}, adapters=adapters).train(ranks)

    (_, exact), (_, rounded), (_, found) = peft_step(exact_model), peft_step(rounded_model), record.result()
    assert {name for name, weight in record.final.items() if weight.dtype == torch.float32} == exact.keys()
    for name, gradient in exact.items():
        assert (found[name] - gradient).norm() <= 2 * (rounded[name] - gradient).norm() < gradient.norm() / 2, name
