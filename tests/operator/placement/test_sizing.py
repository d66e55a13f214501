"""How many GPUs a job gets, and how it is laid over them."""

import pytest
from pydantic import ValidationError

from finetune_api.errors import JobError
from finetune_api.facts import ImageFacts
from finetune_api.reasons import Reason
from finetune_operator.placement import LocalGpu, LocalMachine, plan_job, plan_local
from finetune_operator.placement.quantities import GIB, parse_quantity
from support.placement import (
    LLAMA_1B,
    LLAMA_8B,
    LLAMA_70B,
    SMALL,
    fleet_of,
    gpu_nodes,
    job_spec,
    llama,
    node,
    with_data,
)

H100S = fleet_of(gpu_nodes("H100", 64))
LOCAL_H100 = LocalGpu("nvidia", "NVIDIA H100 PCIe", "sm_90", 80 * GIB)


def plan(model, **spec):
    return plan_job(job_spec(**spec), model, H100S)


@pytest.mark.parametrize(
    ("longest", "median", "is_said"), [(60_000, 500, True), (60_000, 30_000, False), (4000, 50, False)]
)
def test_the_plan_says_when_a_few_long_rows_decide_its_size(longest, median, is_said):
    facts = with_data(LLAMA_8B, longest, median)
    facts = facts.model_copy(update={"data": facts.data.model_copy(update={"median_length": median})})

    assert any("a few long rows decide the size" in reason for reason in plan(facts).reasons) == is_said


def test_auto_takes_the_fewest_gpus_that_fit_with_headroom():
    full = plan(LLAMA_70B)
    assert (full.nodes, full.processes_per_node, full.context_parallel) == (3, 8, 1)
    on_four = plan(LLAMA_70B, resources={"nodes": 4})
    assert (on_four.processes_per_node, on_four.context_parallel) == (8, 1)
    for planned in (full, on_four, plan(LLAMA_8B)):
        assert planned.estimated_memory_bytes < 0.93 * 68.4 * GIB
    assert (plan(LLAMA_8B).ranks, plan(LLAMA_8B, resources={"gpus": 2}).context_parallel) == (3, 1)
    with pytest.raises(JobError, match=r"each needs .* GiB \(weights .* but has 78.6 GiB to use"):
        plan(LLAMA_8B, resources={"gpus": 1})


def test_a_job_that_leaves_no_margin_is_tried_once_where_nothing_larger_is_allowed():
    spec = job_spec(lora={}, training={"maxLength": 512}, resources={"gpus": 2})
    tight = plan_job(spec, LLAMA_70B, H100S)
    assert 68.4 * GIB < tight.estimated_memory_bytes < 78.6 * GIB
    assert any("may run out of memory" in reason for reason in tight.reasons)
    assert plan_job(spec, LLAMA_70B, fleet_of(gpu_nodes("H100"), gpu_nodes("MI300X"))).gpu == "MI300X"
    with pytest.raises(JobError) as raised:
        plan_job(spec, LLAMA_70B, H100S, out_of_memory=1)
    assert raised.value.reason == Reason.GPU_OUT_OF_MEMORY


def test_a_frozen_base_is_replicated_unless_shards_make_room_for_a_faster_layout():
    assert plan(LLAMA_8B, lora={}, resources={"gpus": 16}).shard_size == 1
    long = {"lora": {}, "resources": {"gpus": 8}, "training": {"maxLength": 32_768}}
    sharded, on_one = plan(LLAMA_8B, **long), plan(LLAMA_8B, **long | {"resources": {"gpus": 1}})
    assert sharded.shard_size == 8
    assert sharded.recomputed_percent < on_one.recomputed_percent
    assert plan(SMALL, lora={}, resources={"gpus": 0, "nodes": 2}).shard_size == 1
    assert plan(LLAMA_70B, lora={}, resources={"gpus": 8}).shard_size == 8
    assert plan(LLAMA_8B, resources={"gpus": 8}).shard_size == 8


def test_one_gpu_keeps_a_half_precision_copy_where_it_fits():
    assert plan(LLAMA_1B, resources={"gpus": 1}).keep_gathered
    assert not plan(llama(40, 2560, 9728, 32, 8, tied=True), resources={"gpus": 1}).keep_gathered


def test_the_host_has_room_for_one_copy_of_each_ranks_checkpoint():
    def beyond_the_processes(planned):
        return parse_quantity(planned.pod.memory) - planned.ranks * 3 * GIB - 5 * GIB

    full = plan(LLAMA_8B, resources={"gpus": 8})
    assert beyond_the_processes(full) == pytest.approx(12 * LLAMA_8B.parameters, rel=0.001)
    replicas = plan(LLAMA_8B, lora={}, resources={"gpus": 8})
    assert beyond_the_processes(replicas) == pytest.approx(8 * 12 * 41_943_040, rel=0.001)


