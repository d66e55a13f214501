"""Layouts are chosen by their estimated time, and the plan's estimate and reasons come from the same model."""

import re

import pytest

from finetune_api.errors import JobError
from finetune_operator.placement import plan_job
from finetune_operator.placement.memory import estimate
from finetune_operator.placement.quantities import GIB
from finetune_operator.placement.workload import TrainingLayout, Workload
from support.placement import (
    LLAMA_8B,
    LLAMA_70B,
    QWEN3_30B,
    QWEN3_235B,
    fleet_of,
    gpu_nodes,
    job_spec,
    nvidia_labels,
    with_data,
    with_pairs,
)

EXPERTS = {"experts": True}


def plan(facts, gpu="H100", *, labels=None, network=True, out_of_memory=0, **spec):
    nodes = gpu_nodes(gpu, 32, labels=labels, allocatable={"rdma/ib": 8} if network else None)
    return plan_job(job_spec(**spec), facts, fleet_of(nodes), out_of_memory=out_of_memory)


def reason(planned, words):
    return next((reason for reason in planned.reasons if words in reason), None)


def host_seconds(planned):
    return float(re.search(r"on the host \((\S+) s", reason(planned, "speed:"))[1])


def plans_after_each_failure(facts, **spec):
    plans = []
    with pytest.raises(JobError, match="no plan needs less memory"):  # noqa: PT012
        for failures in range(20):
            plans.append(plan(facts, out_of_memory=failures, **spec))
    return plans


def test_a_job_that_barely_fits_packs_short_examples_up_to_the_longest():
    planned = plan(with_data(QWEN3_30B, 4096, mean=300), lora=EXPERTS, resources={"gpus": 1})

    assert reason(planned, "may run out of memory")
    assert (planned.micro_batch_tokens, planned.activation_checkpointing) == (4096, True)
    assert "recomputedPercent" not in planned.to_wire()


def test_the_plans_after_a_failure_recompute_all_or_nothing_and_end_at_the_longest_example():
    first, *later = plans = plans_after_each_failure(with_data(LLAMA_8B, 20_000), lora={}, resources={"gpus": 1})

    assert first.recomputed_percent
    assert [planned.recomputed_percent for planned in later] == [None] * len(later)
    sizes = [planned.estimated_memory_bytes for planned in plans]
    assert sizes == sorted(set(sizes), reverse=True)
    assert (later[-1].micro_batch_tokens, later[-1].activation_checkpointing) == (20_000, True)


def test_the_last_plan_for_pairs_packs_no_more_than_the_longest_pair_with_its_prompt_shared():
    spec = {"lora": {}, "resources": {"gpus": 1}, "training": {"objective": "dpo"}}

    assert plans_after_each_failure(with_pairs(LLAMA_8B, 4096), **spec)[-1].micro_batch_tokens == 6144


def test_a_large_mixture_is_gathered_once_for_a_ranks_whole_share_of_the_step():
    planned = plan(QWEN3_30B, lora=EXPERTS, resources={"gpus": 8})

    assert (planned.shard_size, planned.micro_batch_tokens) == (8, 16_384)
    assert re.search(r"in \d+ of 48 blocks", reason(planned, "activation checkpointing"))


def test_no_more_blocks_are_recomputed_than_memory_demands():
    spec = {"lora": {}, "training": {"maxLength": 32_768}}
    planned = plan(LLAMA_8B, **spec)
    one_block_fewer = TrainingLayout(1, 1, 32_768, True, recomputed_percent=planned.recomputed_percent - 4)

    leaner = estimate(Workload(LLAMA_8B, 16, 2, 32_768), one_block_fewer, ranks=1).total
    assert planned.estimated_memory_bytes <= 0.93 * 68.4 * GIB < leaner
    always = plan(LLAMA_8B, **spec, runtime={"activationCheckpointing": "always"})
    assert (always.activation_checkpointing, always.recomputed_percent) == (True, None)
    assert always.estimate.seconds > planned.estimate.seconds


