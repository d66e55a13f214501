"""The pods, Jobs and Services that the operator creates."""

import re

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from support.placement import gpu_nodes
from support.world import TWO_NODES, World, container_of, pod_of, variables_of

DNS_1035_LABEL = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
LABEL_VALUE = re.compile(r"[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?")


def children(**options):
    """The prepare pod, the Service and the Job."""
    return World(**options).prepared().created


@pytest.mark.parametrize("name", ["a", "7b", "llama-3.1", "a" * 39 + "-b", "a" * 62 + ".b", "x" * 253])
def test_any_legal_name_gives_legal_children(name):
    prepare, service, job = children(name=name)

    for child in (prepare, service, job):
        assert DNS_1035_LABEL.fullmatch(child["metadata"]["name"])
        assert all(LABEL_VALUE.fullmatch(value) for value in child["metadata"]["labels"].values())
        assert child["metadata"]["ownerReferences"][0]["name"] == name
    assert DNS_1035_LABEL.fullmatch(f"{service['metadata']['name']}-99999-8191")


def test_the_pods_get_what_the_plan_says():
    settings = {"placement": {"images": {"amd": "rocm"}, "gpus": {"amd": {"runtimeClassName": "amd"}}}}
    prepare, service, job = children(nodes=gpu_nodes("MI300X", 2), resources=TWO_NODES, settings=settings)
    pod = job["spec"]["template"]["spec"]
    assignment = Assignment.from_variable(variables_of(job)[ASSIGNMENT_VARIABLE])

    assert (container_of(job)["image"], container_of(job)["resources"]["limits"]) == ("rocm", {"amd.com/gpu": 8})
    assert (pod["runtimeClassName"], job["spec"]["completions"]) == ("amd", 2)
    assert pod["affinity"].keys() == {"nodeAffinity", "podAntiAffinity"}
    assert assignment.master_address == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert (assignment.plan.ranks, assignment.grace_seconds) == (16, pod["terminationGracePeriodSeconds"])
    assert "runtimeClassName" not in prepare["spec"]
    assert not prepare["spec"]["affinity"]


def test_user_text_is_never_expanded_and_the_assignment_holds_no_pod_settings():
    env = [{"name": "A", "value": "$(HF_TOKEN) hidden"}, {"name": ASSIGNMENT_VARIABLE, "value": "{}"}]
    for child in children(dataset={"uri": "pvc://work/$(HF_TOKEN)"}, pod={"env": env})[::2]:
        text = variables_of(child)[ASSIGNMENT_VARIABLE]

        assert variables_of(child)["A"] == "$$(HF_TOKEN) hidden"
        assert "$" not in text
        assert "hidden" not in text
        assert Assignment.from_variable(text).spec.dataset.uri == "pvc://work/$(HF_TOKEN)"


def test_only_the_output_and_the_model_cache_are_writable():
    world = World(
        model={"uri": "hf://a/b", "cacheUri": "pvc://cache/hub"},
        dataset={"uri": "configmap://rows/train.jsonl", "evalUri": "pvc://data/eval.jsonl"},
    )
    world.add_claim("cache")
    world.add_claim("data")
    prepare = world.settle().child
    assignment = Assignment.from_variable(variables_of(prepare)[ASSIGNMENT_VARIABLE])
    read_only = {mount["mountPath"]: mount["readOnly"] for mount in container_of(prepare)["volumeMounts"]}
    folders = assignment.claims | assignment.config_maps

    assert {name: read_only[path] for name, path in folders.items()} == {
        "work": False,
        "cache": False,
        "data": True,
        "rows": True,
    }
    assert (read_only["/tmp"], read_only["/dev/shm"]) == (False, False)


