"""What runs on a quantized base, or with adapters on experts, leave in their output."""

import json

import pytest
import torch
from peft import PeftModel
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest
from finetune_api.spec.sources import ModelSpec
from finetune_trainer import chat
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.output.record import read_record
from finetune_trainer.preparation.export_command import export_step
from finetune_trainer.preparation.fetching import fetch_start
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.preparation.start import scratch_assignment
from support.commands import finetune
from support.exports import TOKENS_HELD_OUT, load_adapter, logits_of, tensors_in, token_job, train_for_logits
from support.models import save_tiny_model
from support.quantized import WIDE, load_in_nf4, load_model, load_quantized, with_peft
from support.runs import Killed, kill_at
from support.stock import random_rows, stock_loss

pytestmark = pytest.mark.slow

ROWS = random_rows([9, 20, 5, 14], vocabulary=64)
SECTIONS = {
    "lora": {"rank": 4, "experts": True},
    "training": {"maxSteps": 3},
    "dataset": TOKENS_HELD_OUT,
    "checkpoint": {"everySteps": 1},
    "output": {"merged": True},
}


@pytest.fixture(scope="module", params=["nf4", "int8"])
def resumed(tmp_path_factory, request):
    """A mixture's run that was killed on one rank and finished on two, and the trained model's logits."""
    folder = tmp_path_factory.mktemp(request.param)
    save_tiny_model(folder / "base", "mixtral", **WIDE)
    job = token_job(folder, "job", model={"quantization": request.param}, **SECTIONS)
    with pytest.raises(Killed):
        job.train(before=kill_at(3, "saving"))
    return job, train_for_logits(job, ranks=2)


def quantization_of(job):
    return job.record()["spec"]["model"]["quantization"]


def test_a_run_resumes_in_another_layout_onto_the_same_curve(resumed):
    job, _ = resumed
    straight = job.variant("straight", output={"merged": False})
    straight.train()

    assert job.record()["starts"][-1]["fromStep"] > 0
    assert [line["loss"] for line in job.metrics()] == pytest.approx(
        [line["loss"] for line in straight.metrics()], 1e-4
    )


def test_the_merged_model_and_the_adapter_on_a_quantized_base_give_the_trained_logits(resumed):
    job, logits = resumed
    adapted = load_adapter(load_quantized(job.base, quantization_of(job)), job.output / "model")

    torch.testing.assert_close(logits_of(load_model(job.output / "merged")), logits, rtol=1e-4, atol=1e-4)
    # bitsandbytes' layers are kept in training mode, in which they do not repack their weights.
    assert stock_loss(adapted.train(), ROWS).item() == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-4)
    assert tensors_in(job.output / "merged").keys() == tensors_in(job.base).keys()
    assert all(check["loadedLoss"] for check in job.record()["exportChecks"].values())
    assert f"with the base in {quantization_of(job).upper()}" in (job.output / "model/README.md").read_text()


def test_chat_and_evaluate_round_the_base_as_the_run_did(resumed, tmp_path, forked_ranks):
    job, logits = resumed
    start = fetch_start(scratch_assignment(ModelSpec(uri=str(job.output)), tmp_path / "scratch", {}))
    torch.testing.assert_close(logits_of(chat._load(start, CAUSAL_LM)[1]), logits, rtol=1e-4, atol=1e-4)

    data = load_manifest(job.manifest).spec.dataset.eval_uri
    assert (
        finetune("evaluate", job.output, "--data", data, "--to", tmp_path / "scores", "--set", "graders=null").code == 0
    )
    scores = json.loads((tmp_path / "scores/run.json").read_text())
    assert scores["evalLossBefore"] == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-5)


def test_a_record_with_an_unknown_format_is_refused(resumed, tmp_path):
    record = resumed[0].record()
    record["spec"]["model"]["quantization"] = "int2"
    (tmp_path / "run.json").write_text(json.dumps(record))

    with pytest.raises(JobError, match=r"does not know its model\.quantization"):
        read_record(UPath(tmp_path))


