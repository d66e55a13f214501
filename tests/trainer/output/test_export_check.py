"""An export that is not the trained model fails its job, and is kept."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.checks import export as check
from finetune_trainer.checks import exported_weights
from finetune_trainer.model.rounding import add_and_round
from finetune_trainer.output.export import adapter, companions, exporter, layout
from finetune_trainer.training.exporting import Export
from support.architectures import load_stock
from support.exports import tensors_in, token_job
from support.models import tiny_model
from support.planted_faults import lose_the_merge
from support.runs import TinyJob, kill_at

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyJob.create(tmp_path_factory.mktemp("job"), training={"maxSteps": 2, "warmupRatio": 0})


def with_another_rope(monkeypatch):
    monkeypatch.setattr(companions, "tuned_config", lambda config, **_: config.replace(b"10000.0", b"250.0"))


def without_the_norm(monkeypatch):
    plan = exporter.plan_layout

    def lossy(*arguments, **options):
        planned = plan(*arguments, **options)
        del planned["model.safetensors"]["model.norm.weight"]
        return planned

    monkeypatch.setattr(exporter, "plan_layout", lossy)


def without_the_tokenizer(monkeypatch):
    monkeypatch.setattr(companions, "with_template", lambda files, *_, **__: {"config.json": files["config.json"]})


def under_other_names(monkeypatch):
    save = adapter.save
    renamed = lambda tensors: {name.replace("layers", "blocks"): value for name, value in tensors.items()}  # noqa: E731
    monkeypatch.setattr(adapter, "save", lambda tensors, metadata: save(renamed(tensors), metadata))


def in_the_other_order(monkeypatch):
    header = layout.TensorHeader.of
    monkeypatch.setattr(layout.TensorHeader, "of", lambda shape, dtype: header(shape[::-1], dtype))


def with_another_width(monkeypatch):
    narrow = lambda config, **_: config.replace(b'"intermediate_size": 64', b'"intermediate_size": 32')  # noqa: E731
    monkeypatch.setattr(companions, "tuned_config", narrow)


@pytest.mark.parametrize(
    ("fault", "sections", "words"),
    [
        (in_the_other_order, {}, r"has the shape \[48, 512\], and the base's has \[512, 48\]"),
        (with_another_width, {"lora": {}, "output": {"merged": True}}, "merged/ .*_proj.weight would not load"),
        (without_the_tokenizer, {}, "lacks the base's generation_config.json"),
        (under_other_names, {"lora": {}}, "model/ .*q_proj.lora_A does not load"),
    ],
)
def test_a_fault_that_training_cannot_change_fails_the_job_before_step_1(tiny, monkeypatch, fault, sections, words):
    job = tiny.variant(f"early-{fault.__name__}".replace("_", "-"), **sections)
    fault(monkeypatch)
    with pytest.raises(JobError, match=words) as raised:
        job.train(before=kill_at(1))

    assert raised.value.reason == Reason.EXPORT_CHECK_FAILED


@pytest.fixture
def unrehearsed(monkeypatch):
    monkeypatch.setattr(Export, "rehearse", lambda _: None)


@pytest.mark.usefixtures("unrehearsed")
@pytest.mark.parametrize(
    ("fault", "sections", "words"),
    [
        (with_another_rope, {}, "model/ failed its check: its loss on one example"),
        (without_the_norm, {}, "lacks the base's tensor model.norm.weight"),
        (without_the_tokenizer, {}, "lacks the base's generation_config.json"),
        (
            lose_the_merge,
            {"lora": {}, "output": {"merged": True}},
            "merged/ failed its check: .*q_proj.weight does not load",
        ),
        (under_other_names, {"lora": {}}, "model/ failed its check: .*q_proj.lora_A does not load"),
    ],
)
def test_a_wrong_export_fails_the_job_and_is_kept_apart(tiny, monkeypatch, fault, sections, words):
    job = tiny.variant(fault.__name__.replace("_", "-"), **sections)
    fault(monkeypatch)
    with pytest.raises(JobError, match=words) as raised:
        job.train()

    assert raised.value.reason == Reason.EXPORT_CHECK_FAILED
    assert (job.record()["export"], (job.output / "model").exists()) == (None, False)
    assert list((job.output / "unverified/model").glob("*.safetensors"))
    assert job.checkpoints()


def test_a_model_that_one_process_cannot_hold_is_exported_and_the_record_says_what_was_not_checked(tiny, monkeypatch):
    monkeypatch.setattr(check, "free_memory", lambda: 1000)
    job = tiny.variant("large")
    job.train()

    result = job.record()["exportChecks"]["model"]
    assert (result["loadedLoss"], result["notLoaded"]) == (None, "one process has no room for the model")
    assert result["weightsCompared"]


def with_another_alpha(monkeypatch):
    save = LoraConfig.save_pretrained
    monkeypatch.setattr(LoraConfig, "save_pretrained", lambda own, *a, **k: save(replace(own, lora_alpha=1), *a, **k))


def with_the_weights_of_the_base(monkeypatch):
    write = exporter.write_weights

    def stale(folder, model, layout, copies, _):
        base = load_file(Path(model.name_or_path, "model.safetensors"))
        write(folder, model, layout, copies, base.__getitem__)

    monkeypatch.setattr(exporter, "write_weights", stale)


@pytest.fixture(scope="module")
def barely_trained(tmp_path_factory):
    """A bf16 base, and two steps that move its loss by far less than bf16 rounds it."""
    training = {"maxSteps": 2, "warmupRatio": 0, "learningRate": 1e-6}
    job = TinyJob.create(tmp_path_factory.mktemp("job"), training=training, runtime={"precision": "bf16"})
    tiny_model().bfloat16().save_pretrained(job.base)
    return job


@pytest.mark.usefixtures("unrehearsed")
@pytest.mark.parametrize(
    ("fault", "sections"),
    [(under_other_names, {"lora": {}}), (with_another_alpha, {"lora": {}}), (with_the_weights_of_the_base, {})],
)
def test_a_barely_trained_model_is_told_from_its_base_in_bf16_even_if_it_is_too_large_to_run(
    barely_trained, monkeypatch, fault, sections
):
    monkeypatch.setattr(check, "free_memory", lambda: 1000)
    fault(monkeypatch)

    with pytest.raises(JobError, match="does not load with the trained values"):
        barely_trained.variant(fault.__name__.replace("_", "-"), **sections).train()


def test_merging_into_bf16_keeps_an_update_that_is_smaller_than_its_rounding(barely_trained):
    job = barely_trained.variant("small", training={"learningRate": 2e-5}, lora={}, output={"merged": True})
    job.train()

    base, merged = tensors_in(job.base), tensors_in(job.output / "merged")
    exact = PeftModel.from_pretrained(load_stock(job.base), job.output / "model").merge_and_unload().state_dict()
    update, kept, kept_by_nearest = (
        torch.cat([(weights[name].to(dtype).float() - base[name].float()).flatten() for name in base])
        for weights, dtype in ((exact, torch.float32), (merged, torch.bfloat16), (exact, torch.bfloat16))
    )
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    assert kept_by_nearest @ update / (update @ update) < 0.3
    assert kept @ update / (update @ update) == pytest.approx(1, abs=0.1)


def test_adapted_experts_are_merged_into_bf16(tmp_path):
    tiny_model("mixtral").bfloat16().save_pretrained(tmp_path / "base")
    job = token_job(tmp_path, "job", lora={"experts": True}, runtime={"precision": "bf16"}, output={"merged": True})
    job.train()

    name = "model.layers.0.block_sparse_moe.experts.0.w1.weight"
    assert not torch.equal(tensors_in(job.output / "merged")[name], tensors_in(job.base)[name])
    assert all(check["weightsCompared"] for check in job.record()["exportChecks"].values())


@pytest.mark.parametrize("tied", [True, False])
def test_an_adapter_whose_token_rows_are_slightly_wrong_fails_its_check(tmp_path, monkeypatch, tied):
    exact = adapter.table_tensors
    monkeypatch.setattr(adapter, "table_tensors", lambda *a: {name: 1.001 * own for name, own in exact(*a).items()})
    tiny = TinyJob.create(tmp_path, model_settings={"tie_word_embeddings": tied}, training={"maxSteps": 2})
    job = tiny.variant("rows", lora={}, model={"specialTokens": ["What"]})

    with pytest.raises(JobError, match=r"embed_tokens \(token rows\) does not load with the trained values"):
        job.train()


def test_a_checksum_sees_one_changed_bit_and_values_in_another_order(monkeypatch):
    monkeypatch.setattr(exported_weights, "_CHUNK", 100)
    weight = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))
    nudged = weight.clone()
    nudged[-1, -1] = torch.nextafter(weight[-1, -1], torch.tensor(9.0))

    variants = weight, nudged, weight.flip(0), weight.flip(1), weight.T
    assert len({exported_weights.checksum(variant) for variant in variants}) == len(variants)


def test_a_large_update_is_merged_as_peft_merges_it():
    base, update = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    base = base.bfloat16()

    assert torch.equal(add_and_round(base, update / 20, torch.bfloat16), (base + update / 20).bfloat16())


def test_an_error_in_the_checks_own_code_does_not_pass_for_a_base_that_cannot_run(tiny, monkeypatch):
    monkeypatch.setattr(check, "load_stock", lambda *_, **__: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        tiny.variant("bug").train()
