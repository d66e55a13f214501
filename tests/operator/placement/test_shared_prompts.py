"""The planner knows that a long prompt is computed once, also under context parallelism."""

from finetune_operator.placement import plan_job
from support.placement import LLAMA_8B, fleet_of, gpu_nodes, job_spec, with_data, with_pairs

SPLIT = {"lora": {}, "resources": {"gpus": 8}}


def plan(facts, packing="auto", **fields):
    spec = job_spec(**SPLIT, **fields, runtime={"contextParallel": 8, "packing": packing})
    return plan_job(spec, facts, fleet_of(gpu_nodes("H100", 1)))


def test_a_pair_is_sized_with_its_prompt_counted_once_unless_its_facts_are_from_an_earlier_release():
    facts = with_pairs(LLAMA_8B, 131_072)
    earlier = facts.model_copy(update={"data": facts.data.model_copy(update={"longest_computed_split": None})})

    sizes = [plan(own, training={"objective": "dpo"}).micro_batch_tokens for own in (facts, earlier)]

    assert sizes == [24_576, 32_768]


def test_a_micro_batch_has_room_for_a_long_prompt_with_all_of_its_answers():
    facts = with_data(LLAMA_8B, 130_048)
    fields = {"training": {"objective": "grpo"}, "graders": [{"builtin": "number"}]}
    fields["generation"] = {"maxNewTokens": 1024}

    sizes = [plan(facts, packing, **fields).micro_batch_tokens for packing in ("auto", "never")]

    assert sizes == [(130_048 + 8 * 1024) // 8, (130_048 + 1024) // 8]