def test_pcie_costs_time_that_nvlink_does_not():
    pcie = nvidia_labels("NVIDIA-A100-80GB-PCIe", "8.0", 81920)
    spec = {"resources": {"gpus": 8}, "training": {"batchSize": 8}}

    assert (
        plan(LLAMA_8B, "A100", labels=pcie, **spec).estimate.seconds
        > 1.5 * plan(LLAMA_8B, "A100", **spec).estimate.seconds
    )


def test_idle_ranks_and_the_network_show_in_the_estimate():
    few, enough = (plan(QWEN3_235B, training={"batchSize": size}) for size in (32, 128))

    assert few.ranks == enough.ranks == 128
    assert few.estimate.gpu_hours == pytest.approx(4 * enough.estimate.gpu_hours, rel=0.02)
    assert reason(few, "leaves 96 of 128 ranks idle")
    assert not reason(enough, "idle")
    # Each rank sends 1.9 TB in a step, which takes over 4 s even at 400 GB/s.
    assert enough.estimate.seconds > 4 * 10_000 / 128
    assert plan(QWEN3_235B, network=False).estimate.seconds > 10 * few.estimate.seconds


def test_the_degree_of_context_parallelism_leaves_no_group_idle_and_a_named_one_that_does_is_pointed_out():
    spec = {"training": {"maxLength": 131_072, "batchSize": 16}, "resources": {"gpus": 48}}
    chosen, named = plan(LLAMA_70B, **spec), plan(LLAMA_70B, **spec, runtime={"contextParallel": 8})

    assert 16 % (48 // chosen.context_parallel) == 0
    assert reason(named, "leaves 16 of 48 ranks idle for 1/3 of its time")
    assert chosen.estimate.seconds < named.estimate.seconds


def test_a_pair_takes_as_long_as_its_two_sequences():
    spec = {"lora": {}, "resources": {"gpus": 8}, "runtime": {"contextParallel": 8}}
    pairs = plan(LLAMA_8B, **spec, training={"maxLength": 65_536, "maxSteps": 1, "batchSize": 4, "objective": "orpo"})
    singles = plan(LLAMA_8B, **spec, training={"maxLength": 65_536, "maxSteps": 1, "batchSize": 8})

    assert pairs.estimate.seconds == pytest.approx(singles.estimate.seconds, rel=0.15)


def test_context_parallelism_is_not_taken_to_occupy_idle_ranks():
    assert plan(LLAMA_8B, resources={"gpus": 8}, training={"batchSize": 2}).context_parallel == 1


def test_the_advised_step_size_ends_the_wait_for_the_host():
    facts, spec = with_data(LLAMA_8B, 400, mean=150), {"lora": {}, "resources": {"gpus": 8}}
    advice = reason(plan(facts, **spec), "waits for the host")

    for field, value in re.findall(r"training\.(\w+) to (\d+)", advice):
        assert not reason(plan(facts, **spec, training={field: int(value)}), "waits for the host")
    assert "tokensPerStep" in advice
    assert "batchSize" in advice


@pytest.mark.parametrize(
    ("gpu", "precision", "one_by_one"),
    [
        ("H100", "bf16", False),
        ("B200", "bf16", False),
        ("H100", "fp16", False),
        ("A100", "bf16", False),
        ("RTX-5090", "bf16", False),
        ("MI300X", "bf16", False),
        ("V100", "fp16", True),
    ],
)
def test_the_plan_says_where_experts_run_one_by_one(gpu, precision, one_by_one):
    spec = {"lora": {}, "runtime": {"precision": precision}}

    assert bool(reason(plan(QWEN3_30B, gpu, **spec), "experts run one by one")) == one_by_one
    assert not reason(plan(LLAMA_8B, gpu, **spec), "experts")


def test_experts_that_run_one_by_one_cost_time():
    facts, spec = with_data(QWEN3_30B, 400, mean=150), {"lora": EXPERTS, "resources": {"gpus": 8}}
    runtime = {"precision": "fp16", "expertParallel": 1}
    grouped, looped = (plan(facts, gpu, **spec, runtime=runtime) for gpu in ("L4", "V100"))

    assert host_seconds(looped) > 2 * host_seconds(grouped)
