"""A pod takes its thread count from its CPU request, from the manifest through to the processes that compute."""

import os

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.plan import Plan
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.records import PLAN_ANNOTATION
from finetune_trainer.base import limits
from finetune_trainer.launch.node import rank_environment
from support.placement import gpu_nodes, node
from support.world import TWO_NODES, World, variables_of

OWN_COUNT = {"env": [{"name": "OMP_NUM_THREADS", "value": "24"}]}


@pytest.fixture
def inside(monkeypatch):
    """Gives this process the variables of a pod on a node with 64 cores, and no CPU limit."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(limits, "_words", lambda _: [])
    return lambda child: monkeypatch.setattr(os, "environ", variables_of(child))


def children(rules=None, **options):
    large = node("cpu")
    large["status"]["allocatable"] |= {"cpu": "64", "memory": "1Ti"}
    world = World(**{"nodes": [large], "resources": {"gpus": 0}} | options)
    world.rules = rules or world.rules
    prepare, _, job = world.prepared().created
    return prepare, job


def threads_of_ranks(job):
    assignment = Assignment.from_variable(variables_of(job)[ASSIGNMENT_VARIABLE])
    environment = rank_environment(assignment, assignment.plan)
    return int(environment["OMP_NUM_THREADS"]), int(environment["RAYON_NUM_THREADS"])


def reasons_of(job):
    return "\n".join(Plan.model_validate_json(job["metadata"]["annotations"][PLAN_ANNOTATION]).reasons)


@pytest.mark.parametrize(
    ("pod", "threads", "reason"),
    [
        ({}, 4, "4 for each rank, from the pod's CPU request of 4000m"),
        ({"resources": {"requests": {"cpu": "500m"}}}, 1, "1 for each rank"),
        ({"resources": {"requests": {"cpu": "6500m"}, "limits": {"cpu": 32}}}, 6, "6 for each rank"),
        ({"resources": {"limits": {"cpu": 12}}}, 12, "12 for each rank"),
        (OWN_COUNT, 24, "as OMP_NUM_THREADS in pod.env says"),
    ],
)
def test_a_cpu_job_runs_the_threads_that_it_requests_and_its_plan_says_so(inside, pod, threads, reason):
    _, job = children(pod=pod)
    inside(job)

    assert threads_of_ranks(job) == (threads, threads)
    assert f"threads: {reason}" in reasons_of(job)


def test_the_ranks_of_a_gpu_pod_share_its_request(inside):
    _, job = children(nodes=gpu_nodes("H100", 2), resources=TWO_NODES, pod={"resources": {"requests": {"cpu": 20}}})
    inside(job)

    assert threads_of_ranks(job) == (2, 2)


def test_threads_follow_a_request_that_the_namespace_lowered(inside):
    rules = NamespaceRules.read([], [{"spec": {"limits": [{"type": "Container", "max": {"cpu": "2"}}]}}])
    _, job = children(rules)
    inside(job)

    assert threads_of_ranks(job) == (2, 2)
    assert "threads: 2 for each rank" in reasons_of(job)


def test_the_prepare_pod_tokenizes_on_all_cores_although_its_request_is_small(inside):
    prepare, _ = children()
    inside(prepare)

    assert limits.threads_per_rank(1) == 64