def test_lora_on_8b_takes_one_gpu_and_full_70b_several_nodes():
    assert plan(LLAMA_8B, lora={}).ranks == 1
    full = plan(LLAMA_70B)
    assert full.nodes >= 3
    assert full.shard_size == full.ranks


def test_a_refusal_says_what_to_change():
    with pytest.raises(JobError, match=r"raise resources\.gpus or set it to auto, set lora, or lower training\.max"):
        plan(LLAMA_70B, resources={"gpus": 8})


@pytest.mark.parametrize(
    ("resources", "nodes", "per_node"),
    [({"gpus": 16}, 2, 8), ({"gpus": 12}, 2, 6), ({"gpus": 8, "nodes": 4}, 4, 2), ({"nodes": 2}, 2, 8)],
)
def test_gpus_is_a_total_over_the_fewest_nodes(resources, nodes, per_node):
    planned = plan(SMALL, resources=resources)
    assert (planned.nodes, planned.processes_per_node) == (nodes, per_node)


def test_one_wide_node_does_not_stand_for_its_narrow_neighbours():
    fleet = fleet_of(gpu_nodes("H100", name="wide"), gpu_nodes("H100", 3, gpus=4))
    planned = plan_job(job_spec(resources={"gpus": 16}), SMALL, fleet)
    assert (planned.nodes, planned.processes_per_node) == (4, 4)


@pytest.mark.parametrize("resources", [{"gpus": 3, "nodes": 2}, {"gpus": 0, "vendor": "amd"}, {"gpus": True}])
def test_contradictory_resources_are_refused(resources):
    with pytest.raises(ValidationError):
        job_spec(resources=resources)


def test_weights_are_sharded_inside_a_node_and_copied_across_nodes_where_they_fit():
    assert plan(LLAMA_8B, resources={"gpus": 32}).shard_size == 8
    spec = job_spec(resources={"gpus": 512}, training={"batchSize": 4096})
    fleet = fleet_of(gpu_nodes("H100", 64, allocatable={"rdma/ib": 8}))
    assert 8 < plan_job(spec, LLAMA_70B, fleet).shard_size < 512


def test_more_ranks_than_examples_in_a_step_are_pointed_out():
    idle = "a step of 32 examples leaves 32 of 64 ranks idle; a multiple of 64 examples would keep them all busy"
    assert idle in plan(SMALL, resources={"gpus": 64}).reasons
    assert not any("busy" in reason for reason in plan(SMALL, resources={"gpus": 32}).reasons)


def test_activations_are_recomputed_only_when_they_do_not_fit():
    assert not plan(LLAMA_1B).activation_checkpointing
    assert plan(LLAMA_8B, lora={}, training={"maxLength": 32_768}).activation_checkpointing
    assert plan(LLAMA_1B, runtime={"activationCheckpointing": "always"}).activation_checkpointing


def test_context_parallelism_comes_in_for_examples_too_long_for_one_gpu():
    assert plan(LLAMA_8B, resources={"gpus": 8}).context_parallel == 1
    assert plan(LLAMA_70B, training={"maxLength": 32_768}).context_parallel in (2, 4, 8)
    long = plan(LLAMA_8B, training={"maxLength": 524_288})
    assert long.context_parallel >= 4
    assert any("exceed the model's context of 131,072" in reason for reason in long.reasons)


def test_sizing_uses_the_longest_real_example_once_it_is_known():
    spec = job_spec(lora={}, training={"maxLength": 524_288})
    assert plan_job(spec, with_data(LLAMA_8B, longest=900), H100S).ranks == 1


def test_an_explicit_degree_sets_the_multiple_of_ranks():
    assert plan(SMALL, runtime={"contextParallel": 4}).ranks == 4
    on_cpu = plan(SMALL, resources={"gpus": 0, "nodes": 2}, runtime={"contextParallel": 4})
    assert (on_cpu.nodes, on_cpu.processes_per_node, on_cpu.context_parallel) == (2, 2, 4)


def test_each_out_of_memory_failure_gives_a_leaner_plan_until_none_is_left():
    spec, sizes = job_spec(resources={"gpus": 1}), []
    with pytest.raises(JobError) as raised:  # noqa: PT012
        for failures in range(30):
            sizes.append(plan_job(spec, LLAMA_1B, H100S, out_of_memory=failures).estimated_memory_bytes)
    assert raised.value.reason == Reason.GPU_OUT_OF_MEMORY
    assert len(sizes) >= 3
    assert sizes == sorted(set(sizes), reverse=True)


