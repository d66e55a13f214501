"""`model.configOverrides` is planned, trained and exported, as stock transformers runs the same config."""

import copy
import json
import re

import pytest
import torch
from transformers import AutoConfig

from finetune_api.errors import JobError
from finetune_api.spec.sources import ModelSpec
from finetune_trainer import chat
from finetune_trainer.data.sources.config_overrides import config_patch
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.preparation.fetching import fetch_start
from finetune_trainer.preparation.start import scratch_assignment
from support.architectures import load_stock
from support.commands import finetune
from support.data import jsonl
from support.distillation import distillation_job, plain_loss, trained_rows
from support.engines import Case
from support.exports import logits_of, token_job, train_for_logits
from support.models import save_tiny_model, tiny_model
from support.runs import TinyJob
from support.stock import assert_matches_stock, differences, random_rows, stock_loss, stock_step

pytestmark = pytest.mark.slow

YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4}}
SHORT = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
STRETCHED = SHORT | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}}
ROWS = random_rows([2, 45, 5, 31])


@pytest.mark.parametrize(("ranks", "plan"), [(1, {}), (2, {"contextParallel": 2})])
def test_yarn_matches_stock_packed_and_under_context_parallelism(tmp_path, ranks, plan):
    record = Case(save_tiny_model(tmp_path, **SHORT), ROWS, {"model": {"configOverrides": YARN}}, plan).train(ranks)

    assert (record.runtime.packing, record.runtime.context_parallel) == (True, ranks)
    assert_matches_stock(record.result(), stock_step(tiny_model(**STRETCHED), ROWS))
    assert differences(record.result(), stock_step(tiny_model(**SHORT), ROWS))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONTEXT = {"max_position_embeddings": 1000}


@pytest.mark.parametrize("overrides", [YARN, {"text_config": {"rope_scaling": {"type": "yarn", "factor": 4}}}])
@pytest.mark.parametrize(
    ("config", "context", "kept"),
    [
        ({"model_type": "qwen2", "rope_theta": 7.0, "rope_scaling": None} | CONTEXT, 1000, {}),
        ({"model_type": "llama", "rope_theta": 7.0, "rope_scaling": LLAMA3} | CONTEXT, 1000, {}),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "rope_theta": 7.0}}, 131_072, {}),
        (
            {"model_type": "qwen2_5_vl", "rope_theta": 7.0, "rope_scaling": {"type": "mrope", "mrope_section": [8]}}
            | CONTEXT,
            1000,
            {"mrope_section": [8]},
        ),
        (AutoConfig.for_model("gemma3", text_config={"rope_theta": 7.0} | CONTEXT).to_dict(), 1000, {}),
    ],
    ids=["older keys", "scaled already", "wrapper with defaults", "flat wrapper", "by layer type"],
)
def test_transformers_reads_yarn_from_each_form_of_config(config, context, kept, overrides):
    assert AutoConfig.for_model(**copy.deepcopy(config)).get_text_config().max_position_embeddings == context
    merged = config | config_patch(config, overrides)
    assert not config_patch(merged, overrides), "a later stage with the same overrides would stretch it again"

    text = AutoConfig.for_model(**merged).get_text_config()
    rope = text.rope_parameters.get("full_attention", text.rope_parameters)
    expected = {"rope_type": "yarn", "factor": 4, "rope_theta": 7.0, "original_max_position_embeddings": context}
    assert {key: value for key, value in rope.items() if key != "type"} == expected | kept
    assert text.max_position_embeddings == 4 * context


def test_rows_beyond_the_old_context_are_trained_and_the_export_says_so(tmp_path):
    save_tiny_model(tmp_path / "base", **SHORT)
    with pytest.raises(JobError, match="longRows"):
        token_job(tmp_path, "plain").planned()
    job = token_job(tmp_path, "job", model={"configOverrides": YARN})
    assert finetune("check", "-f", job.manifest).code == 0

    trained = train_for_logits(job)

    assert job.record()["facts"]["model"]["contextLength"] == 64
    exported = load_stock(job.output / "model")
    assert exported.config.max_position_embeddings == 64
    torch.testing.assert_close(logits_of(exported), trained, atol=1e-4, rtol=1e-4)


