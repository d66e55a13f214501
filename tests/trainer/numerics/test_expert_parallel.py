"""Dividing a mixture's experts among ranks changes nothing. benchmarks/expert_parallel.py has many more cases."""

from collections import Counter

import pytest
import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model.expert_parallel import DividedExperts, ExpertPlacement
from finetune_trainer.output.checkpoints import checkpointer
from support.engines import Case
from support.mixtures import MIXTURES, ON_ATTENTION, ON_EXPERTS, ROWS, Mixture, train_mixtures
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.runs import Killed, TinyJob, kill_at

RECOMPUTED = {"activationCheckpointing": True}


@pytest.mark.parametrize(("experts", "shard_size", "degree"), [(128, 128, 8), (128, 24, 8), (32, 64, 8), (3, 4, 4)])
def test_a_rank_computes_the_experts_that_it_gathers(experts, shard_size, degree):
    placement = ExpertPlacement(experts, shard_size, degree)
    shards = [shard.tolist() for shard in torch.arange(experts).chunk(shard_size)]
    shards += [[]] * (shard_size - len(shards))
    padded = [shard + [0] * (len(shards[0]) - len(shard)) for shard in shards]
    stacks = [[expert for shard in padded[rank::degree] for expert in shard] for rank in range(degree)]

    assert [placement.computed_by(rank) for rank in range(degree)] == stacks
    assert torch.tensor(stacks).flatten()[placement.rows()].tolist() == list(range(experts))


@pytest.mark.slow
def test_four_ranks_match_stock(tmp_path):
    mixtures = [
        # Five experts leave the shards of unequal size, and the last one empty.
        Mixture("qwen3_moe", {"expertParallel": 2} | RECOMPUTED, config={"num_experts": 5}, max_grad_norm=0.1),
        Mixture("gpt_oss", {"expertParallel": 2, "contextParallel": 2}, ON_EXPERTS),
        Mixture("deepseek_v3", {"expertParallel": 2, "shardSize": 2, "keepGathered": True}),
        Mixture("nemotron_h", {"expertParallel": 4} | RECOMPUTED, ON_ATTENTION),
        # Three ranks have no example, and the last has no expert and so gets no token.
        Mixture("qwen3_moe", {"expertParallel": 4}, config={"num_experts": 3}, rows=ROWS[:1]),
    ]

    records = train_mixtures(tmp_path, 4, mixtures, step_check=False)

    assert [mixture.differences(record) for mixture, record in zip(mixtures, records, strict=True)] == [[]] * 5


@pytest.mark.slow
def test_the_imbalance_is_that_of_stocks_routing(tmp_path):
    # The two rows fill both ranks, so that no filler document is routed.
    mixture = Mixture("qwen3_moe", {"expertParallel": 2, "microBatchTokens": 64} | RECOMPUTED, rows=ROWS[1:4:2])
    model, loads = mixture.stock()[0], [Counter(), Counter()]
    for layer, load in zip(model.model.layers, loads, strict=True):
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, given, load=load: load.update(given[1].flatten().tolist())
        )
    for tokens, _ in mixture.rows:
        model(torch.tensor([tokens]))
    counts = torch.tensor([[load[expert] for expert in range(8)] for load in loads]).double()

    (record,) = train_mixtures(tmp_path, 2, [mixture], step_check=False)

    by_name = {"expertImbalance": counts, "expertRankImbalance": counts.view(2, 2, 4).sum(dim=2)}
    expected = {name: (own.amax(dim=1) / own.mean(dim=1)).mean().item() for name, own in by_name.items()}
    assert record.steps[0].metrics == pytest.approx(expected)


def swapped_rows(placement, rows=ExpertPlacement.rows):
    """Sends tokens to the right rank, but to its neighbouring expert."""
    return [row ^ 1 if placement.per_rank > 1 else row for row in rows(placement)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [(ExpertPlacement, "rows", swapped_rows), (DividedExperts, "average_gradients", lambda _: None)],
    ids=["tokens reach the wrong expert", "gradients are not averaged"],
)
def test_the_start_up_check_catches_a_fault(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(*fault)
    case = Mixture("qwen3_moe", {"expertParallel": 2, "precision": "bf16"}).case(tmp_path)

    with pytest.raises(JobError, match=r"is off by .* runtime\.expertParallel") as raised:
        case.train(2)
    assert raised.value.reason == Reason.KERNEL_CHECK_FAILED


@pytest.mark.slow
def test_the_trainer_refuses_experts_that_it_cannot_divide(tmp_path):
    case = Case(save_tiny_model(tmp_path, "llama4_text"), ROWS, plan={"expertParallel": 2})

    with pytest.raises(JobError, match="no experts that can be divided") as raised:
        run_ranks(2, case.record)
    assert raised.value.field == "spec.runtime.expertParallel"


@pytest.mark.slow
def test_a_run_resumes_with_and_without_it_onto_the_same_curve_and_export(tmp_path, monkeypatch):
    save = checkpointer.Checkpointer.save_in_background
    monkeypatch.setattr(checkpointer.Checkpointer, "save_in_background", lambda own, *at: (save(own, *at), own.wait()))
    sections = {"training": {"epochs": 2}, "checkpoint": {"everySteps": 2}}
    plain = TinyJob.create(tmp_path, "qwen3_moe", MIXTURES["qwen3_moe"], **sections)
    plain.train()

    for ranks, killed_at in ((2, 3), (1, 5)):
        with pytest.raises(Killed):
            plain.variant("moved", runtime={"expertParallel": ranks}).train(ranks, kill_at(killed_at))
    moved = plain.variant("moved", runtime={"expertParallel": 2})
    moved.train(2)

    assert [start["fromStep"] for start in moved.record()["starts"]] == [0, 2, 4]
    assert [line["step"] for line in moved.metrics() if "expertImbalance" in line] == [1, 2, 5, 6, 7, 8]
    curve = [{name: value for name, value in line.items() if "Imbalance" not in name} for line in moved.curve()]
    assert curve == [pytest.approx(line, rel=1e-4) for line in plain.curve()]
    assert moved.weights().keys() == plain.weights().keys()
    for name, expected in plain.weights().items():
        assert (moved.weights()[name] - expected).norm() <= 1e-4 * expected.norm(), name
