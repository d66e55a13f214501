"""A job starts from an output, a checkpoint or an adapter, and sees the model that stock PEFT would load."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from finetune_api.errors import JobError, NotMounted
from support.adapters import ROWS, assert_started_from, child, save_adapter
from support.architectures import load_stock
from support.commands import finetune
from support.exports import TOKENS_HELD_OUT, load_adapter, logits_of, token_job, train_for_logits
from support.hub import hub  # noqa: F401
from support.models import save_tiny_model
from support.runs import TinyJob, kill_at
from support.stock import stock_loss

pytestmark = pytest.mark.slow

LORA = {"rank": 4, "alpha": 8}


def save_foreign_adapter(folder, family="llama", **settings):
    save_tiny_model(folder / "base", family)
    return save_adapter(folder, **settings)


def test_a_full_run_goes_on_from_an_output_and_from_a_checkpoint(tmp_path):
    save_tiny_model(tmp_path / "base")
    first = token_job(tmp_path, "first", dataset=TOKENS_HELD_OUT, checkpoint={"everySteps": 1})
    first.train(2)

    again = child(tmp_path, first.output)
    again.train()
    assert_started_from(again, load_stock(first.output / "model"))
    assert {"name": "first", "step": 2}.items() <= again.record()["parent"].items()

    earlier = child(tmp_path, first.output / "checkpoints" / first.checkpoints()[0], "earlier")
    earlier = earlier.variant("earlier", checkpoint={"everySteps": 1})
    with pytest.raises(Exception, match="Killed"):
        earlier.train(before=kill_at(2, "saving"))
    assert earlier.record()["evalLossBefore"] == pytest.approx(first.metrics()[0]["evalLoss"], rel=1e-5)
    shutil.rmtree(first.output)
    earlier.run()
    assert earlier.record()["parent"]["step"] == 1


@pytest.mark.parametrize("source", ["", "checkpoints/step-00000002-attempt-1"], ids=["output", "checkpoint"])
def test_lora_goes_on_training_the_adapter_with_its_new_tokens(tmp_path, source):
    first = TinyJob.create(
        tmp_path,
        model_settings={"vocab_size": 294},
        model={"specialTokens": [f"<new{number}>" for number in range(9)]},
        dataset={"system": "<new8>"},
        training={"maxSteps": 2},
        lora=LORA | {"targetModules": ["q_proj", "up_proj"]},
        output={"merged": True},
    )
    first.train()
    second = child(tmp_path, first.output / source, lora={}, output={"merged": True})
    logits = train_for_logits(second)

    assert_started_from(second, load_stock(first.output / "merged"))
    settings = json.loads((second.output / "model/adapter_config.json").read_text())
    assert (settings["r"], settings["base_model_name_or_path"]) == (4, str(first.base))
    assert second.weights().keys() == first.weights().keys()
    assert b"<new8>" in (second.output / "model/tokenizer.json").read_bytes()
    torch.testing.assert_close(logits_of(load_stock(second.output / "merged")), logits, rtol=1e-4, atol=1e-4)

    assert finetune("export", second.output, "--to", tmp_path / "exported").code == 0
    assert json.loads((tmp_path / "exported/adapter_config.json").read_text()) == settings
    for name in {file.name for file in (second.output / "model").iterdir()} - {"README.md", "adapter_config.json"}:
        assert (tmp_path / "exported" / name).read_bytes() == (second.output / "model" / name).read_bytes(), name


@pytest.mark.parametrize(
    ("family", "settings", "sections", "ranks"),
    [
        ("llama", {"use_rslora": True}, {"lora": {}}, 2),
        ("gpt2", {"fan_in_fan_out": True}, {}, 1),
        ("mistral", {"modules_to_save": ["lm_head"], "rank_pattern": {"v_proj": 7}}, {}, 2),
    ],
)
def test_an_adapter_that_peft_wrote_is_trained_further_or_merged(tmp_path, family, settings, sections, ranks):
    foreign = save_foreign_adapter(tmp_path, family, **settings)
    job = child(tmp_path, tmp_path / "adapter", **sections)
    job.train(ranks)

    assert_started_from(job, foreign)
    tuned = load_adapter(load_stock(job.base), job.output / "model") if sections else load_stock(job.output / "model")
    assert stock_loss(tuned.eval(), ROWS).item() == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-4)


def test_an_adapter_on_the_hub_is_checked_and_prepared_on_its_base_there(tmp_path, hub):  # noqa: F811
    save_foreign_adapter(tmp_path)
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "a/base"}))
    for name in ("base", "adapter"):
        hub.push(f"a/{name}", {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    job = child(tmp_path, "hf://a/adapter", lora={})

    assert finetune("check", "-f", job.manifest).code == 0
    assert job.planned().plan


@pytest.mark.parametrize(
    ("settings", "edits", "lora", "complaint"),
    [
        ({"use_dora": True}, {}, {}, "it uses DoRA; remove lora to merge it"),
        ({}, {"init_lora_weights": "pissa"}, {}, "init_lora_weights 'pissa'; merge it with PEFT"),
        ({"modules_to_save": ["norm"]}, {"ensure_weight_tying": True}, {}, "remove lora to merge it"),
        ({}, {"lora_alpha": "32"}, {}, "alpha '32', which is not a number"),
        ({}, {}, {"rank": 8}, "the adapter has rank 3"),
        ({}, {}, {"targetModules": ["q_proj"]}, "add it to the list"),
        ({}, {"base_model_name_or_path": "/content/drive/base"}, {}, "set base_model_name_or_path"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused_in_preparation(tmp_path, settings, edits, lora, complaint):
    save_foreign_adapter(tmp_path, **settings)
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edits))

    with pytest.raises(JobError, match=complaint):
        child(tmp_path, tmp_path / "adapter", lora=lora).planned()


def test_a_base_on_another_claim_is_asked_for_by_name(tmp_path):
    save_foreign_adapter(tmp_path)
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "pvc://models/base"}))
    job = child(tmp_path, tmp_path / "adapter")

    with pytest.raises(NotMounted) as refusal:
        job.planned()
    assert refusal.value.claim == "models"
    assert job.planned(claims={"models": str(tmp_path)}).plan


def test_the_advice_for_a_run_that_diverged_works(tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "base")
    job = token_job(tmp_path, "diverged", training={"maxSteps": 9, "batchSize": 4}, checkpoint={"everySteps": 1})
    rates = lambda *_: lambda step: 1e-2 if step < 3 else 1e30  # noqa: E731
    with monkeypatch.context() as patched:
        patched.setattr("finetune_trainer.training.engine.learning_rates", rates)
        with pytest.raises(JobError, match=r"change output\.uri too") as failure:
            job.train()

    (job.output / "prompts.npz").unlink()  # The rows that it has trained can then show what is loaded.
    lower = child(tmp_path, re.search(r"set model.uri to (\S+)\.$", failure.value.message)[1])
    assert lower.train()[0] == "exported"
    assert lower.record()["evalLossBefore"] == pytest.approx(job.metrics()[2]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("formats", "name"),
    [
        ("format_1", "full"),
        ("format_1", "lora"),
        ("format_1_wrappers", "gemma3-lora"),
        ("format_1_wrappers", "qwen3-5-full"),
    ],
)
def test_a_checkpoint_of_format_1_is_exported_with_the_loss_that_its_release_found(tmp_path, formats, name):
    folder = shutil.copytree(Path(__file__).parent / formats, tmp_path / "stored")
    job = TinyJob(folder / f"{name}.yaml")
    spec = job.planned().spec
    record = job.record()
    record["spec"]["dataset"]["uri"] = spec.dataset.uri
    (job.output / "run.json").write_text(json.dumps(record))

    assert "pass its address as --base" in finetune("export", job.output, "--to", tmp_path / "model").err
    assert finetune("export", job.output, "--to", tmp_path / "model", "--base", spec.model.uri).code == 0

    # The same rows and seed give a new run the stored run's third batch as its own third.
    still = job.variant("still", model={"uri": str(tmp_path / "model")}, training={"learningRate": 1e-30})
    still.train()
    curve = json.loads((folder / f"{name}-curve.json").read_text())
    assert still.metrics()[2]["loss"] == pytest.approx(curve[2]["loss"], rel=1e-4)
