"""The estimate against torch's tracking of the trainer's real step. benchmarks/memory_estimate.py has whole models.

The helpers import torch, which the other tests here never need, so each test imports them itself.
"""

from dataclasses import replace

import pytest

from finetune_api.facts import MAX_WARNING_LENGTH, MAX_WARNINGS, DataFacts, Facts, ImageFacts
from finetune_api.outcome import Outcome
from finetune_api.plan import Plan, Sampling
from finetune_operator.placement import plan_job
from finetune_operator.placement.memory import estimate, sampling_estimate
from finetune_operator.placement.workload import Generation, TrainingLayout, Workload
from support.placement import fleet_of, gpu_nodes, job_spec

pytestmark = pytest.mark.slow

# A fake step costs by the block and not by its size, so these have real widths and few blocks. A layout is the shard
# size, the context-parallel degree, the tokens in a micro-batch, recomputation, whether weights are kept gathered,
# and the percentage of recomputed blocks.
CASES = {
    "Llama, fp32": ("Llama-3.2-1B", 2, {"precision": "fp32"}, 1, (1, 1, 1024, False, False)),
    "Llama, one rank under FSDP": ("Llama-3.1-8B", 3, {}, 1, (1, 1, 4096, True, False)),
    "Llama, HSDP": ("Llama-3.1-70B", 3, {}, 64, (32, 1, 8192, True, False)),
    "Llama, context parallel": ("Llama-3.1-8B", 3, {"longest": 524_288}, 16, (16, 16, 256, True, False)),
    "Qwen3, replicated LoRA": ("Qwen3-4B", 3, {"lora": 16}, 8, (1, 1, 16_384, False, True)),
    "Qwen3, one rank without FSDP": ("Qwen3-0.6B", 3, {}, 1, (1, 1, 16_384, False, True)),
    "Gemma 3, kept gathered": ("Gemma-3-1B", 3, {}, 8, (8, 1, 16_384, False, True)),
    "Gemma 3 with its vision tower": ("Gemma-3-4B", 2, {}, 2, (2, 1, 16_384, False, False)),
    "Qwen3-MoE, sharded LoRA": ("Qwen3-30B-A3B", 3, {"lora": 16}, 2, (2, 1, 16_384, False, False)),
    "Qwen3-MoE, recomputed": ("Qwen3-30B-A3B", 3, {}, 8, (8, 1, 16_384, True, False)),
    "gpt-oss, eager": ("gpt-oss-20b", 2, {"lora": 16, "attention": "eager"}, 1, (1, 1, 4096, True, False)),
    "gpt-oss, more ranks than experts": ("gpt-oss-20b", 3, {}, 64, (64, 1, 16_384, True, False)),
    "gpt-oss, a long example": ("gpt-oss-20b", 3, {"longest": 131_072}, 32, (32, 1, 256, True, False)),
    "NemotronH, LoRA": ("Nemotron-H-8B", 5, {"lora": 16}, 1, (1, 1, 16_384, False, False)),
    "NemotronH, context parallel": ("Nemotron-H-8B", 5, {"longest": 65_536}, 8, (8, 8, 256, True, False)),
    "NemotronH, padded heads": ("Nemotron-H-8B", 5, {"longest": 98_304}, 3, (3, 3, 256, False, False)),
    "Qwen3.5, LoRA": ("Qwen3.5-9B", 4, {"lora": 16}, 1, (1, 1, 32_768, False, False)),
    "Qwen3.5, copied keys": ("Qwen3.5-9B", 4, {"longest": 1_048_576}, 32, (32, 32, 256, True, False)),
    "Llama, NF4": ("Llama-3.1-70B", 3, {"lora": 16, "quantization": "nf4"}, 1, (1, 1, 4096, True, False)),
    "Llama, INT8": ("Llama-3.1-70B", 3, {"lora": 16, "quantization": "int8"}, 1, (1, 1, 4096, True, False)),
    "Qwen3-MoE, NF4 shards and adapted experts": (
        "Qwen3-30B-A3B",
        3,
        {"lora": 16, "quantization": "nf4", "experts": True},
        4,
        (4, 1, 2048, True, False),
    ),
    "Llama, some blocks recomputed": ("Llama-3.1-8B", 4, {"lora": 16}, 1, (1, 1, 32_768, True, False, 50)),
    "Qwen3-MoE, one plain block": ("Qwen3-30B-A3B", 3, {}, 8, (8, 1, 16_384, True, False, 66)),
    "NemotronH, half of each kind": ("Nemotron-H-8B", 7, {"lora": 16}, 1, (1, 1, 32_768, True, False, 50)),
    "Qwen3-MoE, divided experts": ("Qwen3-30B-A3B", 3, {}, 32, (32, 1, 8192, False, False, None, 4)),
    "NemotronH with experts": ("Nemotron-3-Nano-30B-A3B", 7, {}, 4, (4, 1, 8192, True, False)),
}


