"""Which nodes a job goes to, and what it is told when there are none."""

from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_operator.placement import PlacementSettings, better_plan, plan_job, prepare_placement
from finetune_operator.placement.pools import NodeConstraints
from support.placement import LABELS, LLAMA_8B, LLAMA_70B, SMALL, fleet_of, gpu_nodes, gpu_pod, job_spec, node

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
DECLARED = {"name": "big", "gpu": "H200", "gpusPerNode": 8, "maxNodes": 4, "labels": {"pool": "big"}}


def in_zone(zone):
    return [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]


def waits(fleet, model=SMALL, volumes=(), **spec):
    with pytest.raises(JobError) as raised:
        plan_job(job_spec(**spec), model, fleet, volumes)
    assert raised.value.reason == Reason.NO_MATCHING_NODES
    return raised.value.message


def test_only_the_vendor_changes_between_nvidia_and_amd():
    settings = {"images": {"nvidia": "cuda", "amd": "rocm"}, "gpus": {"nvidia": {"runtimeClassName": "nvidia"}}}
    fleet = fleet_of(gpu_nodes("H100"), gpu_nodes("MI300X"), settings=settings)
    plans = [plan_job(job_spec(resources={"vendor": vendor}), SMALL, fleet) for vendor in ("nvidia", "amd")]
    assert [(p.gpu, p.image, p.resource_name, p.pod.runtime_class_name, p.pod.tolerations[0].key) for p in plans] == [
        ("H100", "cuda", "nvidia.com/gpu", "nvidia", "nvidia.com/gpu"),
        ("MI300X", "rocm", "amd.com/gpu", None, "amd.com/gpu"),
    ]


def test_gpu_models_are_an_order_of_preference_and_a_limit():
    fleet = fleet_of(gpu_nodes("H100"), gpu_nodes("L4"), gpu_nodes("A100"))
    assert plan_job(job_spec(), SMALL, fleet).gpu == "H100"
    assert plan_job(job_spec(resources={"gpuModels": ["B200", "l4", "H100"]}), SMALL, fleet).gpu == "L4"
    assert plan_job(job_spec(resources={"gpuModels": ["A100-80GB"]}), SMALL, fleet).gpu == "A100"
    assert "not in resources.gpuModels" in waits(fleet, resources={"gpuModels": ["A10", "L40S"]})


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"cordoned": True}, "1 cordoned"),
        ({"ready": False}, "1 not ready"),
        ({"taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]}, "taint team=a:NoSchedule"),
        ({"taints": [{"key": "amd-dcm", "value": "up", "effect": "NoExecute"}]}, "taint amd-dcm=up:NoExecute"),
    ],
)
def test_unusable_nodes_are_skipped_and_named(state, said):
    assert said in waits(fleet_of(gpu_nodes("MI300X", **state)))
    assert plan_job(job_spec(), SMALL, fleet_of(gpu_nodes("MI300X", **state), gpu_nodes("T4"))).gpu == "T4"


def test_gpu_taints_and_the_jobs_and_charts_tolerations_are_borne():
    taints = [{"key": key, "value": "x", "effect": "NoSchedule"} for key in ("nvidia.com/gpu", "team", "site")]
    settings = {"gpus": {"nvidia": {"tolerations": [{"key": "site", "value": "x"}]}}}
    fleet = fleet_of(gpu_nodes("H100", taints=taints), settings=settings)
    assert plan_job(job_spec(pod={"tolerations": [{"key": "team", "operator": "Exists"}]}), SMALL, fleet).gpu == "H100"


def test_a_cpu_job_stays_off_tainted_gpu_nodes():
    tainted = gpu_nodes("H100", taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}])
    assert "too few" in waits(fleet_of(tainted, [node("cpu")]), resources={"gpus": 0, "nodes": 2})


def test_node_selector_and_volumes_narrow_the_choice():
    fleet = fleet_of(gpu_nodes("H100", labels={ZONE: "a"}), gpu_nodes("L4", labels={ZONE: "b"}))
    assert plan_job(job_spec(pod={"nodeSelector": {ZONE: "b"}}), SMALL, fleet).gpu == "L4"
    assert plan_job(job_spec(), SMALL, fleet, [in_zone("b")]).gpu == "L4"
    by_name = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["l4-0"]}]}]
    assert plan_job(job_spec(), SMALL, fleet, [by_name]).gpu == "L4"
    assert "out of reach of the job's volumes" in waits(fleet, volumes=[in_zone("a"), in_zone("b")])


