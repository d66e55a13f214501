"""Jobs with resources.maxGpus, among other jobs on a simulated cluster."""

import random
from itertools import pairwise
from unittest import mock

import pytest
from pydantic import ValidationError

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.reasons import Reason
from finetune_api.spec.fields import Affects, settings_of
from finetune_operator.placement import planner
from support.busy_cluster import RDMA, Attempt, BusyCluster
from support.placement import LLAMA_8B, LLAMA_70B, gpu_nodes, job_spec, with_data
from support.world import container_of, failure, pod_of, variables_of

SHORT = 300
"""Steps that take about 15 minutes on 8 GPUs."""


def grown(cluster, gpus=8, max_gpus=32, name="elastic", **options):
    run = cluster.submit(name, gpus, max_gpus, steps=10**6, **options)
    cluster.until(lambda: run.sizes[-1:] == [max_gpus])
    cluster.wait(600)
    return run


def counted(run):
    return run.status.restarts + run.status.disruptions + run.status.setbacks + run.status.leaner_plans


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"resources": {"gpus": 8, "maxGpus": 4}}, "must be at least gpus"),
        ({"resources": {"gpus": 0, "maxGpus": 4}}, "cannot grow"),
        ({"resources": {"nodes": 1, "maxGpus": 4}}, "remove one of them"),
        ({"resources": {"maxGpus": 4}, "training": {"maxSteps": 0}}, "remove resources.maxGpus"),
    ],
)
def test_max_gpus_is_refused_where_it_cannot_apply(spec, words):
    with pytest.raises(ValidationError, match=words):
        job_spec(**spec)


def test_auto_takes_no_more_than_max_gpus():
    cluster = BusyCluster()
    run = cluster.submit("large", "auto", 1, facts=with_data(LLAMA_70B, 4096))
    cluster.wait(10)

    assert run.state == ("Failed", "DoesNotFit")
    assert "raise resources.maxGpus" in run.status.message


def test_a_job_starts_small_and_grows_once_the_room_has_lasted():
    cluster = BusyCluster()
    run = cluster.submit("elastic", 8, 32)
    cluster.until(lambda: run.sizes)
    cluster.wait(290)
    assert (run.sizes, run.state) == ([8], ("Running", None))

    cluster.until(lambda: run.state == ("Restarting", "Resized"), seconds=120)
    cluster.until(lambda: run.status.phase == "Succeeded", seconds=86_400)
    (event,) = [event for event in run.events if event.reason == "Resized"]
    assert (event.message, event.warning) == ("Growing from 8 to 32 GPUs. That should be 4.0 times as fast.", False)
    assert (run.sizes, run.resizes, counted(run), run.status.plan.extra_gpus) == ([8, 32], 1, 0, 24)
    assert run.attempts[1].first_step == run.status.checkpoint.step > 0


def test_every_size_gets_the_same_settings_and_numerics():
    cluster = BusyCluster([*gpu_nodes("V100", 2, allocatable=RDMA), *gpu_nodes("H100", 4, allocatable=RDMA)])
    leave = [cluster.occupy(f"h100-{index}") for index in range(4)]
    run = cluster.submit("elastic", 8, 32, steps=10**6, training={"maxSteps": 10**6})
    cluster.until(lambda: run.sizes)
    for free in leave:
        free()
    cluster.wait(3600)

    small, large = (Assignment.from_variable(variables_of(one.body)[ASSIGNMENT_VARIABLE]) for one in run.attempts)
    assert (small.plan.gpus, large.plan.gpus, large.plan.gpu) == (8, 16, "V100")
    assert (small.plan.precision, small.plan.attention) == (large.plan.precision, large.plan.attention)
    assert container_of(run.attempts[0].body)["image"] == container_of(run.attempts[1].body)["image"]
    affecting = Affects.TOKENS | Affects.RESULT
    assert settings_of(small.spec.resolved(), affecting) == settings_of(large.spec.resolved(), affecting)