@pytest.mark.parametrize(("model", "layers", "job", "ranks", "layout"), CASES.values(), ids=CASES)
def test_the_estimate_is_at_most_5_percent_under_and_10_over_the_tracked_peak(model, layers, job, ranks, layout):
    from support.published_models import facts_of, shortened
    from support.simulation import simulate

    job = {"lora": None, "precision": "bf16", "attention": "sdpa", "longest": 1024} | job
    quantization, experts = job.get("quantization"), job.get("experts", False)
    config, layout = shortened(model, layers), TrainingLayout(*layout)
    numerics = {"attention": job["attention"], "precision": job["precision"]}
    plan = Plan(vendor="nvidia", nodes=1, processes_per_node=ranks, **numerics, **layout._asdict())
    lora = {"rank": job["lora"], "experts": experts} if job["lora"] else None
    spec = job_spec(model={"uri": "hf://a/b", "quantization": quantization}, lora=lora)
    compute_bytes = 4 if job["precision"] == "fp32" else 2
    workload = Workload(facts_of(config), job["lora"], compute_bytes, job["longest"], job["attention"] == "eager")
    workload = replace(workload, quantization=quantization, adapts_experts=experts)

    peak = simulate(config, spec, plan, job["longest"]).peak_bytes

    assert 0.95 <= estimate(workload, layout, ranks).total / peak <= 1.10


def test_the_estimate_holds_where_torchs_grouped_matmul_is_kept(monkeypatch):
    from finetune_trainer.kernels.experts.fusion import FusedExpertActivation, FusedExperts

    monkeypatch.setattr(FusedExperts, "matmuls", FusedExpertActivation.matmuls)
    job, layout = {"lora": 16, "experts": True}, (1, 1, 65_536, True, True)

    test_the_estimate_is_at_most_5_percent_under_and_10_over_the_tracked_peak("Qwen3-30B-A3B", 2, job, 1, layout)


_E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1, "use_double_wide_mlp": True}
_E2B |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_A4B = {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
_A4B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_A4B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
_A4B |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}


@pytest.mark.parametrize("fields", [_E2B, _A4B], ids=["E2B", "26B-A4B"])
def test_the_estimate_counts_gemma_4s_per_layer_embedding_and_experts(fields):
    from support.published_models import AutoConfig, facts_of
    from support.simulation import simulate

    config, layout = AutoConfig.for_model("gemma4_text", **fields), TrainingLayout(4, 1, 8192, True, False)
    plan = Plan(vendor="nvidia", nodes=1, processes_per_node=4, attention="sdpa", precision="bf16", **layout._asdict())

    peak = simulate(config, job_spec(lora={"rank": 16}), plan, 1024).peak_bytes

    assert 0.95 <= estimate(Workload(facts_of(config), 16, 2, 1024), layout, 4).total / peak <= 1.10