def test_a_job_waits_without_gpus_and_starts_when_a_node_appears():
    fleet = fleet_of([node("cpu")])
    assert "no GPUs; set resources.gpus to 0" in waits(fleet)
    assert "gpus.pools" in waits(fleet)
    assert fleet.put_node(gpu_nodes("L4")[0])
    assert plan_job(job_spec(), SMALL, fleet).gpu == "L4"
    fleet.drop_node("l4-0")
    assert "no GPUs" in waits(fleet)


def test_the_wait_says_what_was_asked_and_what_exists():
    message = waits(fleet_of(gpu_nodes("H100", 2), gpu_nodes("MI300X", 4)), resources={"gpus": 32, "vendor": "nvidia"})
    assert message == (
        "Asked for 32 nvidia GPUs. The cluster has 2 nodes with 8 x H100 (sm_90, 79.6 GiB): too few. "
        "4 nodes with 8 x MI300X (gfx942, 192.0 GiB): not nvidia."
    )


def test_a_heartbeat_changes_nothing():
    (raw,) = gpu_nodes("H100")
    fleet = fleet_of([raw])
    raw["status"]["conditions"][0]["lastHeartbeatTime"] = "later"
    raw["metadata"]["labels"]["nvidia.com/gfd.timestamp"] = "2"
    assert not fleet.put_node(raw)


def test_a_pool_with_room_wins_over_a_faster_full_one():
    fleet, spec = fleet_of(gpu_nodes("H100"), gpu_nodes("L4")), job_spec(resources={"gpus": 2})
    fleet.put_pod(gpu_pod("other", "h100-0", 7))
    assert plan_job(spec, SMALL, fleet).gpu == "L4"
    fleet.put_pod(gpu_pod("other", "h100-0", 7, phase="Succeeded"))
    assert plan_job(spec, SMALL, fleet).gpu == "H100"


def test_pods_count_whether_they_are_seen_before_or_after_their_node():
    fleet = fleet_of(gpu_nodes("L4"))
    fleet.put_pod(gpu_pod("other", "h100-0", 8))
    fleet.put_node(gpu_nodes("H100")[0])
    assert plan_job(job_spec(), SMALL, fleet).gpu == "L4"
    fleet.drop_pod("other")
    assert plan_job(job_spec(), SMALL, fleet).gpu == "H100"


def test_a_burst_spills_over_and_then_queues_on_the_best_pool():
    fleet, chosen = fleet_of(gpu_nodes("H100"), gpu_nodes("L4")), []
    for job in "abcde":
        plan = plan_job(job_spec(resources={"gpus": 4}), SMALL, fleet)
        fleet.expect(job, plan, plan.nodes)
        chosen.append(plan.gpu)
    assert chosen == ["H100", "H100", "L4", "L4", "H100"]
    fleet.forget("c")
    assert plan_job(job_spec(resources={"gpus": 4}), SMALL, fleet).gpu == "L4"


def test_a_stuck_attempt_moves_only_to_a_pool_with_room():
    fleet, spec = fleet_of(gpu_nodes("H100"), gpu_nodes("L4")), job_spec()
    stuck = plan_job(spec, SMALL, fleet)
    assert better_plan(stuck, spec, SMALL, fleet).gpu == "L4"
    fleet.put_pod(gpu_pod("other", "l4-0", 8))
    assert better_plan(stuck, spec, SMALL, fleet) is None


def test_a_job_takes_one_slice_at_most_and_prefers_a_whole_gpu():
    sliced = gpu_nodes("H100", gpus=7, labels={"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"})
    assert plan_job(job_spec(), SMALL, fleet_of(sliced)).ranks == 1
    assert plan_job(job_spec(), SMALL, fleet_of(sliced, gpu_nodes("T4"))).gpu == "T4"
    assert "never spread" in waits(fleet_of(sliced), resources={"gpus": 2})


def test_affinity_keeps_pods_off_sliced_nodes_that_look_the_same():
    labels = LABELS["L4"] | {"nvidia.com/gpu.count": "2"}
    fleet = fleet_of([node("whole", labels, {"nvidia.com/gpu": 2}), node("sliced", labels, {"nvidia.com/gpu": 8})])
    last = plan_job(job_spec(resources={"gpus": 2}), SMALL, fleet).pod.match_expressions[-1]
    assert last.to_wire() == {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["sliced"]}


def test_nodes_with_different_drivers_form_one_pool():
    old = gpu_nodes("H100", name="old", labels={"nvidia.com/cuda.driver-version.major": "535"})
    assert plan_job(job_spec(resources={"gpus": 16}), SMALL, fleet_of(old, gpu_nodes("H100"))).nodes == 2


