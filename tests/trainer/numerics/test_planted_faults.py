"""Every kind of fault that the checks exist for, planted in each precision and in each kind of model."""

from functools import cache, partial

import pytest

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.checks import startup, step
from finetune_trainer.checks.stock_step import LOSS
from support import planted_faults
from support.engines import Case, step_was_checked
from support.exports import token_job
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step

pytestmark = pytest.mark.slow

ROWS = random_rows([9, 14])
MODELS = {"dense": "llama", "mixture": "mixtral", "hybrid": "nemotron_h", "sinks": "gpt_oss"}
FAINTEST = {
    "dense": "k_proj.weight",
    "mixture": "gate.weight",
    "hybrid": "A_log",
    "sinks": "sinks",
}
"""In each model, a tensor whose gradient is a small part of the whole."""
FACTORS = {"zeroed": 0, "negated": -1, "a tenth too large": 1.1}
each_precision = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def each_model(in_bf16):
    """Takes each kind of model once, for a fault that is the same in all of them."""
    cases = [(kind, "bf16" if kind in in_bf16 else "fp32") for kind in MODELS]
    return pytest.mark.parametrize(("kind", "precision"), cases)


def case(folder, family, precision):
    return Case(save_tiny_model(folder, family), ROWS, plan={"precision": precision})


def assert_refused(job, words, ranks=1):
    with pytest.raises(JobError, match=words) as raised:
        job.train(ranks)
    assert raised.value.reason == Reason.KERNEL_CHECK_FAILED


@each_precision
@pytest.mark.parametrize("family", [*MODELS.values(), "qwen3_5_text"])
def test_each_gradient_is_caught_if_zeroed_negated_or_a_tenth_too_large(tmp_path, monkeypatch, family, precision):
    """The steps are taken once, and each fault is then planted in their results, which keeps this quick."""
    outcomes = {}

    def plant_each_fault(make_check, settings, **_):
        check = make_check(settings)
        check.save_miniature()
        check.prepare_stock_reference()
        build = step.build_model(check._architecture, check._folder, check._settings)
        monkeypatch.setattr(step, "build_model", lambda *_: build)
        right = cache(partial(check._own_step, build))
        check._own_step, check._stock_errors = lambda _, draw: right(draw), cache(check._stock_errors)
        assert check.run(fuse=True) == []
        for name in check._fp32_result(0).keys() - {LOSS}:
            for fault, factor in FACTORS.items():
                check._own_step = lambda _, draw, n=name, f=factor: right(draw) | {n: right(draw)[n] * f}
                try:
                    outcomes[name, fault] = f"passed, with {check.run(fuse=True)} unchecked"
                except CheckFailed as failure:
                    outcomes[name, fault] = str(failure)
        return settings, []

    monkeypatch.setattr(startup, "verify_step", plant_each_fault)
    job = case(tmp_path, family, precision)

    (outcomes,) = run_ranks(1, lambda: job.engine() and outcomes)

    assert len(outcomes) == len(FACTORS) * len(list(tiny_model(family).parameters()))
    assert {key: words for key, words in outcomes.items() if not words.startswith(f"{key[0]} is off by")} == {}


@each_model(in_bf16=("mixture", "hybrid", "sinks"))
def test_a_job_with_one_faint_gradient_a_tenth_too_large_is_refused(tmp_path, monkeypatch, kind, precision):
    planted_faults.scale_gradient(monkeypatch, FAINTEST[kind], 1.1, DTYPES[precision])

    assert_refused(case(tmp_path, MODELS[kind], precision), f"in {precision} differs .*{FAINTEST[kind]} is off by")


@each_precision
@pytest.mark.parametrize("kind", ["mixture", "sinks"])
@pytest.mark.parametrize(
    "plant", [planted_faults.send_tokens_to_the_wrong_experts, planted_faults.leave_idle_experts_gradients_unwritten]
)
def test_a_wrong_grouped_matmul_is_refused(tmp_path, monkeypatch, plant, kind, precision):
    plant(monkeypatch, DTYPES[precision])

    assert_refused(case(tmp_path, MODELS[kind], precision), f"grouped matmul .* is wrong on this device in {precision}")