FIRST_BLOCKS = {"training": {"freeze": [r"model\.embed_tokens\..*", r"model\.layers\.[01]\..*"]}}
CHOICE_CASES = {
    "frozen first blocks": ("Llama-3.1-8B", FIRST_BLOCKS, 4, (4, 1, 16_384, False, False)),
    "frozen MLPs": ("Llama-3.1-8B", {"training": {"freeze": [r".*\.mlp\..*"]}}, 1, (1, 1, 32_768, False, True)),
    "a whole tied embedding": ("Qwen3-4B", {"lora": {"trainModules": ["embed_tokens"]}}, 4, (1, 1, 2048, True, True)),
}


@pytest.mark.parametrize(("model", "sections", "ranks", "layout"), CHOICE_CASES.values(), ids=CHOICE_CASES)
def test_the_estimate_with_chosen_weights_is_at_most_5_percent_under_and_10_over(model, sections, ranks, layout):
    from support.published_models import as_trained, shortened
    from support.simulation import simulate

    config, layout = shortened(model, 3), TrainingLayout(*layout)
    spec, frozen, facts = as_trained(config, job_spec(**sections))
    hardware = {"vendor": "nvidia", "nodes": 1, "processes_per_node": ranks, "attention": "sdpa", "precision": "bf16"}

    peak = simulate(config, spec, Plan(**hardware, **layout._asdict()), 1024, frozen=frozen).peak_bytes

    assert 0.95 <= estimate(Workload(facts, spec.lora and spec.lora.rank, 2, 1024), layout, ranks).total / peak <= 1.10


# Each case has the student, its LoRA rank, the teacher, the ranks and the layout.
TEACHER_CASES = {
    "LoRA, one GPU": ("Llama-3.2-1B", 16, "Llama-3.1-8B", 1, (1, 1, 2048, False, False)),
    "full, sharded": ("Llama-3.2-1B", None, "Llama-3.1-70B", 4, (4, 1, 2048, False, False)),
    "the teacher's pass is the peak": ("Llama-3.2-1B", 16, "Llama-3.1-70B", 4, (4, 1, 32_768, True, False)),
}


@pytest.mark.parametrize(("model", "lora", "teacher", "ranks", "layout"), TEACHER_CASES.values(), ids=TEACHER_CASES)
def test_the_estimate_with_a_teacher_is_at_most_5_percent_under_and_10_over(model, lora, teacher, ranks, layout):
    from support.published_models import facts_of, shortened
    from support.simulation import simulate

    config, teacher, layout = shortened(model, 2), shortened(teacher, 3), TrainingLayout(*layout)
    hardware = {"vendor": "nvidia", "nodes": 1, "processes_per_node": ranks, "attention": "sdpa", "precision": "bf16"}
    training = {"objective": "distillation", "distillation": {"beta": 0.5}}
    spec = job_spec(teacher={"uri": "hf://a/c"}, training=training, lora=lora and {"rank": lora})
    workload = Workload(facts_of(config), lora, 2, 1024, teacher_model=facts_of(teacher))

    peak = simulate(config, spec, Plan(**hardware, **layout._asdict()), 1024, teacher).peak_bytes

    assert 0.95 <= estimate(workload, layout, ranks).total / peak <= 1.10


# Each case ends with whether the sampler keeps the weights gathered, and its answers, prompt length and new tokens.
SAMPLER_CASES = {
    "Llama, LoRA": ("Llama-3.1-8B", {"lora": {}}, 1, True, (64, 1024, 3)),
    "Llama, gathered once": ("Llama-3.1-8B", {}, 8, True, (64, 1024, 3)),
    "Llama, frozen and in lockstep": ("Llama-3.1-70B", {"training": {"maxSteps": 0}}, 4, False, (16, 1024, 3)),
    "gpt-oss, eager": ("gpt-oss-20b", {"lora": {}}, 1, True, (8, 2048, 3)),
}