def test_a_checkpoint_exports_the_same_adapter(resumed, tmp_path):
    job, _ = resumed
    export_step(str(job.output), None, tmp_path / "exported", {}, base_uri=None, trust_code=False)

    torch.testing.assert_close(tensors_in(tmp_path / "exported"), job.weights(), rtol=0, atol=0)
    ours, runs = (
        json.loads((own / "adapter_config.json").read_text()) for own in (tmp_path / "exported", job.output / "model")
    )
    assert ours == runs


def test_a_later_job_goes_on_with_the_experts_and_is_warned_of_another_base(resumed):
    job, _ = resumed
    sections = {"dataset": TOKENS_HELD_OUT, "lora": {}}
    own, uri = quantization_of(job), str(job.output)
    same = token_job(job.base.parent, "same", model={"uri": uri, "quantization": own}, **sections)
    same.train()

    assert same.record()["evalLossBefore"] == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-4)
    assert same.weights().keys() == job.weights().keys()
    assert not any("trained on its base" in warning for warning in same.record()["facts"]["data"]["warnings"])
    for name in {None, "nf4", "int8"} - {own}:
        other = token_job(job.base.parent, f"on-{name}".lower(), model={"uri": uri, "quantization": name}, **sections)
        warnings = prepare(Assignment(name="other", spec=load_manifest(other.manifest).spec)).data.warnings
        assert f"trained on its base in {own.upper()}" in warnings[0]


@pytest.mark.parametrize(("family", "stacks"), [("gpt_oss", ["down_proj"]), ("mixtral", ["gate_up_proj", "down_proj"])])
def test_an_adapter_on_experts_that_peft_wrote_is_merged(tmp_path, family, stacks):
    base = load_model(save_tiny_model(tmp_path / "base", family, **WIDE))
    foreign, _ = with_peft(base, ["q_proj"], [f"mlp.experts.{name}" for name in stacks])
    foreign.save_pretrained(tmp_path / "adapter")
    job = token_job(tmp_path, "job", model={"uri": "adapter"}, dataset=TOKENS_HELD_OUT)
    job.train()

    expected = stock_loss(PeftModel.from_pretrained(load_model(job.base), tmp_path / "adapter"), ROWS).item()
    assert job.record()["evalLossBefore"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"model": {"quantization": "nf4"}}, "model.quantization needs lora"),
        ({"model": {"quantization": "int4"}, "lora": {}}, "nf4.*int8"),
        ({"lora": {"experts": True, "dropout": 0.1}}, "remove dropout or experts"),
    ],
)
def test_settings_that_cannot_work_are_refused_in_the_manifest(tmp_path, sections, words):
    with pytest.raises(JobError, match=words):
        load_manifest(token_job(tmp_path, "job", **sections).manifest)


def test_lora_on_the_experts_of_a_dense_model_is_refused_in_preparation(tmp_path):
    save_tiny_model(tmp_path / "base")

    with pytest.raises(JobError, match=r"spec\.lora\.experts: the model has no experts"):
        token_job(tmp_path, "job", lora={"experts": True}).planned()


def test_layers_that_a_4_bit_checkpoint_keeps_at_full_size_stay_so(tmp_path):
    save_tiny_model(tmp_path / "plain", tie_word_embeddings=False, **WIDE)
    skipped = ["lm_head", "model.layers.1.mlp"]
    load_in_nf4(tmp_path / "plain", llm_int8_skip_modules=skipped).save_pretrained(tmp_path / "base")
    sections = {"model": {"quantization": "nf4"}, "lora": {}, "dataset": TOKENS_HELD_OUT}
    job = token_job(tmp_path, "job", output={"merged": True}, **sections)
    job.train()

    stock = load_model(job.base).train()
    quantized = [layer for layer in stock.modules() if type(layer).__name__ == "Linear4bit"]
    assert job.record()["evalLossBefore"] == pytest.approx(stock_loss(stock, ROWS).item(), rel=1e-5)
    assert job.record()["facts"]["model"]["nf4Parameters"] == sum(
        own.in_features * own.out_features for own in quantized
    )
    assert job.record()["exportChecks"]["model"]["loadedLoss"]
