"""Many jobs on one simulated cluster, decided by the operator's own cache and decisions.

This file plays the Job controller, the scheduler, the kubelets, the trainers, a ResourceQuota and Kueue. Like the real
scheduler, it gives a free GPU to the oldest pending pod at once, and spreads pods over the emptiest nodes.
"""

import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import timedelta

from finetune_api.labels import ATTEMPT, JOB_UID, POD_INDEX
from finetune_api.outcome import Outcome
from finetune_api.progress import CheckpointReport, Progress, StepProgress
from finetune_operator.decisions.cleanup import plan_cleanup
from finetune_operator.decisions.conditions import with_conditions
from finetune_operator.decisions.decide import decide
from finetune_operator.decisions.events import events
from finetune_operator.decisions.launch import with_new_attempt
from finetune_operator.decisions.resize import depends_on_rules
from finetune_operator.inputs.namespace_rules import NamespaceRules, Quota
from finetune_operator.inputs.records import Child
from support.kueue import QUEUE_LABEL, flavor, queue
from support.placement import LLAMA_8B, gpu_nodes, gpu_pod, reachable, with_data
from support.world import World

GPU = "nvidia.com/gpu"
RDMA = {"rdma/ib": 8}
FACTS = with_data(LLAMA_8B, 4096, 2048)
POD_START_SECONDS, LOADING_SECONDS = 20, 60
SPEED_PER_DOUBLING = 0.93
"""Each doubling of the GPUs is this much slower than the planner thinks, so that its estimate is not also the truth."""


@dataclass(eq=False)
class Attempt:
    """One Job, with its pods and what its trainers are doing."""

    run: "Run"
    body: dict
    plan: object
    nodes: set
    pods: list = field(default_factory=list)
    stepping_since: object = None
    first_step: int = 0
    is_over: bool = False
    warned_at: object = None
    was_unschedulable: bool = False

    @property
    def step_seconds(self):
        estimate = self.plan.estimate.seconds / self.run.steps
        return estimate / SPEED_PER_DOUBLING ** math.log2(self.plan.gpus)

    def step_at(self, now):
        if self.stepping_since is None:
            return self.first_step
        return min(
            self.run.steps, self.first_step + int((now - self.stepping_since).total_seconds() / self.step_seconds)
        )


@dataclass(eq=False)
class Run:
    """One FineTuneJob, and its history."""

    cluster: "BusyCluster"
    body: dict
    facts: object
    steps: int
    submitted_at: object
    saved_step: int = 0
    report: object = None
    attempts: list = field(default_factory=list)
    trained_on: list = field(default_factory=list)
    """When each attempt took its first step, and on how many GPUs."""
    events: list = field(default_factory=list)
    wake_at: object = None

    @property
    def uid(self):
        return self.body["metadata"]["uid"]

    @property
    def status(self):
        return self.cluster.cache.jobs[self.uid].status

    @property
    def state(self):
        return self.status.phase, self.status.reason

    @property
    def sizes(self):
        return [gpus for _, gpus in self.trained_on]

    @property
    def resizes(self):
        return self.status.elastic.resizes if self.status.elastic else 0

    @property
    def attempts_left_waiting(self):
        """How many attempts after the job's first step had a pod that could not be scheduled at once."""
        first = next(index for index, attempt in enumerate(self.attempts) if attempt.stepping_since)
        return sum(attempt.was_unschedulable for attempt in self.attempts[first + 1 :])

    def edit(self, **spec):
        self.body["spec"] |= spec
        self.body["metadata"]["generation"] += 1
        self.cluster.put(self.body)