def test_out_of_memory_adds_gpus_under_auto():
    assert plan_job(job_spec(), LLAMA_70B, H100S, out_of_memory=1).ranks > plan(LLAMA_70B).ranks


def test_an_assumed_memory_size_does_not_refuse_a_chosen_count():
    fleet = fleet_of([node("bare", {}, {"nvidia.com/gpu": 8})])
    assert plan_job(job_spec(resources={"gpus": 4}), LLAMA_8B, fleet).activation_checkpointing


def test_host_requests_stay_within_the_node():
    (raw,) = gpu_nodes("A100", gpus=4)
    raw["status"]["allocatable"] |= {"cpu": "8", "memory": "64Gi"}
    planned = plan_job(job_spec(resources={"gpus": 4}), LLAMA_8B, fleet_of([raw]))
    assert 0 < parse_quantity(planned.pod.cpu) < 8
    assert 32 * GIB < parse_quantity(planned.pod.memory) < 64 * GIB
    assert any(reason.startswith("host memory") for reason in planned.reasons)


def test_a_cpu_job_is_sized_by_host_memory():
    fleet = fleet_of([node(f"cpu-{index}", {}, {"memory": "16Gi"}) for index in range(4)])
    facts = with_data(LLAMA_1B, longest=256)
    assert plan_job(job_spec(resources={"gpus": 0}), facts, fleet).nodes > 1


@pytest.mark.parametrize(
    ("gpus", "spec", "processes", "expected"),
    [
        (0, {}, None, ("cpu", 1, "sdpa")),
        (0, {"resources": {"gpus": 16, "vendor": "amd"}}, 3, ("cpu", 3, "sdpa")),
        (4, {}, None, ("nvidia", 4, "flash_attention_3")),
        (4, {}, 2, ("nvidia", 2, "flash_attention_3")),
        (4, {"resources": {"gpus": 0}}, None, ("cpu", 1, "sdpa")),
    ],
)
def test_a_local_plan_uses_this_machine(gpus, spec, processes, expected):
    local = plan_local(job_spec(**spec), with_data(SMALL, 300), LocalMachine((LOCAL_H100,) * gpus), processes)
    assert (local.vendor, local.ranks, local.attention) == expected


