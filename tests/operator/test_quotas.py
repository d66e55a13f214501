"""Pods get what their namespace's ResourceQuotas and LimitRanges demand, or the job waits with the cause."""

import asyncio
from unittest import mock

import pytest

from finetune_api.errors import ClusterError
from finetune_api.spec.pod import PodSpec
from finetune_client.files import pod as file_pod
from finetune_operator.cluster.api import ApiError
from finetune_operator.cluster.quotas import read_rules
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.settings import Settings
from finetune_operator.placement.quantities import parse_quantity
from support.world import TWO_NODES, World, container_of

CHART = {"trainer": {"prepareResources": {"requests": {"cpu": "250m", "memory": "1Gi"}}}}
ON_LIMITS = {"limits.cpu": "500", "limits.memory": "2Ti"}


def quota(hard, used=None, **spec):
    return {"metadata": {"name": "team"}, "spec": {"hard": hard, **spec}, "status": {"used": used}}


def limit_range(kind="Container", **entry):
    return {"spec": {"limits": [{"type": kind, **entry}]}}


def world_under(*objects, settings=CHART, **spec):
    world = World(settings=settings, **spec)
    quotas = [body for body in objects if "hard" in body["spec"]]
    world.rules = NamespaceRules.read(quotas, [body for body in objects if body not in quotas])
    return world


def resources_under(*objects, **options):
    """Those of the prepare pod and of a trainer pod."""
    prepare, _, job = world_under(*objects, **options).prepared().created
    return container_of(prepare)["resources"], container_of(job)["resources"]


def test_every_pod_gets_limits_with_headroom_under_a_quota_on_them():
    prepare, trainer = resources_under(quota(ON_LIMITS))

    assert prepare == {"requests": {"cpu": "250m", "memory": "1Gi"}, "limits": {"cpu": "2000m", "memory": "4096Mi"}}
    for name in ("cpu", "memory"):
        assert parse_quantity(trainer["limits"][name]) == 2 * parse_quantity(trainer["requests"][name])
    assert trainer["requests"] == resources_under()[1]["requests"]


def priority(operator, *values):
    selector = {"scopeName": "PriorityClass", "operator": operator, "values": list(values)}
    return {"scopeSelector": {"matchExpressions": [selector]}}


@pytest.mark.parametrize(
    ("body", "limited"),
    [
        (quota({"requests.cpu": "500", "memory": "2Ti", "limits.ephemeral-storage": "1Ti"}), False),
        (quota(ON_LIMITS, scopes=["Terminating"]), False),
        (quota(ON_LIMITS, scopes=["NotTerminating", "NotBestEffort"]), True),
        (quota(ON_LIMITS, **priority("In", "high")), True),
        (quota(ON_LIMITS, **priority("In", "low")), False),
        (quota(ON_LIMITS, **priority("NotIn", "high")), False),
        (quota(ON_LIMITS, **priority("DoesNotExist")), False),
        (limit_range("Pod", max={"cpu": "64"}), True),
        (limit_range("PersistentVolumeClaim", max={"storage": "1Gi"}), False),
    ],
)
def test_pods_get_limits_only_where_a_rule_demands_them(body, limited):
    for resources in resources_under(body, pod={"priorityClassName": "high"}):
        assert bool(resources["limits"].keys() - {"nvidia.com/gpu"}) == limited


def test_the_pods_of_a_job_share_what_is_left_of_the_quota():
    left = quota({"limits.cpu": "30", "limits.memory": "100Gi"}, used={"limits.cpu": "6", "limits.memory": "20Gi"})
    _, trainer = resources_under(left, resources=TWO_NODES)

    assert trainer["requests"]["cpu"] == "12000m"
    assert trainer["limits"] == {"cpu": "12000m", "memory": "40960Mi", "nvidia.com/gpu": 8}