def test_room_that_comes_and_goes_is_not_taken():
    cluster = BusyCluster(2)
    run = cluster.submit("elastic", 8, 16)
    cluster.until(lambda: run.sizes)
    for _ in range(5):
        leave = cluster.wait(240).occupy("h100-1")
        cluster.wait(60)
        leave()

    assert run.resizes == 0


@pytest.mark.parametrize(
    "options",
    [{"steps": 200}, {"batch": 8}, {"output": {"uri": "pvc://local/out"}}, {"stop": True}],
    ids=["it ends soon", "more GPUs would idle", "one node can mount its claim", "it is told to stop"],
)
def test_a_job_does_not_grow_in_vain(options):
    cluster = BusyCluster(2)
    cluster.add_claim("local", "ReadWriteOnce")
    run = cluster.submit("elastic", 8, 16, **options)
    cluster.wait(3600)

    assert (run.sizes, run.resizes) == ([8], 0)


def test_a_job_grows_into_nodes_that_join_later():
    cluster = BusyCluster(2)
    node = cluster.objects["Node", "h100-1"]
    cluster.remove(node)
    cluster.free["h100-1"] = 0
    run = cluster.submit("elastic", 8, 16)
    cluster.wait(1800).put(node | {"metadata": node["metadata"] | {"uid": "new"}})
    cluster.free["h100-1"] = 8
    cluster.wait(600)

    assert run.sizes == [8, 16]


def test_a_job_gives_back_only_what_the_other_needs_and_takes_it_again():
    cluster = BusyCluster()
    run = grown(cluster)
    other = cluster.submit("other", 8, steps=SHORT)
    cluster.until(lambda: other.sizes, seconds=180)
    cluster.wait(3600)

    assert (run.sizes, counted(run), counted(other)) == ([8, 32, 24, 32], 0, 0)
    assert other.status.phase == "Succeeded"


def test_growth_that_is_soon_undone_makes_the_job_wait_longer():
    cluster = BusyCluster(2)
    run = cluster.submit("elastic", 8, 16)
    for index in range(12):
        cluster.wait(600).submit(f"brief-{index}", 8, steps=10)

    assert run.sizes == [8, 16, 8]


def test_a_job_that_shrinks_prefers_the_node_that_it_has():
    cluster = BusyCluster(1)
    run = grown(cluster, 1, 6)
    cluster.submit("part", 4)
    cluster.wait(300)

    affinity = pod_of(run.attempts[-1].body)["spec"]["affinity"]["nodeAffinity"]
    (preferred,) = affinity["preferredDuringSchedulingIgnoredDuringExecution"]
    assert (run.sizes, preferred["preference"]["matchExpressions"][0]["values"]) == ([1, 6, 4], ["h100-0"])


def test_a_job_does_not_grow_while_another_tries_to_get_its_node():
    cluster = BusyCluster(1)
    run = cluster.submit("elastic", 2, 8)
    cluster.wait(60).submit("other", 8)
    cluster.wait(1800)

    assert run.resizes == 0


def test_a_burst_of_jobs_does_not_get_the_gpus_that_the_job_keeps():
    def check_that_no_pod_is_pending_while_it_stops(_):
        if run.status.phase == "Restarting":
            assert all(pod["spec"].get("nodeName") or "deletionTimestamp" in pod["metadata"] for pod in trainers())

    def trainers():
        return [pod for attempt in cluster.attempts for pod in attempt.pods]

    cluster = BusyCluster()
    run = grown(cluster)
    others = [cluster.submit(f"sweep-{index}", 8) for index in range(8)]
    cluster.after_reconcile = check_that_no_pod_is_pending_while_it_stops
    cluster.wait(240)

    assert (run.sizes, run.state) == ([8, 32, 8], ("Running", None))
    assert sorted(other.status.phase for other in others) == ["Queued"] * 5 + ["Running"] * 3
    assert not any(map(counted, others))


