"""The memory and the time of generating answers, and plans for jobs that only evaluate."""

import json
from itertools import pairwise

import pytest

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_operator.placement import LocalMachine, plan_job, plan_local
from finetune_operator.placement.quantities import GIB, parse_quantity
from support.placement import LLAMA_1B, LLAMA_8B, LLAMA_70B, SMALL, fleet_of, gpu_nodes, job_spec, with_data

H100S = fleet_of(gpu_nodes("H100", 8))
USABLE = 68.4 * GIB
NO_STEPS = {"maxSteps": 0}


def graded(new_tokens=256, **spec):
    dataset = {"uri": "hf://owner/rows", "evalFraction": 0.1}
    return job_spec(graders=[{"builtin": "math"}], generation={"maxNewTokens": new_tokens}, dataset=dataset, **spec)


def with_prompts(model, prompt=512, rows=2000, **data):
    facts = with_data(model, prompt + 64, prompt // 2)
    data |= {"graded_rows": rows, "eval_examples": rows, "longest_prompt": prompt}
    return facts.model_copy(update={"data": facts.data.model_copy(update=data)})


def only_held_out(model, **arguments):
    return with_prompts(model, examples=0, tokens=0, trained_tokens=0, median_length=0, **arguments)


def test_a_job_with_graders_gets_a_batch_whose_cache_fits_and_keeps_its_layout():
    facts = with_prompts(LLAMA_8B, prompt=2048)
    plain, planned = plan_job(job_spec(lora={}), facts, H100S), plan_job(graded(lora={}), facts, H100S)

    assert plain.sampling is None
    assert (planned.ranks, planned.micro_batch_tokens) == (plain.ranks, plain.micro_batch_tokens)
    # Llama-3.1-8B has 32 layers of 8 key and value heads of size 128.
    weights_and_cache = 2 * LLAMA_8B.parameters + planned.sampling.batch_tokens * 32 * 2 * 8 * 128 * 2
    assert 30 * GIB < weights_and_cache < planned.estimated_memory_bytes < USABLE
    assert planned.estimate.seconds > plain.estimate.seconds
    assert "5 rounds of 2,000 answers" in planned.estimate.basis
    assert any(reason.startswith("generation: ") for reason in planned.reasons)


def test_a_batch_is_no_larger_than_a_ranks_part_of_the_prompts():
    planned = plan_job(graded(resources={"gpus": 4}), with_prompts(LLAMA_1B, rows=10), H100S)

    assert planned.sampling.batch_tokens == 3 * (512 + 256)


def test_the_state_of_linear_attention_counts_for_each_answer(tmp_path):
    from upath import UPath

    from finetune_trainer.data.sources.model_blocks import ModelBlocks
    from finetune_trainer.data.sources.model_config import ModelConfig

    def planned(layer_type):
        sizes = {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        (tmp_path / "config.json").write_text(json.dumps(sizes | {"layer_types": [layer_type] * 16}))
        blocks = ModelBlocks({f"model.layers.{n}.mlp.up.weight": [8192, 2048] for n in range(16)}, multimodal=False)
        sublayers = blocks.sublayers(ModelConfig(UPath(tmp_path)), 2048, 32, 8, 64)
        facts = with_prompts(LLAMA_1B.model_copy(update={"sublayers": sublayers}), prompt=64)
        return plan_job(graded(training=NO_STEPS), facts, H100S).estimated_memory_bytes

    assert planned("linear_attention") - planned("full_attention") == 256 * 16 * 32 * 128 * 128 * 4


def test_a_job_is_planned_before_its_data_is_read():
    assert plan_job(graded(lora={}), LLAMA_8B, H100S).sampling.batch_tokens % (4096 + 256) == 0


@pytest.mark.parametrize(("model", "has_room"), [(LLAMA_8B, True), (LLAMA_70B, False)])
def test_weights_stay_gathered_where_they_fit_and_otherwise_the_plan_says_so(model, has_room):
    planned = plan_job(graded(), with_prompts(model), H100S)

    assert planned.shard_size > 1
    assert planned.sampling.keep_gathered == has_room
    assert any("generation is slow" in reason for reason in planned.reasons) != has_room
    assert planned.estimated_memory_bytes < USABLE


def test_a_long_answer_takes_more_gpus_and_one_that_no_gpu_holds_is_refused():
    facts = with_prompts(LLAMA_8B)
    assert plan_job(graded(), facts, H100S).ranks < plan_job(graded(300_000), facts, H100S).ranks

    with pytest.raises(JobError, match=r"one answer of 1,000,000 tokens.*lower generation.maxNewTokens") as raised:
        plan_job(graded(1_000_000), facts, H100S)
    assert raised.value.reason == Reason.DOES_NOT_FIT


@pytest.mark.parametrize("spec", [{}, {"lora": {}, "resources": {"gpus": 1}}, {"training": NO_STEPS}])
def test_each_out_of_memory_failure_gives_a_smaller_batch_until_one_answer_is_left(spec):
    def batch_after(failures):
        return plan_job(graded(**spec), with_prompts(LLAMA_8B, rows=500), H100S, (), failures).sampling.batch_tokens

    batches = []
    with pytest.raises(JobError) as raised:
        batches.extend(map(batch_after, range(30)))

    assert raised.value.reason == Reason.GPU_OUT_OF_MEMORY
    assert batches[-1] == 512 + 256
    assert all(after <= max(before // 2, 512 + 256) for before, after in pairwise(batches))


def test_a_cpu_job_gets_a_modest_batch_and_host_memory_for_it():
    facts, on_cpu = with_prompts(SMALL, prompt=16), {"resources": {"gpus": 0}, "lora": {}, "training": {"batchSize": 1}}
    plain, planned = plan_job(job_spec(**on_cpu), facts, H100S), plan_job(graded(16, **on_cpu), facts, H100S)

    assert 4096 < planned.sampling.batch_tokens <= 8192
    more = planned.estimated_memory_bytes - plain.estimated_memory_bytes
    assert more > 0
    assert parse_quantity(planned.pod.memory) - parse_quantity(plain.pod.memory) == pytest.approx(more, abs=2**20)
    assert plan_local(graded(16, **on_cpu), facts, LocalMachine()).sampling == planned.sampling


@pytest.mark.parametrize("spec", [job_spec(training=NO_STEPS), graded(training=NO_STEPS)], ids=["loss", "graders"])
def test_a_job_of_no_steps_holds_only_frozen_weights(spec):
    planned = plan_job(spec, only_held_out(LLAMA_8B, rows=8), H100S)

    assert (planned.ranks, planned.activation_checkpointing, planned.storage) == (1, False, None)
    assert 1 < planned.estimated_memory_bytes / (2 * LLAMA_8B.parameters) < 1.15
    assert parse_quantity(planned.pod.memory) == 3 * GIB
    assert planned.estimate.basis.startswith("the loss of 8 examples")
    assert not any(word in reason for reason in planned.reasons for word in ("gradient", "export", "a step"))


def test_frozen_weights_are_sharded_only_if_they_do_not_fit():
    spec = graded(training=NO_STEPS, resources={"gpus": 4})

    assert plan_job(spec, only_held_out(LLAMA_8B), H100S).shard_size == 1
    assert plan_job(spec, only_held_out(LLAMA_70B), H100S).shard_size == 4


def grpo(training=None, new_tokens=512, **spec):
    training = {"objective": "grpo"} | (training or {})
    return job_spec(graders=[{"builtin": "math"}], generation={"maxNewTokens": new_tokens}, training=training, **spec)


def only_prompts(model):
    facts = with_data(model, 512, 128)
    return facts.model_copy(update={"data": facts.data.model_copy(update={"longest_prompt": 512})})


def test_a_job_that_samples_gets_the_image_with_vllm_and_the_memory_that_the_trainer_leaves():
    facts = only_prompts(LLAMA_8B)
    planned = plan_job(grpo(lora={}), facts, H100S)
    builtin = plan_job(grpo(lora={}, runtime={"sampler": "builtin"}), facts, H100S)

    assert (planned.image, builtin.sampling.vllm_bytes) == (f"{builtin.image}-vllm", None)
    weights = 2 * LLAMA_8B.parameters
    assert 2 * weights < planned.sampling.vllm_bytes < USABLE - weights
    assert planned.estimated_memory_bytes < USABLE - 2 * GIB
    assert parse_quantity(planned.pod.memory) > parse_quantity(builtin.pod.memory) + weights
    assert builtin.sampling.batch_tokens == 128 * 1024
    assert "of sampling" in planned.estimate.basis
    assert "round" not in planned.estimate.basis


@pytest.mark.parametrize(
    ("model", "spec", "cause"),
    [
        (LLAMA_70B, {}, "GiB of each GPU for the whole model"),
        (LLAMA_8B, {"model": {"uri": "hf://a/b", "quantization": "nf4"}}, "quantized"),
        (LLAMA_8B, {"model": {"uri": "hf://a/b", "quantization": "int8"}}, "quantized"),
    ],
)
def test_the_plan_says_why_vllm_cannot_sample(model, spec, cause):
    planned = plan_job(grpo(lora={}, **spec), only_prompts(model), H100S)

    assert (planned.sampling.vllm_bytes, planned.image.endswith("vllm")) == (None, False)
    assert cause in planned.sampling.why_no_vllm
    assert any(cause in reason for reason in planned.reasons)


def test_a_job_that_insists_on_vllm_gets_more_gpus_or_is_refused():
    facts, insists = only_prompts(LLAMA_8B), {"runtime": {"sampler": "vllm"}}
    long_answers = {"new_tokens": 60_000, "lora": {}}
    auto, planned = (plan_job(grpo(**long_answers, **spec), facts, H100S) for spec in ({}, insists))

    assert planned.sampling.vllm_bytes
    assert planned.ranks >= auto.ranks
    with pytest.raises(JobError, match=r"set runtime\.sampler to auto") as failure:
        plan_job(grpo(lora={}, **insists), only_prompts(LLAMA_70B), H100S)
    assert failure.value.reason == Reason.DOES_NOT_FIT


def test_the_plan_counts_the_answers_and_the_reference_of_a_full_fine_tune():
    facts, fixed = only_prompts(LLAMA_1B), {"resources": {"gpus": 1}, "runtime": {"sampler": "builtin"}}
    training = {"batchSize": 1, "reinforcement": {"groupSize": 2}}
    plain = plan_job(grpo(training, **fixed), facts, H100S)
    with_kl = plan_job(grpo(training | {"reinforcement": {"groupSize": 2, "kl": 0.1}}, **fixed), facts, H100S)

    assert with_kl.estimated_memory_bytes - plain.estimated_memory_bytes == 4 * LLAMA_1B.parameters
    assert (plain.sampling.batch_tokens, plain.micro_batch_tokens) == (2 * 1024, 2 * 1024)
    assert parse_quantity(plan_job(grpo(), facts, H100S).pod.ephemeral_storage) > 2 * LLAMA_1B.parameters


@pytest.mark.parametrize(
    ("fleet", "cause"),
    [
        (fleet_of(gpu_nodes("H100"), settings={"images": {"nvidiaVllm": ""}}), "images.nvidiaVllm is empty"),
        (fleet_of(gpu_nodes("H100", allocatable={"ephemeral-storage": "10Gi"})), "17.0 GiB of disk"),
    ],
)
def test_nodes_that_cannot_run_vllm_get_the_plan_of_the_built_in_sampler(fleet, cause):
    facts = only_prompts(LLAMA_8B)
    planned, builtin = (plan_job(grpo(runtime={"sampler": own}), facts, fleet) for own in ("auto", "builtin"))

    assert cause in planned.sampling.why_no_vllm
    assert (planned.sampling.vllm_bytes, planned.image, planned.pod) == (None, builtin.image, builtin.pod)
    with pytest.raises(JobError, match=cause):
        plan_job(grpo(runtime={"sampler": "vllm"}), facts, fleet)


def test_a_job_with_its_own_image_may_use_vllm_whatever_the_chart_says():
    fleet = fleet_of(gpu_nodes("H100"), settings={"images": {"nvidiaVllm": ""}})

    assert plan_job(grpo(pod={"image": "mine"}), only_prompts(LLAMA_8B), fleet).sampling.vllm_bytes


def test_the_disk_is_requested_for_the_weights_that_vllm_loads():
    def disk(model, gpu):
        return plan_job(grpo(), only_prompts(model), fleet_of(gpu_nodes(gpu, 8))).pod.ephemeral_storage

    # In fp16 the weights are written in fp32, and 70B does not fit beside the trainer.
    assert (disk(LLAMA_1B, "H100"), disk(LLAMA_1B, "T4"), disk(LLAMA_70B, "H100")) == ("5Gi", "7Gi", None)


def test_of_two_pools_that_need_as_many_gpus_the_one_with_room_for_vllm_wins():
    fleet, facts = fleet_of(gpu_nodes("MI210"), gpu_nodes("RTX-5090")), only_prompts(LLAMA_8B)
    plans = [plan_job(grpo(lora={}, runtime={"sampler": own}), facts, fleet) for own in ("auto", "builtin")]

    assert [plan.gpu for plan in plans] == ["MI210", "RTX-5090"]


def test_max_length_limits_the_answers_that_are_planned():
    facts = only_prompts(LLAMA_8B)
    capped, plain = (plan_job(grpo({"maxLength": 1024}, tokens, lora={}), facts, H100S) for tokens in (100_000, 1024))

    assert (capped.sampling, capped.estimate) == (plain.sampling, plain.estimate)


def test_an_answer_that_no_gpu_holds_is_refused_with_advice_that_suits_grpo():
    facts = only_prompts(LLAMA_8B.model_copy(update={"context_length": 2_000_000}))

    with pytest.raises(JobError, match=r"the longest prompt of 512.*maxNewTokens, or remove the longest rows"):
        plan_job(grpo(new_tokens=600_000, lora={}), facts, H100S)


def test_advice_on_larger_steps_counts_prompts():
    planned = plan_job(grpo({"batchSize": 1}, 16, lora={}), only_prompts(SMALL), H100S)
    (advice,) = (reason for reason in planned.reasons if "waits for the host" in reason)

    setting, size = advice.rpartition(", set ")[2].split(" to ")

    assert (setting, 8 < int(size) < 256) == ("training.batchSize", True)