def test_a_default_limit_is_replaced_only_if_it_is_below_the_request():
    defaults = limit_range(default={"cpu": "1", "memory": "512Mi", "ephemeral-storage": "1Gi"})
    prepare, trainer = resources_under(quota(ON_LIMITS), defaults, output={"uri": "s3://bucket/out"})

    assert prepare["limits"] == {"memory": "4096Mi", "ephemeral-storage": "8192Mi"}
    for name in ("cpu", "memory", "ephemeral-storage"):
        assert parse_quantity(trainer["limits"][name]) > parse_quantity(trainer["requests"][name])


def test_a_limit_range_bounds_requests_and_limits():
    bounds = limit_range(min={"cpu": "500m"}, max={"cpu": "3"}, maxLimitRequestRatio={"cpu": "2", "memory": "1"})
    prepare, trainer = resources_under(bounds)

    assert prepare == {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"cpu": "1000m", "memory": "1Gi"}}
    assert (trainer["requests"]["cpu"], trainer["limits"]["cpu"]) == ("3000m", "3000m")
    assert trainer["limits"]["memory"] == trainer["requests"]["memory"]


def test_the_jobs_own_amounts_stand_and_a_missing_request_is_added():
    own = {"resources": {"requests": {"cpu": 7}, "limits": {"memory": "9Gi"}}}
    prepare, trainer = resources_under(quota(ON_LIMITS), pod=own, settings={})

    assert trainer == {"requests": {"cpu": 7}, "limits": {"cpu": "14000m", "memory": "9Gi", "nvidia.com/gpu": 1}}
    assert prepare == {"requests": {"cpu": "250m"}, "limits": {"cpu": "2000m", "memory": "9Gi"}}


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (quota({"requests.nvidia.com/gpu": "8"}), "needs 16 of requests.nvidia.com/gpu, and the ResourceQuota team"),
        (quota({"limits.memory": "30Gi"}), "of limits.memory, and the ResourceQuota team allows 30.0 GiB"),
        (quota({"pods": "1"}), "needs 2 of pods"),
        (limit_range(max={"memory": "2Gi"}), "of memory, and a LimitRange allows 2.0 GiB"),
    ],
)
def test_a_job_that_could_get_only_some_of_its_pods_gets_none_until_the_rule_changes(body, said):
    world = world_under(body, resources=TWO_NODES).prepared()
    assert (world.state, world.all("Job")) == (("Pending", "AdmissionRefused"), [])
    assert said in world.status.message

    world.rules, world.now = NamespaceRules(), world.wake_at
    assert world.settle().state == ("Queued", None)


def test_the_operator_does_without_the_kind_that_it_may_not_list():
    api = mock.Mock(call=mock.AsyncMock(side_effect=[{"items": [quota(ON_LIMITS)]}, ApiError(403, "forbidden")]))

    assert asyncio.run(read_rules(api, "ml")) == NamespaceRules.read([quota(ON_LIMITS)], [])


def test_the_pod_that_serves_files_keeps_to_the_rules_too(monkeypatch):
    cluster = mock.Mock(namespace="ml", **{"call.side_effect": ClusterError("the test ends here", 404)})
    listed = {
        cluster.core.list_namespaced_resource_quota: [quota({"limits.memory": "4Gi"}, {"limits.memory": "3584Mi"})],
        cluster.core.list_namespaced_limit_range: [limit_range(min={"cpu": "100m"}, max={"cpu": "500m"})],
    }
    cluster.items = lambda method, _: listed.get(method, [])
    monkeypatch.setattr(file_pod, "published_settings", lambda _: Settings())
    with pytest.raises(ClusterError), file_pod.served_folder(cluster, "s3://bucket/out", PodSpec(), writable=False):
        pass

    assert container_of(cluster.call.call_args_list[0].args[2])["resources"] == {
        "requests": {"cpu": "100m", "memory": "128Mi"},
        "limits": {"cpu": "500m", "memory": "512Mi"},
    }