@pytest.mark.parametrize(("model", "sections", "ranks", "gathered", "batch"), SAMPLER_CASES.values(), ids=SAMPLER_CASES)
def test_the_samplers_estimate_is_at_most_5_percent_under_and_20_over(model, sections, ranks, gathered, batch):
    from support.published_models import facts_of, shortened
    from support.simulation import simulate_sampling

    config, spec, layout = shortened(model, 2), job_spec(**sections), TrainingLayout(ranks, 1, 1024, False, ranks == 1)
    answers, *lengths = batch
    generation = Generation(answers * ranks, *lengths)
    sampling = Sampling(batch_tokens=answers * generation.longest, keep_gathered=gathered)
    hardware = {"vendor": "nvidia", "nodes": 1, "processes_per_node": ranks, "attention": "sdpa", "precision": "bf16"}
    workload = Workload(facts_of(config), spec.lora and spec.lora.rank, 2, 1024, generation=generation)
    workload = replace(workload, only_evaluates=spec.training.only_evaluates)

    peak = simulate_sampling(config, spec, Plan(sampling=sampling, **hardware, **layout._asdict()), *batch)

    expected = sampling_estimate(workload, layout, ranks, sampling.batch_tokens, keep_gathered=gathered)
    assert 0.95 <= expected.total / peak <= 1.20


def test_a_vision_tower_gets_no_room_in_a_plan():
    from support.published_models import CONFIGS, AutoConfig, config_of, facts_of

    whole = facts_of(config_of("Gemma-3-4B"))
    text = facts_of(AutoConfig.for_model(**CONFIGS["Gemma-3-4B"]["text_config"]))

    assert whole.parameters - whole.unused_parameters == text.parameters
    assert (whole.lora_width, whole.sublayers) == (text.lora_width, text.sublayers)
    spec, fleet = job_spec(resources={"gpus": 8}), fleet_of(gpu_nodes("H100"))
    with_tower, without = (plan_job(spec, facts, fleet) for facts in (whole, text))
    assert without.keep_gathered
    # The tower takes room only on disk, where it is copied into the export. The last reason is about that.
    assert with_tower.storage.export_bytes > without.storage.export_bytes
    assert with_tower.reasons[:-1] == without.reasons[:-1]
    assert with_tower.model_copy(update={"storage": without.storage, "reasons": without.reasons}) == without
    assert not plan_job(spec, whole.model_copy(update={"remote_code": True}), fleet).keep_gathered


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize(("model", "lora_width"), [("Qwen3-4B", 2_064_384), ("Qwen3-30B-A3B", 52_844_544)])
def test_facts_without_sublayers_give_a_like_plan(model, lora_width, lora):
    from support.published_models import config_of, facts_of

    facts = facts_of(config_of(model))
    released = facts.model_copy(update={"sublayers": None, "lora_width": lora_width})
    spec, fleet = job_spec(lora=lora), fleet_of(gpu_nodes("H100", 4))
    new, old = plan_job(spec, facts, fleet), plan_job(spec, released, fleet)

    assert old.ranks == new.ranks
    layout = TrainingLayout(*(getattr(old, field) for field in TrainingLayout._fields))
    true_size = estimate(Workload(facts, None if lora is None else 16, 2, 4096), layout, old.ranks).total
    assert old.estimated_memory_bytes == pytest.approx(true_size, rel=0.1)


def test_the_largest_facts_fit_a_termination_message():
    from support.published_models import config_of, facts_of

    model = facts_of(config_of("Nemotron-3-Nano-30B-A3B"))
    model = model.model_copy(update={"model_type": "m" * 128, "commit": "c" * 64, "unused_parameters": 10**12})
    counts = {name: 10**12 for name, field in DataFacts.model_fields.items() if field.annotation is int}
    data = DataFacts(format="f" * 64, warnings=["w" * MAX_WARNING_LENGTH] * MAX_WARNINGS, **counts)
    sizes = dict.fromkeys(("count", "tokens", "values_per_token", "tower_values"), 10**12)
    data = data.model_copy(update={"images": ImageFacts(bidirectional=False, **sizes)})
    outcome = Outcome(result="prepared", facts=Facts(model=model, data=data))

    assert Outcome.model_validate_json(outcome.to_message()) == outcome
