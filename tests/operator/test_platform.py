"""What a platform team sets and reads: defaults for jobs, and GPU-hours."""

import pytest
from prometheus_client import REGISTRY
from pydantic import ValidationError

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.outcome import Outcome
from finetune_operator.controller.monitoring import count_transition
from finetune_operator.inputs.settings import Settings
from support.kueue import QUEUE_LABEL
from support.world import TWO_NODES, World, container_of, pod_of, variables_of


def variable(name, value):
    return {"name": name, "value": value}


def cache_of(child):
    return Assignment.from_variable(variables_of(child)[ASSIGNMENT_VARIABLE]).spec.model.cache_uri


def test_a_job_goes_over_its_namespaces_defaults_and_those_over_the_general_ones():
    general = {
        "env": [variable(name, "general") for name in "ABC"],
        "envFrom": [{"secretRef": {"name": "hub"}}],
        "priorityClassName": "batch",
        "resources": {"requests": {"memory": "64Gi", "cpu": 3}},
    }
    in_namespace = {"pod": {"env": [variable(name, "ml") for name in "BC"]}, "podSecurityContext": {"runAsUser": 1234}}
    settings = {"defaults": {"pod": general}, "namespaceDefaults": {"ml": in_namespace, "other": {"queue": "x"}}}
    own = {"env": [variable("C", "job")], "envFrom": [{"secretRef": {"name": "mine"}}]}
    world = World(settings=settings, pod=own | {"resources": {"limits": {"memory": "8Gi"}}}).prepared()
    prepare, _, job = world.created

    for child in (prepare, job):
        assert [variables_of(child)[name] for name in "ABC"] == ["general", "ml", "job"]
        assert [source["secretRef"]["name"] for source in container_of(child)["envFrom"]] == ["hub", "mine"]
        assert pod_of(child)["spec"]["priorityClassName"] == "batch"
        assert pod_of(child)["spec"]["securityContext"]["runAsUser"] == 1234
    assert (container_of(job)["resources"]["requests"], job["spec"]["suspend"]) == ({"cpu": 3}, False)
    assert "priorityClassName" not in world.job["spec"]["pod"]


@pytest.mark.parametrize(
    ("options", "namespace", "queue"),
    [
        ({}, {}, "general"),
        ({}, {"queue": "team"}, "team"),
        ({}, {"queue": ""}, None),
        ({"labels": {QUEUE_LABEL: "own"}}, {}, "own"),
        ({"pod": {"labels": {QUEUE_LABEL: "own"}}}, {}, "own"),
    ],
)
def test_the_default_queue_is_for_jobs_that_name_none(options, namespace, queue):
    settings = {"defaults": {"queue": "general"}, "namespaceDefaults": {"ml": namespace}}
    job = World(settings=settings, **options).prepared().child

    assert (job["metadata"]["labels"].get(QUEUE_LABEL), job["spec"]["suspend"]) == (queue, queue is not None)


@pytest.mark.parametrize(("first", "later"), [("pvc://cache/hub", "s3://new/hub"), (None, "s3://new/hub")])
def test_a_job_keeps_the_model_cache_that_it_began_with(first, later):
    world = World(settings={"defaults": {"cacheUri": first}})
    world.add_claim("cache")
    world.settle().settings = Settings.model_validate({"defaults": {"cacheUri": later}})
    world.restart_operator()

    assert [cache_of(child) for child in world.prepared().created[::2]] == [first, first]


def test_the_default_cache_is_waited_for_and_only_by_jobs_with_a_model_from_the_hub():
    settings = {"defaults": {"cacheUri": "pvc://cache/hub"}}

    assert World(settings=settings).settle().state == ("Pending", "ClaimNotFound")
    assert cache_of(World(settings=settings, model={"uri": "pvc://work/model"}).settle().child) is None


@pytest.mark.parametrize(
    ("defaults", "said"),
    [({"cacheUri": "hf://a/b"}, "not supported"), ({"pod": {"labels": {QUEUE_LABEL: "x"}}}, "`queue`")],
)
def test_a_default_that_cannot_work_is_refused(defaults, said):
    with pytest.raises(ValidationError, match=said):
        Settings.model_validate({"defaults": defaults})


def test_gpu_hours_count_the_time_that_pods_run_over_all_attempts():
    world = World(resources=TWO_NODES).prepared().wait(600).running().wait(1800)
    assert world.status.gpu_hours == 8

    world.wait(450).stop(*world.pods).wait(7200).running().wait(900)
    for pod in world.pods:
        world.exit(pod, Outcome(result="exported"), code=0)
    world.now += (world.now - world.status.start_time) * 10  # The operator was down when they ended.
    status = world.settle().wait(7200).status

    assert (status.phase, status.gpu_hours, status.gpu_use) == ("Succeeded", 14, None)


def test_a_job_on_cpu_has_no_gpu_hours():
    assert World(resources={"gpus": 0}).running().wait(3600).status.gpu_hours is None


def test_prometheus_counts_gpu_hours_by_namespace():
    def counted():
        return REGISTRY.get_sample_value("finetune_operator_gpu_hours_total", {"namespace": "ml", "gpu": "H100"}) or 0

    world, before = World(resources=TWO_NODES).running().wait(900), counted()
    job = world.observe().job
    count_transition(job, world.wait(1800).status)

    assert counted() - before == 8
