"""When the planner divides a mixture's experts among ranks, and when it refuses to."""

from itertools import product

import pytest

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_operator.placement import LocalMachine, plan_job, plan_local
from support.placement import LLAMA_8B, QWEN3_30B, QWEN3_235B, fleet_of, gpu_nodes, job_spec, qwen3_mixture, with_data

LARGE = {"resources": {"gpus": 128}, "training": {"batchSize": 128}}


def plan(model, gpu="H100", *, network=True, out_of_memory=0, **spec):
    nodes = gpu_nodes(gpu, 64, allocatable={"rdma/ib": 8} if network else None)
    return plan_job(job_spec(**spec), with_data(model, 4096), fleet_of(nodes), out_of_memory=out_of_memory)


def test_auto_divides_experts_that_would_cross_nodes_and_says_so():
    planned = plan(QWEN3_235B, **LARGE)

    assert planned.to_wire()["expertParallel"] == planned.expert_parallel > 1
    assert f"expert parallelism {planned.expert_parallel}: each rank computes" in " ".join(planned.reasons)


def test_auto_takes_it_only_if_it_is_faster_on_the_same_gpus_and_never_across_tcp():
    sizes = [(QWEN3_30B, 8), (QWEN3_30B, "auto"), (QWEN3_235B, 128), (QWEN3_235B, "auto")]
    degrees = set()
    for (model, gpus), lora, batch, network in product(sizes, (None, {}), (16, 1024), (True, False)):
        job = {"lora": lora, "resources": {"gpus": gpus}, "training": {"batchSize": batch}, "network": network}
        auto, plain = plan(model, **job), plan(model, runtime={"expertParallel": 1}, **job)
        degrees.add(auto.expert_parallel)

        assert auto.ranks == plain.ranks
        assert auto.shard_size % auto.expert_parallel == 0
        assert auto.estimate.seconds <= plain.estimate.seconds
        assert auto.estimate.seconds < plain.estimate.seconds or auto.expert_parallel == 1
        assert network or auto.expert_parallel <= auto.processes_per_node
    assert 1 in degrees
    assert max(degrees) > 8


def test_auto_takes_it_if_a_whole_layer_of_experts_fits_on_no_gpu():
    model, job = qwen3_mixture(8, 8192, 64, 4096), {"resources": {"gpus": 64}}

    assert plan(model, **job).expert_parallel > 1
    with pytest.raises(JobError, match=r"set runtime\.expertParallel to auto"):
        plan(model, runtime={"expertParallel": 1}, **job)


def test_after_running_out_of_memory_auto_first_tries_the_plans_that_uneven_routing_cannot_break():
    plans = [plan(QWEN3_235B, out_of_memory=failures, **LARGE) for failures in range(3)]

    assert [own.expert_parallel > 1 for own in plans] == [True, False, True]
    assert plans[1] == plan(QWEN3_235B, out_of_memory=1, runtime={"expertParallel": 1}, **LARGE)
    assert plans[2].estimated_memory_bytes < min(own.estimated_memory_bytes for own in plans[:2])


def test_with_more_gpus_than_experts_there_is_still_a_plain_plan_to_fall_back_on():
    planned = plan(QWEN3_235B, out_of_memory=1, **LARGE | {"resources": {"gpus": 256}})

    assert (planned.expert_parallel, planned.shard_size) == (1, 128)


@pytest.mark.parametrize(
    ("changes", "spec"),
    [
        ({"remote_code": True}, {}),
        ({"model_type": "llama4"}, {}),
        ({}, {"runtime": {"compile": True}}),
        ({}, {"graders": [{"builtin": "exact-match"}], "dataset": {"uri": "hf://a/b", "evalFraction": 0.1}}),
    ],
    ids=["remote code", "other experts", "compiled", "generating"],
)
def test_auto_leaves_it_out(changes, spec):
    assert plan(QWEN3_235B.model_copy(update=changes), **LARGE, **spec).expert_parallel == 1


def test_a_number_decides_the_gpus_and_the_shard_group():
    planned = plan(QWEN3_30B, lora={}, runtime={"expertParallel": 16}, network=False)
    local = plan_local(job_spec(runtime={"expertParallel": 2}), with_data(QWEN3_30B, 64), LocalMachine())

    assert (planned.ranks, planned.shard_size, planned.expert_parallel) == (16, 16, 16)
    assert (local.ranks, local.shard_size, local.expert_parallel) == (2, 2, 2)


@pytest.mark.parametrize(
    ("model", "runtime", "gpus", "reason", "words"),
    [
        (QWEN3_30B, {"expertParallel": 3}, 6, Reason.INVALID_SPEC, "3 does not divide the model's 128 experts"),
        (QWEN3_30B, {"expertParallel": 16}, 8, Reason.INVALID_SPEC, r"16 does not divide resources.gpus \(8\)"),
        (QWEN3_30B, {"compile": True}, 8, Reason.INVALID_SPEC, "cannot be combined with runtime.compile"),
        (LLAMA_8B, {}, 8, Reason.MODEL_UNSUPPORTED, "has no experts"),
        (QWEN3_30B.model_copy(update={"remote_code": True}), {}, 8, Reason.MODEL_UNSUPPORTED, "own code"),
        (QWEN3_30B.model_copy(update={"model_type": "dbrx"}), {}, 8, Reason.MODEL_UNSUPPORTED, "a dbrx model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_number_that_cannot_work_is_refused(model, runtime, gpus, reason, words):
    with pytest.raises(JobError, match=words) as raised:
        plan(model, runtime={"expertParallel": 2} | runtime, resources={"gpus": gpus})

    assert (raised.value.reason, raised.value.field) == (reason, "spec.runtime.expertParallel")