class BusyCluster(World):
    def __init__(self, nodes=4, *, settings=None, gpu_quota=None, queue_quota=None, poll_seconds=60):
        nodes = gpu_nodes("H100", nodes, allocatable=RDMA) if isinstance(nodes, int) else nodes
        super().__init__(nodes=nodes, settings=settings)
        self.remove(self.job)
        self.free = Counter({raw["metadata"]["name"]: int(raw["status"]["allocatable"][GPU]) for raw in nodes})
        self.runs, self.attempts, self.idle_gpu_seconds = {}, [], 0
        self.gpu_quota, self.queue_quota, self.poll_seconds = gpu_quota, queue_quota, poll_seconds
        self.fails = lambda attempt: None
        """Returns the outcome with which an attempt fails before its first step, if it does."""
        self.can_schedule = lambda attempt: True
        self.saves_in_time = True
        self.after_reconcile = lambda run: None
        self.foreign_workloads = 0
        self._pending, self._timers, self._order = [], [], itertools.count()
        self._attempt_of = {}
        if queue_quota:
            self.put(flavor("gpus"))
            self._cluster_queue, _ = map(self.put, queue({"gpus": queue_quota}, also=RDMA))

    def submit(self, name, gpus, max_gpus=None, *, steps=20_000, batch=128, facts=FACTS, **spec):
        resources = {"gpus": gpus} | ({"maxGpus": max_gpus} if max_gpus else {}) | spec.pop("resources", {})
        sections = {"lora": {}, "training": {"maxSteps": steps, "batchSize": batch}, "resources": resources}
        labels = {QUEUE_LABEL: "team"} if self.queue_quota else {}
        metadata = {"namespace": "ml", "name": name, "generation": 1, "labels": labels}
        body = self.put({"kind": "FineTuneJob", "metadata": metadata, "spec": self.job["spec"] | sections | spec})
        run = self.runs[body["metadata"]["uid"]] = Run(self, body, facts, steps, self.now)
        return run

    def occupy(self, node, gpus=8):
        """A pod that is not ours takes GPUs. Returns the function that removes it."""
        assert self.free[node] >= gpus
        pod = gpu_pod(f"foreign-{next(self._order)}", node, gpus)
        pod["metadata"] |= {"namespace": "other", "name": pod["metadata"]["uid"]}
        pod = self.put(pod | {"kind": "Pod"})
        self.free[node] -= gpus

        def leave():
            self.free[node] += gpus
            self.remove(pod)

        return leave

    def restart_operator(self):
        super().restart_operator()
        for run in getattr(self, "runs", {}).values():
            run.report = run.wake_at = None

    def later(self, seconds, action, *arguments):
        moment = self.now + timedelta(seconds=math.ceil(seconds))
        heapq.heappush(self._timers, (moment, next(self._order), action, arguments))

    def wait(self, seconds, until=lambda: False):
        end = self.now + timedelta(seconds=seconds)
        self.settle()
        while self._timers and self._timers[0][0] <= end and not until():
            moment, _, action, arguments = heapq.heappop(self._timers)
            self._advance(moment)
            action(*arguments)
            self.settle()
        if not until():
            self._advance(end)
        return self

    def until(self, holds, seconds=7200):
        self.wait(seconds, holds)
        assert holds(), [(run.state, run.status.message) for run in self.runs.values()]

    def _advance(self, moment):
        self.idle_gpu_seconds += self.free.total() * (moment - self.now).total_seconds()
        self.now = moment

    def settle(self):
        for _ in range(200):
            self._admit()
            self._schedule()
            if not self.woken:
                return self
            woken, self.woken = set(self.woken), []
            # The cache wakes jobs in the order of a set, which would differ from one process to the next.
            for uid in filter(woken.__contains__, self.runs):
                self._reconcile(self.runs[uid])
                self._schedule()
                self.after_reconcile(self.runs[uid])
        raise AssertionError("the cluster never comes to rest")

    def _reconcile(self, run):
        """Does what the reconciler does."""
        observed = self.cache.observe(self.cache.jobs[run.uid], self.now)
        observed = replace(observed, latest_report=run.report)
        cleanup = plan_cleanup(observed)
        for child in cleanup.children:
            self._delete_child(self.objects["Job" if child.stage == "train" else "Pod", child.name])
        decision = decide(observed)
        if decision.create or depends_on_rules(observed, decision):
            decision = decide(replace(observed, rules=self._rules()))
        status = decision.status
        if decision.create:
            status = with_new_attempt(status, self._create_child(run, decision.create[-1]))
        self.cache.fleet.forget(run.uid)
        if status.plan and status.attempt and status.attempt.ended_at is None:
            placed = sum(pod.node is not None for pod in observed.pods_of(status.attempt))
            self.cache.fleet.expect(run.uid, status.plan, status.plan.nodes - placed)
        status = with_conditions(status, observed.job, self.now)
        if status != observed.job.status:
            run.events += events(observed.job.status, status)
            run.body["status"] = status.to_wire()
            self.put(run.body)
        moments = [moment for moment in (*decision.wake_at, *cleanup.wake_at) if moment and moment > self.now]
        if moments and not (run.wake_at and self.now < run.wake_at <= min(moments)):
            run.wake_at = min(moments)
            self.later((run.wake_at - self.now).total_seconds(), self._wake, run)

    def _wake(self, run):
        if run.wake_at == self.now:
            self.woken.append(run.uid)

    def _rules(self):
        if self.gpu_quota is None:
            return NamespaceRules()
        return NamespaceRules(
            (Quota("team", {f"requests.{GPU}": self.gpu_quota}, {f"requests.{GPU}": self._used()}, []),)
        )

    def _used(self):
        return sum(len(attempt.pods) * attempt.plan.processes_per_node for attempt in self.attempts)

    def _create_child(self, run, body):
        child = Child.read(self.put(body))
        if child.stage == "prepare":
            self.later(1, lambda: self.exit(body, Outcome(result="prepared", facts=run.facts), code=0))
        else:
            attempt = Attempt(run, body, child.plan, reachable(child.plan, self.all("Node")), first_step=run.saved_step)
            run.attempts.append(attempt)
            run.report = None
            self.attempts.append(attempt)
            self._attempt_of[child.uid] = attempt
        return child

    def _delete_child(self, body):
        self.remove(body)
        attempt = self._attempt_of.get(body["metadata"]["uid"])
        if attempt is None or attempt.is_over:
            return
        attempt.is_over = True
        step = attempt.step_at(self.now)
        for pod in attempt.pods:
            self.delete(pod)
        if attempt.stepping_since is None:
            self.later(1, self.end, attempt, Outcome(result="interrupted"))
        elif not self.saves_in_time:
            self.later(attempt.plan.pod.grace_seconds, self.end, attempt, Outcome(result="interrupted"))
        else:
            attempt.run.saved_step = step
            saved = self._progress(attempt).model_copy(update={"checkpoint": CheckpointReport(step=step, path="c")})
            self.later(attempt.plan.stop_seconds, self.end, attempt, Outcome(result="interrupted", progress=saved))
        self._pending = [entry for entry in self._pending if entry[0] is not attempt]

    def end(self, attempt, outcome):
        attempt.is_over = True
        self.attempts.remove(attempt)
        for pod in attempt.pods:
            if node := pod["spec"].get("nodeName"):
                pod["status"]["phase"] = "Succeeded" if outcome.result == "exported" else "Failed"
                self.exit(pod, outcome, code=int(outcome.result != "exported"))
                self.free[node] += attempt.plan.processes_per_node
            if "deletionTimestamp" in pod["metadata"]:
                self.remove(pod)

    def _admit(self):
        """Admits Jobs in the order of their creation as Kueue does, and creates the pods that the quota allows."""
        if self.queue_quota:
            waiting = [one for one in self.attempts if one.body["spec"]["suspend"] and not one.is_over]
            reserved = sum(one.plan.gpus for one in self.attempts if not one.body["spec"]["suspend"])
            for attempt in list(waiting):
                if reserved + attempt.plan.gpus <= self.queue_quota:
                    reserved += attempt.plan.gpus
                    waiting.remove(attempt)
                    attempt.body["spec"]["suspend"] = False
                    attempt.body["status"] = {"startTime": self.now.isoformat()}
                    self.put(attempt.body)
            usage = [{"name": "gpus", "resources": [{"name": GPU, "total": str(reserved)}]}]
            status = {"pendingWorkloads": len(waiting) + self.foreign_workloads, "flavorsReservation": usage}
            if status != self._cluster_queue.get("status"):
                self._cluster_queue["status"] = status
                self.put(self._cluster_queue)
        for attempt in self.attempts:
            while len(attempt.pods) < attempt.plan.nodes and not (attempt.is_over or attempt.body["spec"]["suspend"]):
                if self.gpu_quota is not None and self._used() + attempt.plan.processes_per_node > self.gpu_quota:
                    if attempt.warned_at is None or self.now >= attempt.warned_at + timedelta(minutes=5):
                        attempt.warned_at = self.now
                        self.warn(attempt.body, "FailedCreate", "exceeded quota: team")
                    break
                self._add_pod(attempt)

    def _add_pod(self, attempt):
        job, index = attempt.body, len(attempt.pods)
        template = job["spec"]["template"]
        metadata = {
            "namespace": "ml",
            "name": f"{job['metadata']['name']}-{index}",
            "labels": {key: template["metadata"]["labels"][key] for key in (JOB_UID, ATTEMPT)},
            "annotations": template["metadata"]["annotations"] | {POD_INDEX: str(index)},
            "ownerReferences": [{"uid": job["metadata"]["uid"], "controller": True}],
        }
        pod = self.put({"kind": "Pod", "metadata": metadata, "spec": dict(template["spec"]), "status": {}})
        attempt.pods.append(pod)
        self._pending.append((attempt, pod))

    def _schedule(self):
        for attempt, pod in list(self._pending):
            if "schedulerName" in pod["spec"]:  # This cluster has only the default scheduler.
                continue
            gpus, taken = attempt.plan.processes_per_node, {peer["spec"].get("nodeName") for peer in attempt.pods}
            nodes = [node for node in self.free if self.free[node] >= gpus and node in attempt.nodes - taken]
            nodes = [node for node in nodes if not self.objects["Node", node].get("spec", {}).get("unschedulable")]
            if not (nodes and self.can_schedule(attempt)):
                attempt.was_unschedulable = True
                if not pod["status"]:
                    self.condition(pod, "PodScheduled", "False", "Unschedulable", f"Insufficient {GPU}.")
                continue
            preferred = attempt.plan.pod.preferred_hostnames or ()
            node = pod["spec"]["nodeName"] = max(nodes, key=lambda name: (name in preferred, self.free[name]))
            self.free[node] -= gpus
            self._pending = [entry for entry in self._pending if entry[1] is not pod]
            self.condition(pod, "PodScheduled", "True")
            self.later(POD_START_SECONDS, self._start, attempt, pod)

    def _start(self, attempt, pod):
        if attempt.is_over:
            return
        self.container(pod, running={})
        if sum("containerStatuses" in peer["status"] for peer in attempt.pods) == attempt.plan.nodes:
            self.later(LOADING_SECONDS, self._train, attempt)

    def _train(self, attempt):
        if attempt.is_over:
            return
        if outcome := self.fails(attempt):
            self.end(attempt, outcome)
            return
        attempt.stepping_since = self.now
        attempt.run.trained_on.append((self.now, attempt.plan.gpus))
        self.later((attempt.run.steps - attempt.first_step) * attempt.step_seconds, self._export, attempt)
        self.later(5, self._poll, attempt)

    def _export(self, attempt):
        if not attempt.is_over:
            self.end(attempt, Outcome(result="exported", progress=self._progress(attempt)))

    def _progress(self, attempt):
        step, steps = attempt.step_at(self.now), attempt.run.steps
        left = round((steps - step) * attempt.step_seconds) if step > attempt.first_step else None
        progress = StepProgress(step=step, total_steps=steps, seconds_left=left)
        return Progress(progress=progress, resumed_from_step=attempt.first_step or None)

    def _poll(self, attempt):
        if not attempt.is_over:
            attempt.run.report = self._progress(attempt)
            self.woken.append(attempt.run.uid)
            if "maxGpus" in attempt.run.body["spec"]["resources"]:  # Nothing depends on the other jobs' progress.
                self.later(self.poll_seconds, self._poll, attempt)