def test_a_jobs_own_image_is_trusted_to_suit_the_node():
    fleet = fleet_of(gpu_nodes("V100", labels={"nvidia.com/cuda.driver-version.major": "470"}))
    assert "driver 470 is too old" in waits(fleet)
    assert plan_job(job_spec(pod={"image": "mine"}), SMALL, fleet).image == "mine"


def test_no_image_makes_a_windows_node_usable():
    fleet = fleet_of([node("windows", {"kubernetes.io/os": "windows"})])
    assert "runs windows" in waits(fleet, resources={"gpus": 0}, pod={"image": "mine"})


def test_a_declared_pool_is_planned_with_no_nodes_and_after_pools_with_room():
    fleet = fleet_of(gpu_nodes("L4"), settings={"gpus": {"pools": [DECLARED]}})
    assert plan_job(job_spec(), SMALL, fleet).gpu == "L4"
    plan = plan_job(job_spec(), LLAMA_70B, fleet)
    assert (plan.gpu, plan.attention) == ("H200", "flash_attention_3")
    assert [e.to_wire() for e in plan.pod.match_expressions] == [{"key": "pool", "operator": "In", "values": ["big"]}]
    assert "declared pool big, up to 4 nodes" in waits(fleet, resources={"gpus": 40})


def test_a_declared_pool_of_an_unknown_gpu_is_refused():
    with pytest.raises(ValidationError, match="unknown GPU Z9"):
        PlacementSettings.model_validate({"gpus": {"pools": [DECLARED | {"gpu": "Z9"}]}})


def test_a_read_write_once_claim_keeps_the_job_on_one_node():
    small_nodes = gpu_nodes("H100", 8, gpus=1)
    assert plan_job(job_spec(), LLAMA_8B, fleet_of(small_nodes, gpu_nodes("A100")), single_node_claim="out").nodes == 1
    with pytest.raises(JobError, match="only one can mount the claim out") as raised:
        plan_job(job_spec(), LLAMA_8B, fleet_of(small_nodes), single_node_claim="out")
    assert raised.value.reason == Reason.STORAGE_NOT_SHARED


def test_a_read_write_once_claim_waits_for_the_large_node_that_is_cordoned():
    fleet = fleet_of(gpu_nodes("H100", 8, gpus=1), gpu_nodes("A100", cordoned=True))
    with pytest.raises(JobError, match="A100") as raised:
        plan_job(job_spec(), LLAMA_8B, fleet, single_node_claim="out")
    assert raised.value.reason == Reason.NO_MATCHING_NODES


def test_prepare_goes_to_the_largest_pool_that_the_spec_allows():
    fleet = fleet_of(gpu_nodes("H100", 2), gpu_nodes("L4"), gpu_nodes("MI300X", 4))
    placement = prepare_placement(job_spec(resources={"vendor": "nvidia"}), fleet)
    assert placement.match_expressions[0].values == ("NVIDIA-H100-80GB-HBM3",)
    with pytest.raises(JobError, match="Asked for 64 GPUs"):
        prepare_placement(job_spec(resources={"gpus": 64}), fleet)


def test_many_jobs_share_one_pass_over_the_nodes(monkeypatch):
    fleet, visits = fleet_of(gpu_nodes("H100", 100), gpu_nodes("MI300X", 100)), []
    exclusion = NodeConstraints.exclusion
    monkeypatch.setattr(NodeConstraints, "exclusion", lambda self, seen: visits.append(seen) or exclusion(self, seen))
    for job in range(50):
        fleet.expect(str(job), plan_job(job_spec(), LLAMA_8B, fleet), 1)
        fleet.put_pod(gpu_pod(str(job), f"h100-{job}", 2))
    assert len(visits) == 200
    for job in range(50):
        on_its_node = [{"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [f"h100-{job}"]}]}]
        plan_job(job_spec(), SMALL, fleet, [on_its_node])
    assert len(visits) == 250


def test_the_chart_values_in_the_docs_are_valid():
    page = (Path(__file__).parents[3] / "docs" / "gpus.md").read_text()
    values = yaml.safe_load(page.partition("## Chart values")[2].partition("```yaml")[2].partition("```")[0])
    assert plan_job(job_spec(), SMALL, fleet_of(settings=values)).pod.runtime_class_name == "nvidia"


def test_pools_keep_the_ids_that_stored_plans_hold():
    spare = {"name": "spare", "gpu": "L4", "gpusPerNode": 1, "labels": {"pool": "spare"}}
    fleet = fleet_of(gpu_nodes("H100"), gpu_nodes("MI300X"), settings={"gpus": {"pools": [spare]}})
    assert [pool.id for pool in fleet.pools] == ["cpu-4f186e", "h100-b7b974", "mi300x-2c64c2", "spare-890473"]
