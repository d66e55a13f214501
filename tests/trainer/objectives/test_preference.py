"""Each loss on pairs, and every gradient, matches a plain loop over pairs on stock transformers."""

from typing import get_args

import pytest
import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.training import ObjectiveName, TrainingSpec
from finetune_trainer.objectives.objective import find_objective
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.pairs import random_pairs, stock_preference
from support.stock import assert_matches_stock, with_random_adapters

PAIRS = random_pairs([(30, 5, 9), (1, 1, 20), (14, 25, 2), (50, 3, 3), (9, 12, 16)])
HELD_OUT = random_pairs([(12, 4, 7), (20, 9, 1), (3, 2, 2), (10, 6, 11), (25, 1, 4), (8, 13, 5)], seed=1)
LOSSES = {
    "dpo": ("dpo", {"nllWeight": 0.3}),
    "ipo": ("dpo", {"loss": "ipo", "beta": 0.5}),
    "hinge": ("dpo", {"loss": "hinge", "beta": 0.15}),
    "simpo": ("simpo", {"gamma": 0.5}),
    "orpo": ("orpo", {"beta": 0.7}),
}
LAYOUTS = {"one": (1, {}), "two": (2, {}), "cp2": (2, {"contextParallel": 2})}
# Each family meets every layout, and each loss runs on two ranks. benchmarks/preference_layouts.py runs all cases.
CASES = [
    *(("simpo", "llama", "one"), ("orpo", "llama", "two"), ("hinge", "llama", "cp2")),
    *(("hinge", "mistral", "one"), ("dpo", "mistral", "two"), ("ipo", "mistral", "cp2")),
    *(("ipo", "nemotron_h", "one"), ("simpo", "nemotron_h", "two"), ("dpo", "nemotron_h", "cp2")),
]


def compare(folder, name, family, layout, lora=None, runtime=None):
    """The second step is compared, since at the first DPO's model is still its reference."""
    (objective, preference), (ranks, plan) = LOSSES[name], LAYOUTS[layout]
    training = {"objective": objective, "preference": preference, "epochs": 2, "batchSize": 5, "learningRate": 1e-3}
    spec = {"training": training, "runtime": runtime or {}} | ({"lora": lora} if lora else {})
    record = Case(save_tiny_model(folder, family), PAIRS, spec, plan, eval_rows=HELD_OUT).train(ranks)

    model = with_random_adapters(tiny_model(family), **lora)[0] if lora else tiny_model(family)
    model.load_state_dict(record.weights[1], strict=False)
    stock = model.eval(), tiny_model(family).eval()
    loss, metrics = stock_preference(*stock, PAIRS, objective, **preference)
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert_matches_stock(record.result(2), (loss.item(), gradients))
    assert record.steps[1].metrics == pytest.approx(metrics, rel=1e-4, abs=1e-5)
    with torch.no_grad():
        loss, metrics = stock_preference(*stock, HELD_OUT, objective, **preference)
    assert record.eval_losses[1] == pytest.approx(loss.item(), rel=1e-4)
    assert record.evaluations[1].metrics == pytest.approx(metrics, rel=1e-4, abs=1e-5)
    return record


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family", "layout"), CASES)
def test_the_loss_and_every_gradient_match_stock(tmp_path, name, family, layout):
    record = compare(tmp_path, name, family, layout)
    assert record.runtime.shared_prefixes == (family != "nemotron_h")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "layout"), [("dpo", "gemma2", "two"), ("orpo", "llama", "cp2"), ("ipo", "bloom", "two")]
)
def test_so_do_those_of_an_adapter(tmp_path, name, family, layout):
    record = compare(tmp_path, name, family, layout, lora={"rank": 4})
    assert record.runtime.packing == (family != "bloom")


def test_dpo_starts_at_a_tie_even_in_a_model_with_dropout_and_computes_each_prompt_once(tmp_path):
    folder = save_tiny_model(tmp_path, "gpt2", attn_pdrop=0.3, resid_pdrop=0.3)
    spec = {"training": {"objective": "dpo"}}
    shared, unshared = (
        Case(folder, PAIRS[::3], spec | {"runtime": {"packing": packing}}).train().steps[0]
        for packing in ("auto", "never")
    )

    assert shared.metrics == {"rewardAccuracy": 0, "rewardMargin": 0}
    assert shared.loss == pytest.approx(0.693147)
    assert shared.flops < 0.7 * unshared.flops


@pytest.mark.parametrize("name", get_args(ObjectiveName))
def test_the_planner_counts_the_scoring_passes_that_the_objective_makes(name):
    training = TrainingSpec(objective=name)
    assert training.scoring_passes == len(find_objective(training)(training, None, None).scoring_passes())


def test_a_reference_that_is_not_finite_is_blamed_on_the_models_weights(tmp_path):
    model = tiny_model("llama")
    model.model.norm.weight.data.fill_(3e38)
    model.save_pretrained(tmp_path)

    with pytest.raises(JobError, match="Scoring the pairs with the reference model gave a value") as raised:
        Case(tmp_path, PAIRS, {"training": {"objective": "dpo"}}).train()
    assert (raised.value.reason, raised.value.field) == (Reason.NON_FINITE_LOSS, "spec.model.uri")
