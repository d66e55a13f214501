"""A pod takes its thread count from its CPU request, from the manifest through to the processes that compute."""

import os
import subprocess
import sys

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, CORES_VARIABLE, Assignment
from finetune_api.plan import Plan
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.records import PLAN_ANNOTATION
from finetune_trainer.base import limits
from finetune_trainer.launch.node import rank_environment
from support.placement import gpu_nodes, node
from support.world import TWO_NODES, World, variables_of

OWN_COUNT = {"env": [{"name": "OMP_NUM_THREADS", "value": "24"}]}

PREPARE = """
import os, sys
from finetune_trainer import __main__ as entry

def prepare_stage(*_, **__):
    import torch
    print(torch.get_num_threads(), os.environ["RAYON_NUM_THREADS"], flush=True)
    os._exit(0)

entry.prepare_stage, sys.argv = prepare_stage, ["", "prepare"]
entry.main()
"""


@pytest.fixture
def inside(monkeypatch):
    """Gives this process the variables of a pod on a node with 64 cores, and no CPU limit."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(limits, "_words", lambda _: [])
    return lambda child: monkeypatch.setattr(os, "environ", variables_of(child))


def children(rules=None, prepare_cpu="250m", **options):
    large = node("cpu")
    large["status"]["allocatable"] |= {"cpu": "64", "memory": "1Ti"}
    settings = {"trainer": {"prepareResources": {"requests": {"cpu": prepare_cpu}}}}
    world = World(**{"nodes": [large], "resources": {"gpus": 0}, "settings": settings} | options)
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
    prepare, job = children(rules, prepare_cpu=8)
    inside(job)

    assert threads_of_ranks(job) == (2, 2)
    assert "threads: 2 for each rank" in reasons_of(job)
    assert variables_of(prepare)[CORES_VARIABLE] == "2"


@pytest.mark.parametrize(("cpu", "pod", "workers"), [("250m", {}, 1), (8, {}, 8), ("250m", OWN_COUNT, 24)])
def test_the_preparation_workers_follow_the_prepare_pods_request(inside, cpu, pod, workers):
    prepare, _ = children(pod=pod, prepare_cpu=cpu)
    inside(prepare)

    assert limits.threads_per_rank(1) == workers


@pytest.mark.slow
def test_torch_in_the_prepare_pod_has_the_threads_of_its_request():
    prepare, _ = children()
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment |= {name: variables_of(prepare)[name] for name in (ASSIGNMENT_VARIABLE, CORES_VARIABLE)}
    printed = subprocess.check_output([sys.executable, "-c", PREPARE], env=environment, text=True)

    assert printed.split()[-2:] == ["1", "1"]
