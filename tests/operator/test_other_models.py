"""Jobs that name a teacher or a reward model: waiting for them, mounting them, and the size of their facts."""

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.facts import LinearAttentionFacts, MambaFacts, OutputFacts, RewardModelFacts
from finetune_api.outcome import MAX_OUTCOME_BYTES, Outcome
from finetune_operator.placement.quantities import GIB
from support.placement import QWEN3_235B, with_data
from support.world import World, failure, pod_of, variables_of

DISTILLATION = {"objective": "distillation"}
GRPO = {"objective": "grpo"}


def put_job(world, name, phase=None, **sections):
    spec = {
        "model": {"uri": "hf://a/b"},
        "dataset": {"uri": "pvc://work/rows"},
        "output": {"uri": f"pvc://work/{name}"},
    }
    metadata = {"namespace": "ml", "name": name, "generation": 1, "uid": name}
    status = {"phase": phase} if phase else {}
    return world.put({"kind": "FineTuneJob", "metadata": metadata, "spec": spec | sections, "status": status})


def spec_in_pod(world):
    return Assignment.from_variable(variables_of(world.child)[ASSIGNMENT_VARIABLE]).spec


def test_a_job_waits_for_all_jobs_that_it_names_and_then_no_longer_needs_them():
    dataset, graders = {"uri": "pvc://work/rows", "evalFraction": 0.1}, [{"builtin": "json"}, {"model": "job://rm"}]
    models = {"model": {"uri": "job://small"}, "teacher": {"uri": "job://large"}}
    world = World(**models, graders=graders, dataset=dataset, training=DISTILLATION)
    jobs = []
    for name, objective in (("small", "causal-lm"), ("rm", "reward"), ("large", "dpo")):
        assert (world.settle().state, world.created) == (("Pending", "WaitingForJob"), [])
        world.woken.clear()
        jobs.append(put_job(world, name, "Succeeded", training={"objective": objective}))
        assert world.job["metadata"]["uid"] in world.woken
    world.settle()

    for job in jobs:
        world.remove(job)
    world.restart_operator()
    spec = spec_in_pod(world.prepared())
    addresses = spec.model.uri, spec.teacher.uri, spec.graders[1].model
    assert addresses == ("pvc://work/small", "pvc://work/large", "pvc://work/rm")


def test_a_job_fails_with_its_teacher_while_it_still_waits_for_its_student():
    world = World(model={"uri": "job://small"}, teacher={"uri": "job://large"}, training=DISTILLATION)
    put_job(world, "large", "Failed")
    assert (world.settle().state, world.status.field) == (("Failed", "ParentFailed"), "spec.teacher.uri")


def test_a_loop_through_a_teacher_and_a_grader_is_refused():
    world = World(model={"uri": "job://other"}, teacher={"uri": "job://large"}, training=DISTILLATION)
    put_job(world, "large", graders=[{"model": "job://rm"}], training=GRPO)
    put_job(world, "rm", model={"uri": "job://job"}, training={"objective": "reward"})
    assert (world.settle().state, world.status.field) == (("Failed", "InvalidSpec"), "spec.teacher.uri")
    assert "job -> large -> rm -> job" in world.status.message


@pytest.mark.parametrize(
    ("sections", "objective", "field"),
    [
        ({"teacher": {"uri": "job://other"}, "training": DISTILLATION}, "reward", "spec.teacher.uri"),
        ({"graders": [{"model": "job://other"}], "training": GRPO}, "classification", "spec.graders[0].model"),
    ],
)
def test_a_job_does_not_wait_for_a_result_of_the_wrong_kind(sections, objective, field):
    world = World(**sections)
    put_job(world, "other", "Running", training={"objective": objective})
    assert (world.settle().state, world.status.field) == (("Failed", "ModelUnsupported"), field)


def test_the_teachers_claim_must_exist_and_is_mounted_read_only():
    world = World(teacher={"uri": "pvc://shelf/large"}, training=DISTILLATION)
    assert (world.settle().state, world.status.field) == (("Pending", "ClaimNotFound"), "spec.teacher.uri")
    world.add_claim("shelf")
    (container,) = pod_of(world.settle().child)["spec"]["containers"]
    assert [mount["readOnly"] for mount in container["volumeMounts"] if mount["mountPath"].endswith("/shelf")] == [True]


def test_a_teacher_from_the_hub_gets_the_default_cache_and_the_disk_to_reach_it():
    settings = {"defaults": {"cacheUri": "s3://cache/models"}}
    world = World(model={"uri": "pvc://work/a"}, teacher={"uri": "hf://a/b"}, training=DISTILLATION, settings=settings)
    assert spec_in_pod(world.settle()).model.cache_uri == "s3://cache/models"
    for size in (20, 140):
        world.exit(world.child, failure("DiskFull", disk_bytes=size * GIB))
        (container,) = pod_of(world.settle().child)["spec"]["containers"]
        assert container["resources"]["requests"]["ephemeral-storage"] == f"{size + 1}Gi"
    world.exit(world.child, failure("DiskFull", disk_bytes=140 * GIB))
    assert world.settle().state == ("Failed", "DiskFull")


def test_the_facts_of_the_largest_models_fit_a_termination_message():
    mamba = MambaFacts(layers=48, width=16_384, projection_width=37_120, heads=256, groups=8)
    linear = LinearAttentionFacts(layers=45, key_heads=16, value_heads=64, key_size=128, value_size=128)
    recurrent = {"mamba": mamba, "linear_attention": linear, "linear_attention_state": 10**9, "gated_attention": True}
    sublayers = QWEN3_235B.sublayers.model_copy(update=recurrent)
    sizes = dict.fromkeys(("unused_parameters", "largest_block_parameters", "nf4_parameters"), 10**11)
    sizes["int8_only_parameters"] = 10**11
    model = QWEN3_235B.model_copy(update=sizes | {"sublayers": sublayers, "commit": "f" * 40, "sliding_window": True})
    facts = with_data(model, 131_072)
    others = {"teacher": model, "reward_models": RewardModelFacts.of([model] * 16), "scratch_bytes": 10**12}
    data = facts.data.model_copy(update={"warnings": ["w" * 280] * 5})
    facts = facts.model_copy(update=others | {"data": data, "output": OutputFacts(free_bytes=2**53)})

    message = Outcome(result="prepared", facts=facts).to_message()

    received = Outcome.model_validate_json(message).facts
    assert len(message) <= MAX_OUTCOME_BYTES
    assert (received.model, received.teacher, received.reward_models) == (model, model, facts.reward_models)
    assert received.data.warnings
