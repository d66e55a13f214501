"""Jobs that start from an adapter which resizes the vocabulary, unties the head or changes a tower."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from finetune_api.errors import JobError
from finetune_trainer.data.sources.model_parts import is_unused
from support.adapters import ROWS, assert_started_from, child, save_adapter, save_adapter_on_files
from support.architectures import load_stock
from support.commands import finetune
from support.data import jsonl
from support.exports import tensors_in
from support.images import save_picture, save_vision_model, stock_image_loss, turn
from support.models import save_tiny_model
from support.stock import stock_loss

pytestmark = pytest.mark.slow


def assert_ended_as(job, model):
    assert stock_loss(model.eval(), ROWS).item() == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-4)


def assert_checkpoint_exports_the_same(job, folder):
    assert finetune("export", job.output, "--to", folder).code == 0
    torch.testing.assert_close(tensors_in(folder), job.weights(), rtol=0, atol=0)


def test_an_adapter_with_its_own_head_and_fewer_rows_gives_an_untied_model_of_that_size(tmp_path, caplog):
    save_tiny_model(tmp_path / "base")
    foreign = save_adapter(tmp_path, vocabulary=501, modules_to_save=["embed_tokens", "lm_head"])
    (tmp_path / "adapter/customers.csv").write_text("private")
    caplog.set_level("INFO", "finetune_trainer")
    job = child(tmp_path, tmp_path / "adapter")
    job.train(2)

    assert "type is unknown: customers.csv" in caplog.text
    assert not list(job.output.rglob("customers.csv"))
    config = json.loads((job.output / "model/config.json").read_text())
    assert (config["tie_word_embeddings"], config["vocab_size"]) == (False, 501)
    assert not job.record()["facts"]["model"]["tiedEmbeddings"]
    assert_started_from(job, foreign)
    assert_ended_as(job, load_stock(job.output / "model"))
    assert_checkpoint_exports_the_same(job, tmp_path / "again")


@pytest.mark.parametrize(("vocabulary", "settings"), [(515, {"trainable_token_indices": [5, 513]}), (500, {})])
def test_lora_goes_on_from_an_adapter_that_was_saved_with_resized_tables(tmp_path, vocabulary, settings):
    save_tiny_model(tmp_path / "base")
    foreign = save_adapter(tmp_path, vocabulary, **settings)
    job = child(tmp_path, tmp_path / "adapter", lora={})
    job.train()

    base = load_stock(job.base)
    base.resize_token_embeddings(vocabulary)
    assert_started_from(job, foreign)
    assert_ended_as(job, PeftModel.from_pretrained(base, str(job.output / "model")).merge_and_unload())


def test_lora_is_refused_if_the_saved_table_is_not_the_bases(tmp_path):
    save_tiny_model(tmp_path / "base")
    save_adapter(tmp_path, vocabulary=500)
    file = shutil.move(tmp_path / "adapter/adapter_model.safetensors", tmp_path)
    tensors = load_file(file)
    for name in ("model.embed_tokens", "lm_head"):
        tensors[f"base_model.model.{name}.weight"][7] = 0
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")

    with pytest.raises(JobError, match=r"embed_tokens\.weight is not the base's; remove lora"):
        child(tmp_path, tmp_path / "adapter", lora={}).train()


def test_an_adapter_for_each_expert_is_refused_for_more_lora_in_preparation(tmp_path):
    save_tiny_model(tmp_path / "base", "mixtral")
    save_adapter_on_files(tmp_path, ["q_proj", "w1", "w2", "w3"])

    with pytest.raises(JobError, match="older PEFT; remove lora"):
        child(tmp_path, tmp_path / "adapter", lora={}).planned()


@pytest.mark.parametrize(
    ("settings", "sections"),
    [
        ({"modules_to_save": ["multi_modal_projector"]}, {}),
        ({"use_rslora": True}, {"lora": {}, "output": {"merged": True}}),
    ],
)
def test_a_changed_tower_sees_the_images_and_is_exported(tmp_path, settings, sections):
    save_vision_model(tmp_path / "base", "gemma3")
    foreign = save_adapter(tmp_path, target_modules=["q_proj", "fc1"], **settings)
    rows = [{"messages": [turn("user", None, "What is it?"), turn("assistant", "cat")], "images": ["cat.png"]}]
    save_picture(tmp_path / "cat.png")
    (tmp_path / "rows.jsonl").write_text(jsonl(rows))
    job = child(tmp_path, tmp_path / "adapter")
    job = job.variant("child", dataset={"uri": "rows.jsonl", "evalUri": None}, **sections)
    job.train()

    loss = stock_image_loss(foreign, AutoProcessor.from_pretrained(job.base), rows, tmp_path)
    assert job.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    tower = {
        name: own for name, own in foreign.merge_and_unload().state_dict().items() if is_unused(name, multimodal=True)
    }
    exports = [load_stock(job.output / ("merged" if sections else "model"))]
    if sections:
        exports.append(PeftModel.from_pretrained(load_stock(job.base), str(job.output / "model")).merge_and_unload())
    for model in exports:
        torch.testing.assert_close({name: model.get_parameter(name) for name in tower}, tower)
    assert_checkpoint_exports_the_same(job, tmp_path / "from-its-copy")
    shutil.rmtree(job.output / ".work")
    assert_checkpoint_exports_the_same(job, tmp_path / "from-the-original")
