"""Tokens that the base model lacks, or never learned, are trained and exported."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune_trainer.preparation.example_cache import ExampleCache
from finetune_trainer.preparation.records import open_prepared
from support.commands import finetune
from support.data import DataJob, chat, jsonl, save_model_stub
from support.exports import tensors_in
from support.runs import Killed, TinyJob, kill_at
from support.stock import stock_loss

TOKENS = ["<intent>", "</intent>"]


@pytest.fixture(autouse=True)
def _resizing_without_noise(monkeypatch):
    """transformers draws a base's added rows from close around their mean, anew at each load and without a seed."""
    monkeypatch.setattr(torch.distributions.MultivariateNormal, "sample", lambda self, **_: self.mean)


def tagging_job(folder, vocabulary, tied=True, **sections):
    job = TinyJob.create(
        folder,
        model_settings={"vocab_size": vocabulary, "tie_word_embeddings": tied},
        model={"specialTokens": TOKENS},
        dataset={"evalFraction": 0.2},
        training={"warmupRatio": 0, "learningRate": 1e-2},
        **sections,
    )
    (folder / "rows.jsonl").write_text(
        jsonl({"prompt": f"Pay {n}", "completion": "<intent>pay</intent>"} for n in range(14))
    )
    return job


def held_out_loss(model, job):
    with torch.no_grad():
        return float(stock_loss(model, [sequence for (sequence,) in open_prepared(job.planned()).eval]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "tied", "spare_rows"),
    [(False, True, 0), (False, False, 0), (True, True, 0), (True, False, 0), (True, False, 9), (True, True, 9)],
)
def test_the_export_is_the_trained_model_with_rows_for_the_new_tokens(tmp_path, lora, tied, spare_rows):
    size = len(AutoTokenizer.from_pretrained(DataJob(tmp_path / "probe").model))
    sections = {"lora": {"rank": 4}, "output": {"merged": True}} if lora else {}
    job = tagging_job(tmp_path, size + spare_rows, tied, **sections)
    job.train(ranks=2)

    whole = job.output / ("merged" if lora else "model")
    model, base = (AutoModelForCausalLM.from_pretrained(str(folder)) for folder in (whole, job.base))
    assert AutoTokenizer.from_pretrained(str(whole)).encode("".join(TOKENS)) == [size, size + 1]
    assert model.config.vocab_size == size + max(spare_rows, 2)
    assert held_out_loss(model, job) == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-5)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        assert (table.weight[size] - table.weight[size + 1]).norm() > 0.01
    if lora:
        assert torch.equal(model.get_output_embeddings().weight[:size], base.get_output_embeddings().weight[:size])
        base.resize_token_embeddings(model.config.vocab_size)
        adapted = PeftModel.from_pretrained(base, str(job.output / "model"))
        assert held_out_loss(adapted, job) == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-5)
        assert held_out_loss(adapted.merge_and_unload(), job) == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-5)
        card = (job.output / "model/README.md").read_text()
        assert (f"resize_token_embeddings({size + 2})" in card) == (spare_rows == 0)


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "are_equal"), [(True, False), (False, False), (False, True)])
def test_a_head_that_the_files_hold_is_tied_only_if_it_equals_the_embedding(tmp_path, lora, are_equal):
    size = len(AutoTokenizer.from_pretrained(DataJob(tmp_path / "probe").model))
    job = tagging_job(tmp_path, size, tied=False, **{"lora": {"rank": 4}, "output": {"merged": True}} if lora else {})
    job = job.variant("job", training={"maxSteps": 2, "learningRate": 1e-3})
    config, tensors = json.loads((job.base / "config.json").read_text()), tensors_in(job.base)
    (job.base / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    if are_equal:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        save_file(tensors, job.base / "model.safetensors", metadata={"format": "pt"})
    job.train(ranks=2)

    models = [AutoModelForCausalLM.from_pretrained(str(job.output / ("merged" if lora else "model")))]
    assert models[0].config.tie_word_embeddings == job.record()["facts"]["model"]["tiedEmbeddings"] == are_equal
    if lora:
        models.append(AutoPeftModelForCausalLM.from_pretrained(str(job.output / "model")).merge_and_unload())
    for model in models:
        torch.testing.assert_close(model.lm_head.weight[:size], tensors["lm_head.weight"], rtol=0, atol=3e-3)
        assert held_out_loss(model, job) == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-5)
    assert finetune("export", job.output, "--to", tmp_path / "again").code == 0
    torch.testing.assert_close(tensors_in(tmp_path / "again"), job.weights(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_that_began_with_its_head_overwritten_resumes_and_says_so(tmp_path, monkeypatch):
    size = len(AutoTokenizer.from_pretrained(DataJob(tmp_path / "probe").model))
    job = tagging_job(tmp_path, size, tied=False, checkpoint={"everySteps": 1})
    config = json.loads((job.base / "config.json").read_text())
    (job.base / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    examples = ExampleCache.examples
    monkeypatch.setattr(ExampleCache, "examples", lambda *given: replace(examples(*given), token_rules=3))
    with pytest.raises(Killed):
        job.train(before=kill_at(3))
    _, progress, _ = job.train()

    assert progress.resumed_from_step >= 1
    assert any("replaced the model's head" in note for note in progress.runtime.notes)
    model = AutoModelForCausalLM.from_pretrained(str(job.output / "model"))
    assert held_out_loss(model, job) == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 4}}])
def test_a_grown_model_resumes_on_another_number_of_ranks(tmp_path, sections):
    size = len(AutoTokenizer.from_pretrained(DataJob(tmp_path / "probe").model))
    whole = tagging_job(tmp_path, size, checkpoint={"everySteps": 1}, **sections)
    whole.train()
    cut = whole.variant("cut")
    with pytest.raises(Killed):
        cut.train(ranks=2, before=kill_at(3))

    assert cut.train()[1].resumed_from_step >= 1
    assert cut.curve() == [pytest.approx(line, rel=1e-4) for line in whole.curve()]


@pytest.mark.parametrize("row", ["zero", "mean", "like another unused one"])
def test_an_added_token_that_was_never_learned_gets_its_rows_trained_if_the_data_trains_it(tmp_path, row):
    job = DataJob(tmp_path, extra_tokens=["<call>", "<unused>"])
    head = np.random.default_rng(1).normal(0.3, size=(512, 16)).astype(np.float32)
    save_model_stub(job.model, head=head)
    assert job.prepare([chat("user: A", "assistant: <call>")]).new_token_ids == []

    head[5] = {"zero": 0, "mean": head.mean(axis=0), "like another unused one": head[6]}[row]
    save_model_stub(job.model, head=head)
    assert job.prepare([chat("user: A", "assistant: <call>")]).new_token_ids == [5]
    assert job.prepare([chat("user: A", "assistant: B")]).new_token_ids == []
