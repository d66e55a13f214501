"""Attention and precision, by GPU and by model."""

import pytest
from pydantic import ValidationError

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_operator.placement import plan_job
from support.placement import SMALL, fleet_of, gpu_nodes, job_spec, node


def plan_on(gpu, model=SMALL, **spec):
    return plan_job(job_spec(**spec), model, fleet_of(gpu_nodes(gpu)))


@pytest.mark.parametrize(
    ("gpu", "architecture", "attention", "precision"),
    [
        ("B200", "sm_100", "flash_attention_4", "bf16"),
        ("B300", "sm_103", "flash_attention_4", "bf16"),
        ("H100", "sm_90", "flash_attention_3", "bf16"),
        ("A100", "sm_80", "flash_attention_2", "bf16"),
        ("L4", "sm_89", "flash_attention_2", "bf16"),
        ("RTX-5090", "sm_120", "flash_attention_2", "bf16"),
        ("MI210", "gfx90a", "flash_attention_2", "bf16"),
        ("MI300X", "gfx942", "flash_attention_2", "bf16"),
        ("MI355X", "gfx950", "flash_attention_2", "bf16"),
        ("RX-7900", "gfx1100", "flash_attention_2", "bf16"),
        ("RX-9070", "gfx1201", "flash_attention_2", "bf16"),
        ("V100", "sm_70", "sdpa", "fp16"),
        ("T4", "sm_75", "sdpa", "fp16"),
        ("MI100", "gfx908", "sdpa", "bf16"),
    ],
)
def test_auto_follows_the_gpu(gpu, architecture, attention, precision):
    plan = plan_on(gpu)
    assert (plan.gpu, plan.architecture, plan.attention, plan.precision) == (gpu, architecture, attention, precision)


def test_cpu_gets_sdpa_in_fp32():
    plan = plan_on("H100", resources={"gpus": 0})
    assert (plan.vendor, plan.resource_name, plan.attention, plan.precision) == ("cpu", None, "sdpa", "fp32")


@pytest.mark.parametrize(
    ("gpu", "traits", "attention", "cause"),
    [
        ("H100", {"attention_dropout": True}, "flash_attention_2", "dropout"),
        ("B200", {"attention_dropout": True}, "flash_attention_2", "dropout"),
        ("H100", {"sinks": True}, "flash_attention_4", "sinks"),
        ("A100", {"sinks": True}, "eager", "sinks"),
        ("RTX-5090", {"sinks": True}, "eager", "sinks"),
        ("H100", {"head_size": 512}, "sdpa", "head size 512"),
        ("H100", {"head_size": 20}, "flash_attention_2", "head size 20"),
        ("B200", {"head_size": 256, "softcap": True}, "flash_attention_2", "softcap"),
        ("B200", {"head_size": 256, "sliding_window": True}, "flash_attention_2", "sliding window"),
        ("MI300X", {"softcap": True}, "eager", "softcap on ROCm"),
        ("A100", {"softcap": True, "attention_dropout": True}, "eager", "softcap together"),
        ("L4", {"head_size": 256, "attention_dropout": True}, "sdpa", "dropout at head size 256"),
    ],
)
def test_the_model_can_rule_out_the_usual_kernel(gpu, traits, attention, cause):
    plan = plan_on(gpu, SMALL.model_copy(update=traits))
    assert plan.attention == attention
    assert any(cause in reason for reason in plan.reasons)


def test_fp32_rules_out_flash_attention():
    assert plan_on("H100", runtime={"precision": "fp32"}).attention == "sdpa"
    with pytest.raises(ValidationError, match="needs precision bf16 or fp16"):
        job_spec(runtime={"precision": "fp32", "attention": "flash_attention_2"})