@pytest.mark.parametrize(
    ("machine", "spec", "processes", "said"),
    [
        (LocalMachine((LOCAL_H100,)), {}, 2, "more than this machine's 1 GPU"),
        (LocalMachine(), {"runtime": {"contextParallel": 2}}, 3, "2 does not divide 3 ranks"),
        (LocalMachine(), {"runtime": {"attention": "flash_attention_2"}}, 1, "use sdpa"),
        (LocalMachine(memory_bytes=2 * GIB), {}, 1, "set lora"),
        (LocalMachine((LOCAL_H100, LocalGpu("nvidia", "T4", "sm_75", GIB))), {}, None, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_local_plan_refuses_what_cannot_run(machine, spec, processes, said):
    with pytest.raises(JobError, match=said):
        plan_local(job_spec(**spec), with_data(SMALL, 300), machine, processes)


def test_small_gpus_get_more_nodes_and_no_context_parallelism_for_ordinary_examples():
    planned = plan_job(job_spec(), LLAMA_8B, fleet_of(gpu_nodes("L4", 32, gpus=1)))
    assert planned.context_parallel == 1
    assert any(reason.startswith("warning: no fast network") for reason in planned.reasons)


def test_the_plan_holds_the_requests_that_the_job_sets_itself():
    planned = plan(SMALL, pod={"resources": {"requests": {"memory": "500Mi"}, "limits": {"cpu": 3}}})
    assert (planned.pod.memory, planned.pod.cpu) == ("500Mi", "3")


def test_the_estimate_follows_the_usual_six_flops_for_each_parameter_and_token():
    spec = job_spec(training={"epochs": 3}, resources={"gpus": 8}, runtime={"activationCheckpointing": "never"})
    estimate = plan_job(spec, with_data(LLAMA_8B, 4096), H100S).estimate
    assert estimate.seconds == pytest.approx(6 * 8.03e9 * 3 * 4_096_000 / (8 * 0.45 * 989e12), rel=0.05)
    assert estimate.gpu_hours == pytest.approx(8 * estimate.seconds / 3600, rel=0.01)
    assert "12,288,000 tokens" in estimate.basis
    assert "the data has not been read" in plan(LLAMA_8B).estimate.basis
    assert plan(SMALL, resources={"gpus": 0}).estimate is None


def test_the_estimate_rounds_the_steps_of_a_fraction_of_an_epoch_up():
    spec = job_spec(training={"epochs": 0.25, "batchSize": 100})
    assert "1,024,000 tokens, in 3 steps" in plan_job(spec, with_data(LLAMA_8B, 4096), H100S).estimate.basis


@pytest.mark.parametrize(
    ("nodes", "resources", "reason"),
    [
        (gpu_nodes("H100", 4), {"gpus": 1}, Reason.DOES_NOT_FIT),
        (gpu_nodes("H100", 4), {"nodes": 1}, Reason.DOES_NOT_FIT),
        (gpu_nodes("H100", 4) + gpu_nodes("L4", cordoned=True), {"gpus": 8}, Reason.DOES_NOT_FIT),
        (gpu_nodes("H100"), {}, Reason.NO_MATCHING_NODES),
        (gpu_nodes("H100") + gpu_nodes("MI355X", cordoned=True), {"gpus": 8}, Reason.NO_MATCHING_NODES),
        (gpu_nodes("H100"), {"gpus": 8, "gpuModels": ["MI355X", "H100"]}, Reason.NO_MATCHING_NODES),
    ],
)
def test_a_job_does_not_fit_only_if_no_number_of_any_pools_nodes_would_hold_it(nodes, resources, reason):
    with pytest.raises(JobError, match="each needs") as raised:
        plan_job(job_spec(resources=resources), LLAMA_70B, fleet_of(nodes))
    assert raised.value.reason == reason


@pytest.mark.parametrize(("model", "gpu"), [(LLAMA_8B, "T4"), (LLAMA_70B, "H100")])
def test_nf4_is_advised_where_it_would_make_a_job_fit_and_is_never_chosen(model, gpu):
    fleet, one_gpu = fleet_of(gpu_nodes(gpu)), {"resources": {"gpus": 1}}

    with pytest.raises(JobError, match=r"it would fit with model\.quantization: nf4"):
        plan_job(job_spec(lora={}, **one_gpu), model, fleet)
    with pytest.raises(JobError, match=r"it would fit with lora and model\.quantization: nf4"):
        plan_job(job_spec(**one_gpu), model, fleet)
    plan = plan_job(job_spec(model={"uri": "hf://a/b", "quantization": "nf4"}, lora={}), model, fleet)
    assert (plan.ranks, plan.context_parallel) == (1, 1)


def test_int8_is_advised_only_where_it_fits_and_a_job_in_int8_is_told_of_nf4():
    def advice(model, gpu, quantization=None):
        spec = job_spec(model={"uri": "hf://a/b", "quantization": quantization}, lora={}, resources={"gpus": 1})
        with pytest.raises(JobError) as refusal:
            plan_job(spec, model, fleet_of(gpu_nodes(gpu)))
        return refusal.value.message.partition("it would fit with model.quantization: ")[2].partition(".")[0]

    assert advice(LLAMA_8B, "T4") == "nf4 or int8"
    large = with_data(LLAMA_70B, 8192)  # With examples of half that length, int8 just fits.
    assert advice(large, "H100") == advice(large, "H100", "int8") == "nf4"


@pytest.mark.parametrize(("model", "gpu"), [(LLAMA_8B, "H100"), (LLAMA_70B, "T4")], ids=["lora is enough", "too large"])
def test_nf4_is_not_advised_where_it_is_not_the_remedy(model, gpu):
    with pytest.raises(JobError) as refusal:
        plan_job(job_spec(resources={"gpus": 1}), model, fleet_of(gpu_nodes(gpu)))

    assert "nf4" not in refusal.value.message


def test_with_images_the_plan_counts_the_tower_and_splits_no_image_that_cannot_be():
    model = LLAMA_8B.model_copy(update={"parameters": LLAMA_8B.parameters + 10**9, "unused_parameters": 10**9})
    fleet = fleet_of(gpu_nodes("H100"))

    def plan(longest, **images):
        facts = with_data(model, longest)
        counts = {"count": 1000, "tokens": 256_000, "values_per_token": 9408, "tower_values": 10**8}
        data = facts.data.model_copy(update={"images": ImageFacts(**counts | images) if images else None})
        spec = job_spec(lora={}, training={"maxLength": longest}, runtime={"activationCheckpointing": "always"})
        return plan_job(spec, facts.model_copy(update={"data": data}), fleet)

    added = plan(4096, bidirectional=False).estimated_memory_bytes - plan(4096).estimated_memory_bytes
    assert added == 2 * 10**9 + 2 * 9408 * 16_384
    assert plan(524_288, bidirectional=False).context_parallel > 1
    with pytest.raises(JobError, match="each needs"):
        plan(524_288, bidirectional=True)
