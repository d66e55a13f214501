"""The start-up check notices what goes wrong only in the step as the job takes it."""

from itertools import count

import pytest
import torch
from transformers import LlamaForCausalLM

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import randomize
from finetune_trainer.checks import conditioning, miniature, step
from finetune_trainer.kernels.cpu.layers import CpuGate
from finetune_trainer.model import compute_copies
from finetune_trainer.objectives.causal_lm import OBJECTIVE as CAUSAL_LM
from finetune_trainer.training import accumulation, engine
from support.architectures import save_tiny_checkpoint
from support.engines import Case, step_was_checked
from support.models import save_tiny_model, tiny_model
from support.planted_faults import scale_gradient
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([9, 14], vocabulary=64)


def test_a_fused_layer_that_is_wrong_only_inside_the_model_is_left_out(tmp_path, monkeypatch):
    def swapped(fusion, layer, x):
        return layer.down_proj(fusion.activate(layer, layer.up_proj(x), layer.gate_proj(x)))

    monkeypatch.setattr(CpuGate, "forward", swapped)

    record = Case(save_tiny_model(tmp_path), ROWS).train()

    assert record.runtime.fused_layers == []
    assert record.runtime.notes[0].startswith("Training without fused layers: with them, the ")
    assert_matches_stock(record.result(), stock_step(tiny_model(), ROWS))


def default_config_in_miniature(folder, model_type):
    save_tiny_checkpoint(model_type, folder, lively=False)
    return folder


@pytest.mark.parametrize("model_type", ["dory", "qwen3_5_text"])
def test_a_model_that_magnifies_rounding_at_random_weights_is_checked_whole_in_bf16(tmp_path, model_type):
    """At plain random weights, stock's own gradients of these are off by more than half in bf16."""
    case = Case(default_config_in_miniature(tmp_path, model_type), ROWS, plan={"precision": "bf16"})

    assert step_was_checked(case.train().runtime)


def test_a_gradient_that_only_bf16_hides_is_named_as_unchecked_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr(step, "condition_weights", lambda model, _: randomize(model))
    monkeypatch.setattr(step, "well_conditioned", lambda miniature, **_: miniature)
    folder = default_config_in_miniature(tmp_path, "qwen3_5_text")

    notes = Case(folder, ROWS, plan={"precision": "bf16"}, may_be_unchecked=True).train().runtime.notes

    (note,) = [note for note in notes if note.startswith("Unchecked")]
    assert note.startswith("Unchecked in bf16")
    assert "linear_attn.A_log" in note


def lose_earlier_micro_batches(monkeypatch):
    def overwrite(gradients):
        for master, gradient in gradients.items():
            master.grad = gradient.float()

    monkeypatch.setattr(compute_copies, "_add_gradients", overwrite)


def never_reduce_the_last_micro_batch(monkeypatch):
    def defer(root, *, is_last, keep_gathered):
        root.set_requires_gradient_sync(not is_last)

    monkeypatch.setattr(accumulation, "defer_communication", defer)


@pytest.mark.parametrize(("fault", "ranks"), [(lose_earlier_micro_batches, 1), (never_reduce_the_last_micro_batch, 2)])
def test_a_wrong_step_in_bf16_is_refused_before_the_weights_are_loaded(tmp_path, monkeypatch, fault, ranks):
    fault(monkeypatch)
    monkeypatch.setattr(engine, "build_model", None)

    with pytest.raises(JobError, match=r"differs from stock.*lora_") as raised:
        Case(save_tiny_model(tmp_path), ROWS, {"lora": {}}, {"precision": "bf16"}).train(ranks)

    assert raised.value.reason == Reason.KERNEL_CHECK_FAILED


def test_an_out_of_memory_error_in_the_step_is_no_mismatch(tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(step, "build_model", exhausted)

    with pytest.raises(torch.OutOfMemoryError):
        Case(save_tiny_model(tmp_path), ROWS).train()


@pytest.mark.parametrize(
    ("owner", "name"),
    [(step, "gradient_errors"), (step, "condition_weights"), (miniature, "shrink_config"), (CAUSAL_LM, "loss")],
)
def test_a_bug_in_the_trainer_ends_the_job_and_never_switches_the_check_off(tmp_path, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        Case(save_tiny_model(tmp_path), ROWS, may_be_unchecked=True).train()


def fail_in_stock(monkeypatch, times):
    """Stock transformers raises an error of its own when it is asked to save to a folder that is a number."""
    save, calls = LlamaForCausalLM.save_pretrained, count()
    monkeypatch.setattr(
        LlamaForCausalLM, "save_pretrained", lambda own, to: save(own, 0.5 if next(calls) < times else to)
    )


def test_a_passing_error_in_stock_does_not_switch_the_check_off(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    fail_in_stock(monkeypatch, times=1)

    assert Case(tmp_path, ROWS).train().runtime.notes == []


def test_a_model_that_rejects_the_conditioned_config_is_checked_on_its_plain_miniature(tmp_path, monkeypatch):
    monkeypatch.setattr(conditioning, "_NORM_EPSILON", "no number")
    scale_gradient(monkeypatch, "k_proj.weight", 1.1, torch.float32)

    with pytest.raises(JobError, match=r"k_proj\.weight is off by 10"):
        Case(save_tiny_model(tmp_path), ROWS).train()


def test_a_gradient_that_is_nan_only_once_is_not_excused_by_later_steps(tmp_path, monkeypatch):
    take, calls = step.StepCheck._own_step, count()

    def nan_at_first(*arguments):
        return take(*arguments) | ({"the loss": torch.tensor(torch.nan)} if next(calls) == 0 else {})

    monkeypatch.setattr(step.StepCheck, "_own_step", nan_at_first)

    (note,) = Case(save_tiny_model(tmp_path), ROWS).train().runtime.notes

    assert note == "Training without fused layers: with them, the loss is not finite."


def test_a_step_that_stock_cannot_take_is_named_as_unchecked(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    fail_in_stock(monkeypatch, times=4)

    (note,) = Case(tmp_path, ROWS, may_be_unchecked=True).train().runtime.notes

    assert note.startswith("No step in fp32 was checked, as stock transformers cannot take one: TypeError")