@pytest.mark.parametrize("gpu", ["L4", "H100", "B200", "MI300X"])
def test_fp8_is_planned_as_bf16_is(gpu):
    in_fp8, in_bf16 = plan_on(gpu, runtime={"precision": "fp8"}), plan_on(gpu)
    assert (in_fp8.precision, in_fp8.base_precision) == ("fp8", "bf16")
    assert in_fp8.model_copy(update={"precision": "bf16", "reasons": in_bf16.reasons}) == in_bf16


def test_fp8_takes_the_pool_that_has_it_and_never_the_cpu():
    fleet = fleet_of(gpu_nodes("A100"), gpu_nodes("L4"))
    assert plan_job(job_spec(runtime={"precision": "fp8"}), SMALL, fleet).gpu == "L4"
    with pytest.raises(JobError, match="has no FP8") as raised:
        plan_job(job_spec(runtime={"precision": "fp8"}, resources={"gpus": 0}), SMALL, fleet)
    assert raised.value.reason == Reason.INVALID_SPEC


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"model": {"uri": "hf://a/b", "quantization": "nf4"}, "lora": {}}, "a second time"),
        ({"training": {"objective": "dpo"}}, "two passes"),
        ({"training": {"objective": "grpo"}, "graders": [{"builtin": "number"}]}, "two passes"),
    ],
)
def test_fp8_is_refused_where_its_rounding_would_do_harm(spec, cause):
    with pytest.raises(ValidationError, match=cause):
        job_spec(runtime={"precision": "fp8"}, **spec)


def test_a_slower_explicit_kernel_is_honoured_with_a_hint():
    plan = plan_on("H100", runtime={"attention": "flash_attention_2"})
    assert plan.attention == "flash_attention_2"
    assert any("flash_attention_3 is usually faster" in reason for reason in plan.reasons)


@pytest.mark.parametrize(
    ("gpu", "runtime", "alternative"),
    [
        ("A100", {"attention": "flash_attention_3"}, "use flash_attention_2"),
        ("MI300X", {"attention": "flash_attention_3"}, "use flash_attention_2"),
        ("T4", {"attention": "flash_attention_2"}, "use sdpa"),
        ("V100", {"precision": "bf16"}, "use fp16"),
        ("A100", {"precision": "fp8"}, "sm_80 has no FP8"),
        ("MI210", {"precision": "fp8"}, "gfx90a has no FP8"),
    ],
)
def test_an_explicit_choice_that_these_gpus_lack_waits_for_others(gpu, runtime, alternative):
    with pytest.raises(JobError, match=alternative) as raised:
        plan_on(gpu, runtime=runtime)
    assert (raised.value.reason, raised.value.field) == (
        Reason.NO_MATCHING_NODES,
        f"spec.runtime.{next(iter(runtime))}",
    )


@pytest.mark.parametrize(
    ("model", "resources"),
    [(SMALL, {"vendor": "amd"}), (SMALL, {"gpus": 0}), (SMALL.model_copy(update={"sinks": True}), {})],
)
def test_a_kernel_that_no_node_could_run_fails_the_job(model, resources):
    spec = job_spec(resources=resources).model_copy(
        update={"runtime": job_spec(runtime={"attention": "flash_attention_3"}).runtime}
    )
    with pytest.raises(JobError) as raised:
        plan_job(spec, model, fleet_of(gpu_nodes("H100")))
    assert raised.value.reason == Reason.ATTENTION_UNSUPPORTED


def test_an_explicit_kernel_steers_the_choice_of_pool():
    fleet = fleet_of(gpu_nodes("MI300X"), gpu_nodes("H100"))
    assert plan_job(job_spec(runtime={"attention": "flash_attention_3"}), SMALL, fleet).gpu == "H100"


def test_an_unknown_gpu_gets_a_safe_plan_and_a_reason():
    plan = plan_job(job_spec(), SMALL, fleet_of([node("bare", {}, {"nvidia.com/gpu": 1})]))
    assert (plan.vendor, plan.attention, plan.precision) == ("nvidia", "sdpa", "fp32")
    assert any("15.0 GiB of memory is assumed" in reason for reason in plan.reasons)
