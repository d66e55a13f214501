"""The optimizer and the schedule are those of a plain training loop."""

import math

import pytest
import torch
from transformers import get_scheduler

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import random_rows, stock_loss

ROWS = random_rows([9, 40, 5, 22, 31, 12])


@pytest.mark.parametrize(
    ("schedule", "stock_schedule", "ranks"),
    [("cosine", "cosine", 2), ("linear", "linear", 1), ("constant", "constant_with_warmup", 1)],
)
def test_a_run_follows_a_plain_training_loop(tmp_path, schedule, stock_schedule, ranks):
    training = {"batchSize": 2, "epochs": 2, "schedule": schedule, "warmupRatio": 0.2, "weightDecay": 0.5}
    record = Case(save_tiny_model(tmp_path), ROWS, {"training": training | {"maxGradNorm": 1}}).train(ranks)

    model = tiny_model()
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.5}, {"params": vectors}], 1e-2, weight_decay=0
    )
    scheduler = get_scheduler(stock_schedule, optimizer, math.ceil(0.2 * 6), 6)
    for step, start in zip(record.steps, [0, 2, 4] * 2, strict=True):
        if scheduler.last_epoch < 2:  # Stock's warm-up starts at 0, and ours at a third of the peak.
            for group in optimizer.param_groups:
                group["lr"] = 1e-2 * (scheduler.last_epoch + 1) / 3
        step_loss = stock_loss(model, ROWS[start : start + 2])
        step_loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        expected = (step_loss.item(), norm.item(), optimizer.param_groups[0]["lr"])
        assert (step.loss, step.grad_norm, step.learning_rate) == pytest.approx(expected, rel=1e-4)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def test_a_run_of_one_step_learns(tmp_path):
    record = Case(save_tiny_model(tmp_path), ROWS, {"training": {"warmupRatio": 0.03}}).train()

    assert [step.learning_rate for step in record.steps] == [1e-2 / 2]
    assert all((record.final[name] != weight).any() for name, weight in record.weights[0].items())


@pytest.mark.slow
@pytest.mark.parametrize("spec", [{}, {"lora": {}}], ids=["full", "lora"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_keeps_fp32_weights_and_stays_close(tmp_path, precision, spec):
    half, full = (
        Case(save_tiny_model(tmp_path), ROWS, spec, {"precision": name}).train() for name in (precision, "fp32")
    )

    assert {weight.dtype for weight in half.weights[0].values()} == {torch.float32}
    assert half.steps[0].loss != full.steps[0].loss
    assert half.steps[0].loss == pytest.approx(full.steps[0].loss, rel=1e-2)
    assert half.steps[0].grad_norm == pytest.approx(full.steps[0].grad_norm, rel=3e-2)


@pytest.mark.slow
def test_an_fp16_overflow_repeats_the_step_instead_of_skipping_it(tmp_path):
    case = Case(save_tiny_model(tmp_path), ROWS, plan={"precision": "fp16"})

    def step_at_too_high_a_scale():
        trainer = case.trainer()
        engine = trainer.engine
        engine.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
        return (
            trainer.step(1),
            engine.scaler.get_scale(),
            {int(state["step"]) for state in engine.optimizer.state.values()},
        )

    step, scale, updates = run_ranks(2, step_at_too_high_a_scale)[0]

    assert scale < 2.0**24
    assert updates == {1}
    assert step.grad_norm == pytest.approx(case.train().steps[0].grad_norm, rel=1e-2)


@pytest.mark.parametrize(
    ("weight", "value"),
    [
        ("model.norm.weight", torch.inf),
        # Its square overflows, and the final norm then gives zeros: a finite loss, in stock transformers too.
        ("model.layers.1.mlp.down_proj.weight", 1e25),
    ],
)
def test_a_model_that_has_diverged_stops_the_run(tmp_path, weight, value):
    model = tiny_model()
    model.get_parameter(weight).data[0] = value
    model.save_pretrained(tmp_path)

    with pytest.raises(JobError) as raised:
        Case(tmp_path, ROWS).train()

    assert (raised.value.reason, raised.value.field) == (Reason.NON_FINITE_LOSS, "spec.model.uri")