@each_precision
def test_the_step_check_sees_wrong_experts_by_itself(tmp_path, monkeypatch, precision):
    planted_faults.send_tokens_to_the_wrong_experts(monkeypatch, DTYPES[precision])
    monkeypatch.setattr(startup, "check_grouped_matmul", lambda *_: None)

    assert_refused(case(tmp_path, "mixtral", precision), f"in {precision} differs")


def reversed_taps(arguments):
    arguments["weight"] = arguments["weight"].flip(-1)


def faster_decay(name):
    return lambda arguments: arguments.update({name: arguments[name] * 1.25})


@pytest.mark.parametrize(
    ("family", "modeling", "function", "change", "precision"),
    [
        ("nemotron_h", "nemotron_h", "causal_conv1d_fn", reversed_taps, "fp32"),
        ("nemotron_h", "nemotron_h", "mamba2_chunk_scan", faster_decay("A"), "bf16"),
        ("qwen3_5_text", "qwen3_5", "torch_chunk_gated_delta_rule", faster_decay("g"), "bf16"),
    ],
    ids=["convolution", "Mamba", "linear attention"],
)
def test_a_wrong_recurrent_kernel_is_replaced_by_plain_torch(
    tmp_path, monkeypatch, family, modeling, function, change, precision
):
    job = case(tmp_path, family, precision)
    expected = stock_step(tiny_model(family), ROWS) if precision == "fp32" else job.train().result()
    planted_faults.install_recurrent_kernel(monkeypatch, modeling, function, change)

    record = job.train()

    assert record.runtime.notes[0].startswith("Training without the Mamba, convolution and linear-attention kernels")
    assert_matches_stock(record.result(), expected)


@each_precision
def test_a_right_recurrent_kernel_is_kept(tmp_path, monkeypatch, precision):
    planted_faults.install_recurrent_kernel(monkeypatch, "nemotron_h", "mamba2_chunk_scan", lambda _: None)

    runtime = case(tmp_path, "nemotron_h", precision).train().runtime

    assert step_was_checked(runtime)
    assert not [note for note in runtime.notes if note.startswith("Training without")]


@each_model(in_bf16=("dense",))
def test_one_shard_that_is_loaded_wrongly_is_refused(tmp_path, monkeypatch, kind, precision):
    planted_faults.load_one_shard_wrongly(monkeypatch, "v_proj.weight", DTYPES[precision])

    assert_refused(case(tmp_path, MODELS[kind], precision), f"in {precision} differs", ranks=2)


@each_model(in_bf16=("mixture", "hybrid", "sinks"))
def test_one_shard_that_is_loaded_wrongly_only_in_the_real_model_is_refused(tmp_path, monkeypatch, kind, precision):
    planted_faults.load_one_shard_wrongly(monkeypatch, "v_proj.weight", DTYPES[precision], only_from=tmp_path)
    monkeypatch.setattr(startup, "verify_step", lambda _, settings, **__: (settings, []))  # It would pass.

    assert_refused(case(tmp_path, MODELS[kind], precision), "v_proj.weight differs on rank 1", ranks=2)


@each_model(in_bf16=("dense", "mixture"))
def test_a_lost_merge_fails_the_job_however_little_it_trained(tmp_path, monkeypatch, kind, precision):
    tiny_model(MODELS[kind]).to(DTYPES[precision]).save_pretrained(tmp_path / "base")
    sections = {"training": {"learningRate": 1e-6}, "runtime": {"precision": precision}, "output": {"merged": True}}
    monkeypatch.setattr(startup, "verify_step", lambda _, settings, **__: (settings, []))  # Other tests cover it.
    planted_faults.lose_the_merge(monkeypatch)

    with pytest.raises(JobError, match=r"merged/ failed its check: .* does not load with the trained") as raised:
        token_job(tmp_path, "job", lora={}, **sections).train()

    assert raised.value.reason == Reason.EXPORT_CHECK_FAILED