def test_nothing_shrinks_for_a_job_that_could_not_start_anyway():
    cluster = BusyCluster()
    run = grown(cluster)
    cluster.submit("too-large", 32)
    cluster.submit("elsewhere", 8, pod={"nodeSelector": {"kubernetes.io/hostname": "h100-0"}})
    cluster.wait(1800)

    assert run.sizes == [8, 32]


@pytest.mark.parametrize(("gpus", "shrinking"), [(8, 1), (16, 2), (24, 3)])
def test_no_more_jobs_shrink_than_are_needed(gpus, shrinking):
    cluster = BusyCluster(6)
    runs = [grown(cluster, 8, 16, f"elastic-{index}") for index in range(3)]
    other = cluster.submit("other", gpus)
    cluster.until(lambda: other.sizes, seconds=180)
    cluster.wait(1800)

    assert sorted(run.sizes for run in runs) == [[8, 16]] * (3 - shrinking) + [[8, 16, 8]] * shrinking


def test_a_job_that_is_about_to_end_is_left_alone():
    cluster = BusyCluster(2, poll_seconds=5)
    run = cluster.submit("elastic", 8, 16, steps=1000)
    cluster.until(lambda: run.sizes == [8, 16] and 0 < (run.status.progress.seconds_left or 0) < 100)
    other = cluster.submit("other", 8)
    cluster.until(lambda: other.sizes, seconds=240)

    assert (run.resizes, run.status.phase) == (1, "Succeeded")


def test_a_job_that_waits_for_all_of_its_nodes_lets_them_be_used_and_then_gets_them():
    cluster = BusyCluster()
    run, blocker = cluster.submit("elastic", 8, 16, steps=10**6), cluster.submit("blocker", 8, steps=2000)
    large = cluster.wait(30).submit("large", 24)
    cluster.until(lambda: run.sizes == [8, 16])
    assert large.state == ("Pending", "Unschedulable")

    cluster.until(lambda: blocker.status.phase == "Succeeded")
    cluster.until(lambda: large.sizes, seconds=180)
    cluster.wait(60)
    assert run.sizes == [8, 16, 8]


def test_a_new_job_chooses_the_busy_pool_in_which_it_can_get_room():
    cluster = BusyCluster([*gpu_nodes("A100", 2, allocatable=RDMA), *gpu_nodes("H100", 1)])
    cluster.occupy("h100-0")
    grown(cluster, 8, 16)
    other = cluster.submit("other", 8)
    cluster.until(lambda: other.sizes, seconds=180)

    assert other.status.plan.gpu == "A100"


def test_a_job_that_arrives_during_a_resize_waits_for_it():
    cluster = BusyCluster(2)
    run = cluster.submit("elastic", 8, 16)
    cluster.until(lambda: run.state == ("Restarting", "Resized"))
    others = [cluster.submit(f"other-{index}", 1) for index in range(2)]
    cluster.until(lambda: others[0].state == ("Pending", "WaitingForResize"), seconds=2)
    cluster.wait(300)

    assert (run.sizes[-1], run.state, [other.sizes for other in others]) == (8, ("Running", None), [[1], [1]])


def test_no_job_waits_for_a_resize_where_nodes_are_plenty():
    cluster = BusyCluster(8)
    run = cluster.submit("elastic", 8, 16)
    cluster.until(lambda: run.state == ("Restarting", "Resized"))
    other = cluster.submit("other", 1)
    cluster.wait(300)

    assert (run.sizes, other.sizes) == ([8, 16], [1])
    assert "WaitingForResize" not in [event.reason for event in other.events]


def test_two_jobs_do_not_grow_into_the_same_node():
    cluster = BusyCluster(3)
    runs = [cluster.submit(f"elastic-{index}", 8, 16) for index in range(2)]
    cluster.wait(3600)

    assert sorted((run.sizes, run.resizes) for run in runs) == [([8], 0), ([8, 16], 1)]


