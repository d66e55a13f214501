"""The start-up check notices what goes wrong only in the step as the job takes it."""

import pytest
import torch
from transformers import AutoConfig

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.checks import step
from finetune_trainer.checks.miniature import MiniatureScale, miniature
from finetune_trainer.kernels.cpu.layers import CpuGate
from finetune_trainer.model import compute_copies
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.objectives import accumulation
from finetune_trainer.training import engine
from support.engines import Case, step_was_checked
from support.models import save_tiny_model, tiny_model
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([9, 14])


def test_a_fused_layer_that_is_wrong_only_inside_the_model_is_left_out(tmp_path, monkeypatch):
    def swapped(fusion, layer, x):
        return layer.down_proj(fusion.activate(layer, layer.up_proj(x), layer.gate_proj(x)))

    monkeypatch.setattr(CpuGate, "forward", swapped)

    record = Case(save_tiny_model(tmp_path), ROWS).train()

    assert record.runtime.fused_layers == []
    assert record.runtime.notes[0].startswith("Training without fused layers: with them, the ")
    assert_matches_stock(record.result(), stock_step(tiny_model(), ROWS))


def test_a_miniature_that_magnifies_rounding_is_no_mismatch(tmp_path):
    """At random weights, Dory's attention scores run into the hundreds."""
    AutoConfig.for_model("dory", num_hidden_layers=3, n_input_layers=1, n_output_layers=1).save_pretrained(tmp_path)
    real = find_architecture(tmp_path, "causal-lm", trust_remote_code=False)
    miniature(real, MiniatureScale(vocabulary=512, threshold=32, rope_length=48)).build("eager").save_pretrained(
        tmp_path
    )

    assert step_was_checked(Case(tmp_path, ROWS).train(2).runtime)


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

    with pytest.raises(JobError, match=r"in bf16 differs from stock.*lora_") as raised:
        Case(save_tiny_model(tmp_path), ROWS, {"lora": {}}, {"precision": "bf16"}).train(ranks)

    assert raised.value.reason == Reason.KERNEL_CHECK_FAILED


def test_an_out_of_memory_error_in_the_step_is_no_mismatch(tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(step, "build_model", exhausted)

    with pytest.raises(torch.OutOfMemoryError):
        Case(save_tiny_model(tmp_path), ROWS).train()


def test_a_bug_in_the_check_is_no_mismatch(tmp_path, monkeypatch):
    monkeypatch.setattr(step, "relative_errors", lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        Case(save_tiny_model(tmp_path), ROWS).train()
