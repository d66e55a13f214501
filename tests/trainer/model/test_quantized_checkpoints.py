"""Checkpoints that are published quantized have the values that their own libraries give them."""

import json

import pytest
import torch
from safetensors.torch import load_file
from upath import UPath

from finetune_api.errors import JobError
from finetune_trainer.data.sources.model_facts import facts_of
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model import dequantizing
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.stock import load_stock
from support.engines import Case
from support.exports import logits_of, tensors_in, token_job, train_for_logits
from support.models import save_tiny_model
from support.quantized import FORMATS, WIDE, load_model, replace_weights, save_quantized, with_peft
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([2, 45, 5, 31])


@pytest.mark.parametrize("kind", FORMATS)
def test_the_weights_and_the_facts_are_those_of_the_plain_model(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(dequantizing, "_VALUES_AT_ONCE", 7 * 64)
    stock = save_quantized(tmp_path, kind)
    architecture = find_architecture(tmp_path, CAUSAL_LM, trust_remote_code=False)
    options = {"device": torch.device("cpu"), "dtype": torch.float32, "trust_code": False, "quantization": None}
    model = load_stock(architecture, tmp_path, adapter=None, vocabulary_size=None, **options)

    # compressed-tensors unpacks NVFP4 in bf16.
    tolerance = 1e-2 if kind == "nvfp4" else 1e-6
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=tolerance, atol=0)
    model.save_pretrained(tmp_path / "dequantized")
    folders = [ModelFolder(UPath(folder), trust_code=False) for folder in (tmp_path, tmp_path / "dequantized")]
    folders[0].check_weights()
    assert facts_of(folders[0]) == facts_of(folders[1])


@pytest.mark.parametrize("kind", ["bitsandbytes", "fp8", "mxfp4", "int4 with zero points"])
def test_each_format_trains_in_shards_and_exports_plain_weights(tmp_path, kind):
    stock = save_quantized(tmp_path / "base", kind).requires_grad_()
    job = token_job(tmp_path, "job", training={"batchSize": 4, "shuffle": False})
    logits = train_for_logits(job, ranks=2)

    loss, gradients = stock_step(stock, random_rows([9, 20, 5, 14], vocabulary=64))
    norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm().item()
    assert (job.metrics()[0]["loss"], job.metrics()[0]["gradNorm"]) == pytest.approx((loss, norm), rel=1e-4)
    exported = job.output / "model"
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
    assert {tensor.dtype for tensor in tensors_in(exported).values()} == {torch.float32}
    torch.testing.assert_close(logits_of(load_model(exported)), logits, rtol=1e-4, atol=1e-4)
    assert job.record()["exportChecks"]["model"]["loadedLoss"]


def test_a_bitsandbytes_checkpoint_keeps_its_codes_under_nf4(tmp_path):
    save_quantized(tmp_path, "bitsandbytes")
    stock, adapters = with_peft(load_model(tmp_path).train(), "all-linear")
    spec = {"model": {"quantization": "nf4"}, "lora": {"rank": 4, "alpha": 8}}
    record = Case(tmp_path, ROWS, spec, adapters=adapters).train(3)

    assert_matches_stock(record.result(), stock_step(stock, ROWS))
    codes = record.final["base_model.model.model.layers.1.mlp.down_proj.base_layer.weight_codes"]
    assert torch.equal(codes.flatten(), tensors_in(tmp_path)["model.layers.1.mlp.down_proj.weight"].flatten())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "gptq", "bits": 4}, "with gptq; name the unquantized model"),
        ({"quant_method": "awq"}, "with awq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes in 8 bits"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "in the format marlin-24"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized", "transform_config": {"a": 1}}, "rotation"),
        ({"quant_method": "fp8"}, "q_proj.weight is F8_E4M3"),
        (None, "q_proj.weight is F8_E4M3"),
    ],
)
def test_other_schemes_and_codes_without_scales_are_refused_in_preparation(tmp_path, settings, words):
    base = save_tiny_model(tmp_path / "base", **WIDE)
    tensors, name = load_file(base / "model.safetensors"), "model.layers.0.self_attn.q_proj.weight"
    replace_weights(base, tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, settings)

    with pytest.raises(JobError, match=f"spec.model.uri: .*{words}"):
        token_job(tmp_path, "job").planned()