@pytest.mark.parametrize("order", [(1, 8), (8, 1)])
def test_a_small_job_and_one_that_needs_the_last_whole_node_grow_in_turn(order):
    def check_that_one_is_resized_at_a_time(_):
        assert sum(run.status.phase == "Restarting" for run in runs) <= 1

    cluster = BusyCluster(6)
    for index in range(3):
        cluster.occupy(f"h100-{index}", 4)
    runs = [cluster.submit(f"on-{gpus}", gpus, 2 * gpus, batch=16 * gpus) for gpus in order]
    cluster.after_reconcile = check_that_one_is_resized_at_a_time
    cluster.wait(600)

    assert [run.sizes for run in runs] == [[gpus, 2 * gpus] for gpus in order]


def test_a_foreign_pod_that_takes_the_room_leaves_the_job_what_is_left():
    cluster = BusyCluster(2)
    run = cluster.submit("elastic", 8, 16)
    cluster.until(lambda: run.state == ("Restarting", "Resized"))
    cluster.occupy("h100-1")
    cluster.wait(120)

    assert (run.sizes, counted(run), run.status.elastic.setbacks) == ([8, 8], 0, 1)


def break_scheduling(cluster):
    cluster.can_schedule = lambda attempt: attempt.plan.nodes == 1


def break_with(reason):
    def break_training(cluster):
        cluster.fails = lambda attempt: failure(reason) if attempt.plan.nodes > 1 else None

    return break_training


@pytest.mark.parametrize("fault", [break_scheduling, break_with(Reason.CRASHED), break_with(Reason.GPU_NOT_FOUND)])
def test_a_larger_plan_that_does_not_work_is_given_up_and_tried_ever_more_seldom(fault):
    cluster = BusyCluster(2, poll_seconds=200)
    fault(cluster)
    run = cluster.submit("elastic", 8, 16, maxRestarts=0)
    cluster.until(lambda: len(run.sizes) == 5, seconds=86_400)

    gaps = [(later - earlier).total_seconds() for (earlier, _), (later, _) in pairwise(run.trained_on)]
    assert (set(run.sizes), counted(run), run.status.avoided_nodes) == ({8}, 0, None)
    assert all(wait < gap < wait + 600 for wait, gap in zip((300, 600, 1200, 2400), gaps, strict=True))


@pytest.mark.parametrize("reason", [Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY])
def test_a_size_that_ran_out_of_memory_is_not_used_again(reason):
    cluster = BusyCluster()
    cluster.fails = lambda attempt: failure(reason) if attempt.plan.gpus == 32 else None
    run = cluster.submit("elastic", 8, 32, steps=10**6, pod={"resources": {"limits": {"memory": "900Gi"}}})
    cluster.wait(7200)

    assert (run.sizes, counted(run), run.status.failure.reason) == ([8, 8, 24], 0, reason)


def test_a_crash_of_a_size_that_has_worked_counts_and_the_job_starts_small_again():
    cluster = BusyCluster(2)
    run = grown(cluster, 8, 16)
    cluster.end(run.attempts[-1], failure(Reason.CRASHED))
    cluster.wait(200)

    assert (run.sizes, run.status.restarts, run.status.plan.extra_gpus) == ([8, 16, 8], 1, None)


def test_a_suspension_in_the_middle_of_a_resize_holds_no_other_job():
    cluster = BusyCluster(2)
    run = cluster.submit("elastic", 8, 16)
    cluster.until(lambda: run.state == ("Restarting", "Resized"))
    run.edit(suspend=True)
    other = cluster.submit("other", 8)
    cluster.until(lambda: other.sizes, seconds=100)
    run.edit(suspend=False, resources={"gpus": 4})
    cluster.wait(900)

    assert (run.sizes, run.status.elastic) == ([8, 4], None)


