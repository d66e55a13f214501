"""Adapters as other tools save them, and jobs that start from one."""

import json
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from support.architectures import load_stock
from support.exports import TOKENS_HELD_OUT, tensors_in, token_job
from support.stock import random_rows, stock_loss

ROWS = random_rows([9, 20, 5, 14], vocabulary=64)


def child(folder, uri, name="child", **sections):
    """Its held-out rows are ROWS, so its loss before step 1 shows which model it has loaded."""
    return token_job(folder, name, model={"uri": str(uri)}, dataset=TOKENS_HELD_OUT, **sections)


def assert_started_from(job, model):
    assert job.record()["evalLossBefore"] == pytest.approx(stock_loss(model.eval(), ROWS).item(), rel=1e-5)


def save_adapter(folder, vocabulary=None, **settings):
    """PEFT's model on `folder`/base, after a resize to `vocabulary`, with weights that are moved as if trained."""
    torch.manual_seed(0)
    base = load_stock(folder / "base")
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):  # PEFT warns of many things that people do anyway.
        model = get_peft_model(base, LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn_like(weight)
        model.save_pretrained(folder / "adapter")
    return model.eval()


def save_adapter_on_files(folder, targets):
    """An adapter as PEFT made it on transformers 4, whose layers had the names that they have in the base's files.

    Returns the base with each update added to its tensor in those files.
    """
    torch.manual_seed(0)
    tensors, factors = tensors_in(folder / "base"), {}
    for name, weight in tensors.items():
        if name.endswith(tuple(f".{target}.weight" for target in targets)):
            down, up = 0.1 * torch.randn(3, weight.size(1)), 0.1 * torch.randn(len(weight), 3)
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
            tensors[name] = weight + 2 * up @ down
    settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "target_modules": targets}
    for name, content in (("adapter", factors), ("expected", tensors)):
        (folder / name).mkdir()
        save_file(content, folder / name / ("adapter_model.safetensors" if name == "adapter" else "model.safetensors"))
    settings["base_model_name_or_path"] = str(folder / "base")
    (folder / "adapter/adapter_config.json").write_text(json.dumps(settings))
    (folder / "expected/config.json").write_bytes((folder / "base/config.json").read_bytes())
    return load_stock(folder / "expected")