@pytest.mark.parametrize("scheme", ["configmap", "pvc"])
def test_every_pod_reads_the_code_and_gets_no_token(scheme):
    dataset = {"uri": "pvc://work/rows.jsonl", "evalFraction": 0.1}
    world = World(code={"uri": f"{scheme}://graders/r.py"}, graders=[{"function": "r:f"}], dataset=dataset)
    if scheme == "pvc":
        assert world.settle().status.field == "spec.code.uri"
        world.add_claim("graders")

    for child in (world.settle().child, world.running().child):
        assignment = Assignment.from_variable(variables_of(child)[ASSIGNMENT_VARIABLE])
        read_only = {mount["mountPath"]: mount["readOnly"] for mount in container_of(child)["volumeMounts"]}
        assert read_only[(assignment.claims | assignment.config_maps)["graders"]]
        assert pod_of(child)["spec"]["automountServiceAccountToken"] is False


def test_a_claim_or_a_path_that_the_job_mounts_itself_is_not_listed_twice():
    volumes = [{"name": "mine", "persistentVolumeClaim": {"claimName": "work"}}]
    prepare, _, _ = children(pod={"volumes": volumes, "volumeMounts": [{"name": "mine", "mountPath": "/tmp/"}]})

    assert [volume["name"] for volume in prepare["spec"]["volumes"]] == ["mine", "finetune-shm"]
    assert [mount["name"] for mount in container_of(prepare)["volumeMounts"]] == ["mine", "finetune-shm", "mine"]


def test_no_request_exceeds_a_limit_that_the_job_sets():
    settings = {"trainer": {"prepareResources": {"requests": {"cpu": 1, "memory": "1Gi"}}}}
    prepare, _, job = children(settings=settings, pod={"resources": {"limits": {"memory": "512Mi", "rdma/hca": 1}}})

    assert container_of(prepare)["resources"] == {
        "requests": {"cpu": 1, "memory": "512Mi"},
        "limits": {"memory": "512Mi"},
    }
    assert container_of(job)["resources"]["requests"].keys() == {"cpu"}
    assert container_of(job)["resources"]["limits"] == {"memory": "512Mi", "rdma/hca": 1, "nvidia.com/gpu": 1}


@pytest.mark.parametrize("where", ["labels", "pod"])
def test_kueue_gets_its_labels_on_a_suspended_job_and_on_no_pod(where):
    labels = {"kueue.x-k8s.io/queue-name": "team", "kueue.x-k8s.io/priority-class": "high"}
    prepare, _, job = children(**{where: labels if where == "labels" else {"labels": labels}})

    assert labels.items() <= job["metadata"]["labels"].items()
    assert job["spec"]["suspend"] is True
    for metadata in (prepare["metadata"], job["spec"]["template"]["metadata"]):
        assert not labels.keys() & metadata["labels"].keys()


def test_volcano_is_told_the_size_of_the_gang():
    queue = {"scheduling.volcano.sh/queue-name": "team"}
    _, _, job = children(resources=TWO_NODES, pod={"schedulerName": "volcano", "annotations": queue})
    template = job["spec"]["template"]

    assert job["metadata"]["annotations"]["scheduling.volcano.sh/group-min-member"] == "2"
    assert template["spec"]["schedulerName"] == "volcano"
    assert queue.items() <= template["metadata"]["annotations"].items()


def test_istio_stays_out_unless_asked_and_the_operators_labels_cannot_be_replaced():
    inject = "sidecar.istio.io/inject"
    assert children()[0]["metadata"]["labels"][inject] == "false"

    labels = children(pod={"labels": {inject: "true", "finetune.dev/stage": "train"}})[0]["metadata"]["labels"]
    assert (labels[inject], labels["finetune.dev/stage"]) == ("true", "prepare")


def test_a_jobs_labels_reach_its_pods_and_its_job_but_not_those_that_would_get_them_pruned():
    prepare, _, job = children(labels={"team": "risk", "app.kubernetes.io/instance": "argo", "job-name": "x"})

    for metadata in (prepare["metadata"], job["metadata"], job["spec"]["template"]["metadata"]):
        assert metadata["labels"]["team"] == "risk"
        assert not {"app.kubernetes.io/instance", "job-name"} & metadata["labels"].keys()


def test_autoscalers_are_told_to_leave_the_pods_unless_the_job_says_otherwise():
    prepare, _, job = children(pod={"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}})

    for metadata in (prepare["metadata"], job["spec"]["template"]["metadata"]):
        assert metadata["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
        assert metadata["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "true"