@pytest.mark.parametrize("quota", ["gpu_quota", "queue_quota"])
def test_a_job_grows_within_its_quota_and_gives_it_back(quota):
    cluster = BusyCluster(**{quota: 24})
    first = cluster.submit("first", 8)
    run = cluster.submit("elastic", 8, 32, steps=10**6)
    cluster.wait(3600)
    assert (run.sizes, run.resizes) == ([8, 16], 1)

    other = cluster.submit("other", 8)
    cluster.wait(300)
    assert (first.sizes, run.sizes, other.sizes, counted(run)) == ([8], [8, 16, 8], [8], 0)
    if quota == "queue_quota":
        assert len(other.attempts) == 1, "a queued job keeps its place in line"
        assert all("startTime" in cluster_job.body["status"] for cluster_job in run.attempts)


def test_a_job_does_not_grow_while_any_workload_waits_in_its_queue():
    cluster = BusyCluster(queue_quota=32)
    cluster.foreign_workloads = 1
    run = cluster.submit("elastic", 8, 32)
    cluster.wait(1800)

    assert run.resizes == 0


def test_a_running_job_searches_for_plans_only_when_something_has_changed():
    cluster = BusyCluster(2, poll_seconds=5)
    runs = [cluster.submit("elastic", 8, 16), cluster.submit("other", 8)]
    cluster.until(lambda: all(run.sizes for run in runs))
    cluster.wait(60)
    with mock.patch.object(planner, "_options", wraps=planner._options) as search:
        cluster.wait(600)

    assert (len(runs[0].status.elastic.sizes), search.call_count) == (2, 0)


@pytest.mark.parametrize("seed", range(3))
def test_in_a_random_crowd_with_operator_restarts_no_job_loses_its_gpus_or_flaps(seed):
    generator = random.Random(seed)
    cluster = BusyCluster(4, poll_seconds=200, gpu_quota=28 if seed % 2 else None)
    restarts = random.Random(seed)

    def sometimes_restart_operator(run):
        if run.status.elastic and run.status.phase != "Running" and restarts.random() < 0.2:
            cluster.restart_operator()

    cluster.after_reconcile = sometimes_restart_operator
    cluster.submit("first", 2, 32, steps=2000)
    cluster.wait(600)
    for index in range(8):
        gpus = generator.choice([1, 2, 4, 8, 8, 16])
        max_gpus = generator.choice([None, 2 * gpus, 32])
        cluster.submit(f"job-{index}", gpus, max_gpus, steps=gpus * generator.randrange(30, 150))
        cluster.wait(generator.choice([0, 0, 300, 900]))
    runs = list(cluster.runs.values())
    cluster.until(lambda: all(run.status.phase == "Succeeded" for run in runs), seconds=86_400)

    assert any(later < earlier for run in runs for earlier, later in pairwise(run.sizes))
    for run in runs:
        resources = run.body["spec"]["resources"]
        assert all(resources["gpus"] <= gpus <= resources.get("maxGpus", resources["gpus"]) for gpus in run.sizes)
        assert (run.status.restarts, run.attempts_left_waiting) == (0, 0)
        for (since, earlier), (until, later) in pairwise(run.trained_on):
            assert later < earlier or (until - since).total_seconds() > 300


@pytest.mark.parametrize(
    ("cluster_options", "options", "words"),
    [
        ({"nodes": 1}, {}, "has no more GPUs"),
        ({}, {"batch": 8}, "larger training.batchSize"),
        ({}, {"steps": 100}, "ends too soon"),
        ({}, {"output": {"uri": "pvc://local/out"}}, "only one node can mount the claim local"),
        ({}, {}, "has had room for 300 s"),
        ({"gpu_quota": 8}, {}, "ResourceQuota"),
        ({"settings": {"timing": {"gracePeriod": 1}}}, {}, "grace period"),
    ],
)
def test_a_job_that_does_not_grow_says_why(cluster_options, options, words):
    cluster = BusyCluster(**{"nodes": 2} | cluster_options)
    cluster.add_claim("local", "ReadWriteOnce")
    run = cluster.submit("elastic", 8, 16, **options)
    cluster.wait(500 if "gpu_quota" in cluster_options else 150)

    assert run.status.message.startswith("Training. ")
    assert words in run.status.message


