"""The plan knows the space and the time that checkpoints take."""

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.facts import MAX_WARNING_LENGTH, MAX_WARNINGS, OutputFacts
from finetune_api.outcome import Outcome
from finetune_operator.inputs.pod_reports import read_report
from support.placement import LLAMA_8B, SMALL, with_data
from support.world import World, failure, pod_of, variables_of

CHECKPOINT, EXPORT = 12 * LLAMA_8B.parameters, 2 * LLAMA_8B.parameters
LONG_RUN = {"training": {"maxSteps": 5000}}
BEST = {"output": {"uri": "pvc://work/out", "select": "best"}, "dataset": {"uri": "pvc://work/a", "evalFraction": 0.1}}


def facts(model=LLAMA_8B, **output):
    return with_data(model, 512).model_copy(update={"output": OutputFacts(**output) if output else None})


def warnings(world):
    return [event.reason for event in world.events if event.warning]


@pytest.mark.parametrize(
    ("spec", "earlier", "free_bytes"),
    [
        (LONG_RUN, {}, 3 * CHECKPOINT),
        (LONG_RUN | BEST, {}, 4 * CHECKPOINT),
        (LONG_RUN | {"checkpoint": {"keep": 1}}, {}, 2 * CHECKPOINT),
        ({"training": {"maxSteps": 10}}, {}, CHECKPOINT + EXPORT),
        (LONG_RUN | {"checkpoint": {"everySteps": 5000, "everyMinutes": 1}}, {}, 3 * CHECKPOINT),
        (LONG_RUN, {"checkpoints": 2, "checkpoint_bytes": 2 * CHECKPOINT, "steps_left": 900}, CHECKPOINT),
        (LONG_RUN, {"checkpoints": 5, "checkpoint_bytes": 5 * CHECKPOINT, "steps_left": 900}, CHECKPOINT),
        (LONG_RUN, {"checkpoints": 2, "checkpoint_bytes": 2 * CHECKPOINT, "steps_left": 0}, EXPORT),
    ],
)
def test_a_job_gets_gpus_only_if_its_checkpoints_and_export_fit(spec, earlier, free_bytes):
    assert World(**spec).prepared(facts(free_bytes=free_bytes, **earlier)).status.phase == "Queued"

    short = World(**spec).prepared(facts(free_bytes=free_bytes - 1, **earlier))
    assert (*short.state, short.status.field, short.all("Job")) == ("Failed", "DiskFull", "spec.output.uri", [])


def test_a_merged_model_counts_and_the_refusal_gives_the_figures():
    merged = {"uri": "pvc://work/out", "merged": True}
    assert World(lora={}).prepared(facts(free_bytes=10 * 2**30)).status.phase == "Queued"

    message = World(lora={}, output=merged).prepared(facts(free_bytes=10 * 2**30)).status.message
    assert "an export of 15.1 GiB, but its volume has room for only 10.0 GiB" in message
    assert "turn output.merged off" in message


def test_a_job_that_has_trained_is_not_refused_by_an_old_measure():
    world = World(**LONG_RUN).prepared(facts(free_bytes=3 * CHECKPOINT)).running()
    world.edit(checkpoint={"keep": 5})
    world.exit(world.pods[0], failure("Crashed"))

    assert (world.wait(100).status.attempt.number, warnings(world)[-1]) == (2, "LowDiskSpace")


@pytest.mark.parametrize(("measured", "expected"), [({}, ["LowDiskSpace"]), ({"free_bytes": 2**53}, [])])
def test_a_claims_stated_capacity_only_warns_and_only_without_a_measure(measured, expected):
    world = World(**LONG_RUN)
    world.put(world.all("PersistentVolumeClaim")[0] | {"status": {"capacity": {"storage": "20Gi"}}})
    status = world.prepared(facts(**measured)).status

    assert (status.phase, status.plan.storage.total_bytes, warnings(world)) == ("Queued", 3 * CHECKPOINT, expected)


def test_long_warnings_do_not_push_the_facts_out_of_a_termination_message():
    found = facts(free_bytes=1)
    data = found.data.model_copy(update={"warnings": ["é" * MAX_WARNING_LENGTH] * MAX_WARNINGS})
    message = Outcome(result="prepared", facts=found.model_copy(update={"data": data})).to_message()

    assert read_report(Outcome, message.decode()).facts.output == found.output


@pytest.mark.parametrize(
    ("model", "chosen", "grace", "expected"),
    [
        (SMALL, None, 120, []),
        (LLAMA_8B, None, 780, []),
        (LLAMA_8B, 120, 120, ["ShortGracePeriod"]),
        (SMALL, 30, 30, []),
    ],
)
def test_the_grace_period_fits_the_last_save_unless_the_chart_sets_it(model, chosen, grace, expected):
    world = World(settings={"timing": {"gracePeriod": chosen}}).prepared(facts(model))
    assignment = Assignment.from_variable(variables_of(world.child)[ASSIGNMENT_VARIABLE])

    assert pod_of(world.child)["spec"]["terminationGracePeriodSeconds"] == assignment.grace_seconds == grace
    assert warnings(world) == expected