def test_an_adapter_takes_its_overrides_wherever_it_is_loaded(tmp_path):
    base = save_tiny_model(tmp_path / "base", **SHORT)
    job = token_job(tmp_path, "job", model={"configOverrides": YARN}, lora={}, output={"merged": True})
    trained = train_for_logits(job)

    assert finetune("export", job.output, "--to", tmp_path / "exported").code == 0
    code = re.search(r"```python\n(.*?)```", (tmp_path / "exported/README.md").read_text(), re.DOTALL)[1]
    card = {}
    exec(code.replace("path/to/the/base/model", str(base)).replace("path/to/this/folder", f"{tmp_path}/exported"), card)
    start = fetch_start(scratch_assignment(ModelSpec(uri=str(job.output)), tmp_path / "scratch", {}))
    for model in (card["model"].get_base_model(), load_stock(job.output / "merged"), chat._load(start, CAUSAL_LM)[1]):
        torch.testing.assert_close(logits_of(model), trained, atol=1e-4, rtol=1e-4)

    (tmp_path / "long.jsonl").write_text(jsonl({"input_ids": ids, "labels": labels} for ids, labels in ROWS))
    later = {"dataset": {"uri": "long.jsonl"}, "training": {"maxSteps": 1, "batchSize": 4}}
    second = token_job(tmp_path, "second", model={"uri": "job-output"}, **later)
    second.train()
    assert second.metrics()[0]["loss"] == pytest.approx(stock_loss(card["model"], ROWS).item(), rel=1e-5)
    assert load_stock(second.output / "model").config.rope_parameters["rope_type"] == "yarn"

    (job.output / "model/config_overrides.json").write_text(json.dumps({"auto_map": {"AutoConfig": "a.B"}}))
    result = finetune("check", "-f", second.manifest)
    assert (result.code, "config_overrides.json is refused: 'auto_map.AutoConfig'" in result.err) == (2, True)


def test_a_teachers_adapter_keeps_its_overrides(tmp_path):
    job = distillation_job(tmp_path, teacher="llama", sizes=({}, SHORT), training={"maxSteps": 1})
    tuned = {"model": {"uri": "teacher", "configOverrides": YARN}, "lora": {"trainModules": ["lm_head"]}}
    teacher = token_job(tmp_path, "tuned", output={"merged": True}, **tuned)
    teacher.train()
    job = job.variant("job", teacher={"uri": "tuned-output/model"})
    job.train()

    loss, _ = plain_loss(load_stock(job.base), load_stock(teacher.output / "merged"), trained_rows(job)[0])
    assert job.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"sliding_window": 4}, "LlamaConfig has no setting 'sliding_window'"),
        ({"intermediate_size": 8}, r"gate_proj.weight would be \[8, 48\]"),
        ({"attention_bias": True}, "instead of absent"),
        ({"num_hidden_layers": 10**9}, "changes the model's weights"),
        ({"auto_map": {"AutoConfig": "a.B"}}, "chooses the code"),
        ({"text_config": {"_attn_implementation": "a/b"}}, "chooses the code"),
        ({"vision_config": {"patch_size": 2}}, "belongs to a tower"),
        ({"rope_parameters": YARN["rope_parameters"] | {"partial_rotary_factor": 0.5}}, "the width that RoPE rotates"),
        ({"rms_norm_eps": "small"}, "cannot build the model"),
        ({"rope_parameters": {"rope_type": "yam"}}, "cannot build the model"),
        ({"rope_parameters": {"factor": 4}}, "Unrecognized keys"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn needs a factor"),
    ],
)
def test_overrides_that_cannot_be_honoured_fail_in_check_and_in_preparation(tmp_path, overrides, words):
    job = TinyJob.create(tmp_path, model={"configOverrides": overrides})
    with pytest.raises(JobError, match=f"spec.model.configOverrides: .*{words}"):
        job.planned()
    result = finetune("check", "-f", job.manifest)
    assert (result.code, bool(re.search(words, result.err))) == (2, True)


@pytest.mark.parametrize("overrides", [{"a": "b" * 20_000}, {"a": float("nan")}, {"a": {1, 2}}])
def test_overrides_are_a_small_json_object(overrides):
    with pytest.raises(ValueError, match=r"JSON"):
        ModelSpec(uri="model", config_overrides=overrides)