def test_a_pod_that_no_scheduler_looks_at_holds_up_no_resize():
    cluster = BusyCluster(2)
    run = grown(cluster, 8, 16)
    other = cluster.submit("other", 8)
    cluster.wait(25).submit("misspelled", 1, pod={"schedulerName": "nobody"})
    cluster.until(lambda: other.sizes, seconds=240)

    assert run.resizes == 2


def test_a_job_whose_real_steps_outlast_the_grace_period_does_not_grow():
    cluster = BusyCluster(2)
    with mock.patch.object(Attempt, "step_seconds", 150):
        run = cluster.submit("elastic", 8, 16)
        cluster.wait(1200)

    assert run.resizes == 0
    assert "grace period" in run.status.message


def test_a_job_that_lost_steps_to_a_resize_does_not_grow_again():
    cluster = BusyCluster(2)
    cluster.saves_in_time = False
    run = grown(cluster, 8, 16)
    cluster.submit("other", 8, steps=10)
    cluster.wait(3600)

    assert (run.sizes, counted(run)) == ([8, 16, 8], 0)
    assert "was not saved" in run.status.message


def test_the_checkpoint_of_a_resize_ends_a_row_of_setbacks_and_forgives_old_crashes():
    cluster = BusyCluster(2, poll_seconds=600)
    leave = cluster.occupy("h100-1")
    run = cluster.submit("elastic", 8, 16, steps=10**6)
    cluster.until(lambda: run.sizes)
    cluster.end(run.attempts[-1], failure(Reason.CRASHED))
    cluster.wait(4000)
    assert (run.status.setbacks, run.status.restarts_forgiven) == (1, 0)

    leave()
    cluster.until(lambda: run.sizes[-1] == 16)
    assert (run.status.setbacks, run.status.restarts_forgiven) == (0, 1)


def test_a_job_keeps_its_sampler_and_its_image_at_a_size_that_has_room_for_vllm():
    cluster = BusyCluster(1, settings={"timing": {"gracePeriod": 86_400}}, poll_seconds=3600)
    training = {"objective": "grpo", "maxSteps": 20_000}
    facts = with_data(LLAMA_8B, 512, 128)
    facts = facts.model_copy(update={"data": facts.data.model_copy(update={"longest_prompt": 512})})
    sampling = {"graders": [{"builtin": "math"}], "generation": {"maxNewTokens": 14_000}}
    run = cluster.submit("elastic", 2, 8, facts=facts, lora=None, training=training, **sampling)
    cluster.until(lambda: len(run.sizes) == 2, seconds=86_400)

    small, large = (attempt.plan for attempt in run.attempts)
    assert (large.image, large.sampling.vllm_bytes) == (small.image, None)
    assert large.sampling.why_no_vllm


@pytest.mark.parametrize(("nodes", "sizes"), [(2, [8, 16]), (4, [8, 32, 16])])
def test_a_job_on_a_cordoned_node_shrinks_only_to_a_size_that_leaves_room_without_that_node(nodes, sizes):
    cluster = BusyCluster(nodes)
    run = grown(cluster, 8, 8 * nodes)
    node = cluster.objects["Node", run.attempts[-1].pods[0]["spec"]["nodeName"]]
    node.setdefault("spec", {})["unschedulable"] = True
    cluster.put(node)
    other = cluster.submit("other", 8)
    cluster.wait(600)

    assert (run.sizes, run.state, bool(other.sizes)) == (sizes, ("Running", None), nodes == 4)


def test_a_pod_that_only_lost_its_peer_does_not_hide_that_the_larger_size_ran_out_of_memory():
    cluster = BusyCluster(2)
    run = cluster.submit("elastic", 8, 16)
    cluster.until(lambda: len(run.attempts) == 2 and run.state == ("Running", None))
    first, second = run.attempts[-1].pods
    cluster.exit(first, failure(Reason.PEER_LOST))
    cluster.wait(1).exit(second, failure(Reason.GPU_OUT_OF_MEMORY))
    cluster.wait(1)

    assert (run.status.elastic.out_of_memory_gpus, counted(run)) == (16, 0)
