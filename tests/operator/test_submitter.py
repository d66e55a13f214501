"""Which submitter reaches the status and the pods."""

import asyncio
from datetime import timedelta

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.labels import SUBMITTER_ANNOTATION
from finetune_operator.cluster.api import ADMISSION_BINDINGS, ADMISSION_POLICIES, ApiError
from finetune_operator.cluster.submitter import with_checked_submitter
from support.world import World, container_of


class PolicyApi:
    """Serves a policy and its binding, each of an age in seconds, or else raises the error that is given for it."""

    def __init__(self, now, policy=60, binding=60, actions=("Deny",)):
        self.now, self.actions = now, actions
        self.ages = {ADMISSION_POLICIES.path(name="p"): policy, ADMISSION_BINDINGS.path(name="p"): binding}

    async def call(self, method, path):
        if isinstance(age := self.ages[path], ApiError):
            raise age
        created = self.now - timedelta(seconds=age)
        return {"metadata": {"creationTimestamp": created.isoformat()}, "spec": {"validationActions": self.actions}}


def annotated(**spec):
    world = World(**spec)
    world.job["metadata"]["annotations"] = {SUBMITTER_ANNOTATION: "ann"}
    world.put(world.job)
    return world


def checked(world, policy_name="p", **policy):
    job = asyncio.run(with_checked_submitter(PolicyApi(world.now, **policy), world.observe().job, policy_name))
    return job.status.submitter


def test_a_name_is_believed_if_the_policy_is_older_than_the_job():
    assert checked(annotated()) == "ann"
    assert checked(World()) is None


@pytest.mark.parametrize(
    "policy",
    [
        {"policy_name": None},
        {"policy": -60},
        {"binding": 1},
        {"actions": ["Warn", "Audit"]},
        {"policy": ApiError(404, "not found")},
        {"binding": ApiError(403, "forbidden")},
    ],
)
def test_a_name_that_no_policy_checked_is_not_recorded(policy):
    assert checked(annotated(), **policy) is None


def test_an_outage_is_retried_and_the_policy_is_read_only_for_the_first_status():
    world, outage = annotated(), ApiError(503, "unavailable")
    with pytest.raises(ApiError):
        checked(world, policy=outage)
    assert checked(world.settle(), policy=outage) is None


@pytest.mark.parametrize("in_status", [None, "$(USER)"])
def test_the_pods_get_the_name_in_the_status_whatever_the_job_says(in_status):
    forged = Assignment(name="job", spec=World().observe().spec, submitter="eve").to_variable()
    world = annotated(pod={"env": [{"name": ASSIGNMENT_VARIABLE, "value": forged}]})
    world.job["status"] = {"submitter": in_status}
    world.put(world.job)

    variables = container_of(world.prepared().child)["env"]
    (text,) = (variable["value"] for variable in variables if variable["name"] == ASSIGNMENT_VARIABLE)
    assert (Assignment.from_variable(text).submitter, "$" in text) == (in_status, False)
    assert world.status.submitter == in_status
