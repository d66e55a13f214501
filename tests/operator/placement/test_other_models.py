"""Plans for jobs with a teacher, with a reward model as a grader, or with a head that scores sequences."""

import pytest

from finetune_api.errors import JobError
from finetune_api.facts import RewardModelFacts
from finetune_operator.placement import plan_job
from finetune_operator.placement.quantities import GIB, parse_quantity
from support.placement import LLAMA_1B, LLAMA_8B, LLAMA_70B, fleet_of, gpu_nodes, job_spec, with_data

FLEET = fleet_of(gpu_nodes("H100", 2))
STUDENT = with_data(LLAMA_1B, 2048)


def distilling(teacher, uri="hf://a/large", training=None, **sections):
    spec = job_spec(teacher={"uri": uri}, training={"objective": "distillation"} | (training or {}), **sections)
    return plan_job(spec, STUDENT.model_copy(update={"teacher": teacher}), FLEET)


def test_a_teacher_that_fits_no_gpu_is_sharded_and_its_forward_pass_is_timed():
    alone = plan_job(job_spec(lora={}), STUDENT, FLEET)
    plan = distilling(LLAMA_70B, lora={})

    assert (alone.ranks, plan.ranks, plan.shard_size) == (1, 3, 3)
    assert plan.estimated_memory_bytes > 2 * LLAMA_70B.parameters / 3
    assert any("of the frozen teacher, sharded over 3 ranks" in reason for reason in plan.reasons)
    # The teacher's one pass over 70B weights outweighs the student's two passes over 1B.
    assert 15 < plan.estimate.gpu_hours / alone.estimate.gpu_hours < 40


def test_a_job_that_does_not_fit_names_its_teacher():
    with pytest.raises(JobError, match=r"131\.\d GiB of the frozen teacher"):
        distilling(LLAMA_70B, resources={"gpus": 1})


def test_the_kernel_suits_the_teacher_too_whose_dropout_is_off():
    assert distilling(LLAMA_8B.model_copy(update={"attention_dropout": True})).attention == "flash_attention_3"
    with_sinks = LLAMA_8B.model_copy(update={"sinks": True})
    assert distilling(with_sinks).attention == "flash_attention_4"
    with pytest.raises(JobError, match="does not support attention sinks in the teacher"):
        distilling(with_sinks, runtime={"attention": "flash_attention_2"})


@pytest.mark.parametrize("steps", [None, 0])
def test_a_student_that_samples_gets_a_sampler_without_graders(steps):
    training = {"distillation": {"onPolicy": True}, "maxSteps": steps}
    facts = STUDENT.data.model_copy(update={"eval_examples": 100 if steps == 0 else 0})
    spec = job_spec(teacher={"uri": "hf://a/large"}, training={"objective": "distillation"} | training)
    plan = plan_job(spec, STUDENT.model_copy(update={"teacher": LLAMA_8B, "data": facts}), FLEET)
    assert plan.sampling.batch_tokens > 2048
    assert plan.estimate.seconds > 1


def test_a_teacher_on_s3_needs_disk():
    spec = job_spec(teacher={"uri": "s3://models/large"}, training={"objective": "distillation"})
    plan = plan_job(spec, STUDENT.model_copy(update={"teacher": LLAMA_8B}), FLEET)
    assert (plan.pod.ephemeral_storage, distilling(LLAMA_8B).pod.ephemeral_storage) == ("16Gi", None)


def test_a_reward_model_takes_memory_and_time_on_every_rank():
    def plan(grader, models):
        spec = job_spec(graders=[grader], training={"objective": "grpo"}, runtime={"sampler": "builtin"}, lora={})
        return plan_job(spec, STUDENT.model_copy(update={"reward_models": RewardModelFacts.of(models)}), FLEET)

    without, graded = plan({"builtin": "number"}, []), plan({"model": "hf://a/rm"}, [LLAMA_8B])

    assert any("16.1 GiB for 1 reward model" in reason for reason in graded.reasons)
    assert parse_quantity(graded.pod.memory) - parse_quantity(without.pod.memory) == 3 * GIB
    assert graded.estimate.seconds > without.estimate.seconds
    with pytest.raises(JobError, match="reward model, which cannot be sharded"):
        plan({"model": "hf://a/rm"}, [LLAMA_70B])


def test_a_classifier_has_no_language_head_whether_or_not_its_base_has_one():
    head = LLAMA_8B.vocabulary_size * LLAMA_8B.hidden_size
    base = LLAMA_8B.model_copy(update={"largest_block_parameters": (LLAMA_8B.parameters - 2 * head) // 32})
    classifier = base.model_copy(update={"parameters": base.parameters - head})

    for model in (base, classifier):
        plan = plan_job(job_spec(training={"objective": "classification"}), with_data(model, 2048), FLEET)
        assert plan.storage.export_bytes == 2 * classifier.parameters
