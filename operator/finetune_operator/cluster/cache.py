"""The operator's cache of the cluster. Each change enqueues the jobs that it concerns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from finetune_api import labels
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.cluster.api import (
    CLAIMS,
    CLUSTER_QUEUES,
    COMPUTE_DOMAINS,
    EVENTS,
    FINETUNE_JOBS,
    FLAVORS,
    JOBS,
    LOCAL_QUEUES,
    NODES,
    PODS,
    RESOURCE_CLAIMS,
    RESOURCE_SLICES,
    VOLUMES,
    WORKLOADS,
    ResourceType,
)
from finetune_operator.cluster.chains import Chains
from finetune_operator.cluster.object_store import Key, ObjectStore, key_of
from finetune_operator.decisions.neighbours import Neighbours
from finetune_operator.decisions.observed import Observed
from finetune_operator.inputs.records import (
    CLAIM_NOT_CREATED,
    POD_STAGES,
    Body,
    Child,
    ClaimRecord,
    JobRecord,
    Notice,
    PodRecord,
    controller_uid,
    node_terms,
)
from finetune_operator.inputs.settings import Settings
from finetune_operator.inputs.workloads import waiting_message
from finetune_operator.manifests.volumes import all_claims
from finetune_operator.placement import Fleet
from finetune_operator.placement.queues import Queues

_RETENTION_SECONDS = 600  # How long deleted pods and nodes are remembered.
_RELEVANT_WARNINGS = (
    "FailedCreate",
    "FailedMount",
    "FailedAttachVolume",
    "FailedCreatePodSandBox",
    "FailedPrepareDynamicResources",
    CLAIM_NOT_CREATED,
)
_WARNING_LIFETIME = timedelta(minutes=6)  # A warning that still applies is repeated every five minutes.
_NODE_GRACE_AFTER_OUTAGE = timedelta(seconds=90)
_WAITING_FOR_NODES = (Reason.NO_MATCHING_NODES, Reason.DOES_NOT_FIT, Reason.UNSCHEDULABLE)
_DEBOUNCE_SECONDS = 1.0  # Nodes and pods change in bursts, and each change concerns every waiting job.


class JobKey(NamedTuple):
    """Identifies a FineTuneJob. The namespace keeps a labelled pod elsewhere from counting as one of its own."""

    namespace: str
    uid: str


class ClusterCache:
    def __init__(
        self,
        fleet: Fleet,
        settings: Settings,
        enqueue: Callable[[str, float], None],
        optional_kinds: Sequence[ResourceType] = (),
    ) -> None:
        self.fleet = fleet
        self.jobs: dict[str, JobRecord] = {}
        self.stores = {
            FINETUNE_JOBS: ObjectStore(self._put_job, self._drop_job),
            JOBS: ObjectStore(self._put_child, self._drop_child),
            PODS: ObjectStore(self._put_pod, self._drop_pod),
            NODES: ObjectStore(self._put_node, self._drop_node),
            CLAIMS: ObjectStore(self._put_claim, self._drop_claim),
            VOLUMES: ObjectStore(self._put_volume, self._drop_volume),
            EVENTS: ObjectStore(self._put_warning, lambda key, uid: None),
        }
        optional_stores = {
            RESOURCE_SLICES.name: ObjectStore(self._put_slice, self._drop_slice),
            RESOURCE_CLAIMS.name: ObjectStore(self._put_device_claim, self._drop_device_claim),
            WORKLOADS.name: ObjectStore(self._put_workload, self._drop_workload),
        }
        for kind in (LOCAL_QUEUES, CLUSTER_QUEUES, FLAVORS):
            optional_stores[kind.name] = ObjectStore(self._put_queue, partial(self._drop_queue, kind.name))
        self.stores |= {kind: optional_stores[kind.name] for kind in optional_kinds if kind != COMPUTE_DOMAINS}
        self._has_compute_domains = COMPUTE_DOMAINS in optional_kinds
        self._chains = Chains(lambda uid: enqueue(uid, 0))
        self.neighbours = Neighbours(lambda uid: enqueue(uid, 0))
        self._queues = Queues()
        self._queue_messages: dict[str, str] = {}
        self._child_of_workload: dict[str, str] = {}
        self._settings = settings
        self._enqueue = enqueue
        self._children: dict[JobKey, dict[str, Child]] = {}
        self._pods: dict[JobKey, dict[str, PodRecord]] = {}
        self._job_of_child: dict[str, JobKey] = {}
        self._job_of_pod: dict[str, JobKey] = {}
        self._claims: dict[Key, ClaimRecord] = {}
        self._volume_terms: dict[str, list[Body]] = {}
        self._warnings: dict[Key, tuple[datetime, Notice]] = {}
        self._node_grace_until = datetime.now(UTC)
        self._down_since: dict[str, datetime] = {}
        self._waiting: dict[Reason, set[str]] = {
            reason: set() for reason in (*_WAITING_FOR_NODES, Reason.CLAIM_NOT_FOUND)
        }

    def observe(self, job: JobRecord, now: datetime) -> Observed:
        claims = {}
        for name in all_claims(job.spec) if isinstance(job.spec, FineTuneJobSpec) else ():
            if claim := self._claims.get((job.namespace, name)):
                claims[name] = replace(claim, node_terms=self._volume_terms.get(claim.volume or ""))
        job_key = JobKey(job.namespace, job.uid)
        children, pods = self._children.get(job_key, {}), self._pods.get(job_key, {})
        warnings = {}
        for uid in (*children, *pods):
            if warning := self._warnings.get((job.namespace, uid)):
                at, notice = warning
                # The Event about a refused ResourceClaim does not expire, because its retries back off ever further.
                # The pod's status shows when the claim has been created.
                if now - at < _WARNING_LIFETIME or notice.reason == CLAIM_NOT_CREATED:
                    warnings[uid] = notice
        return Observed(
            job=job,
            now=now,
            fleet=self.fleet,
            settings=self._settings,
            children=list(children.values()),
            pods=list(pods.values()),
            warnings=warnings,
            claims=claims,
            nodes_down_since=self._down_since,
            queues=self._queues,
            queue_messages=self._queue_messages,
            has_compute_domains=self._has_compute_domains,
            jobs_in_namespace=self._chains.jobs_in(job.namespace),
            has_dependents=self._chains.has_dependents(job),
            neighbours=self.neighbours,
            observe=self.observe,
        )

    def pods_of(self, job: JobRecord) -> list[PodRecord]:
        return list(self._pods.get(JobKey(job.namespace, job.uid), {}).values())

    def record_outage(self) -> None:
        """Starts a grace period in which no node counts as down.

        No kubelet can report while the API server is down, so healthy nodes may be NotReady just afterwards.
        """
        self._node_grace_until = datetime.now(UTC) + _NODE_GRACE_AFTER_OUTAGE

    def prune(self) -> None:
        """Frees the records of objects that were deleted long ago."""
        for kind, store in self.stores.items():
            for uid in store.forget_dropped(_RETENTION_SECONDS):
                if kind == PODS and (job_key := self._job_of_pod.pop(uid, None)):
                    del self._pods[job_key][uid]
        self._pods = {job_key: pods for job_key, pods in self._pods.items() if pods}
        self._children = {job_key: children for job_key, children in self._children.items() if children}
        long_ago = datetime.now(UTC) - timedelta(seconds=_RETENTION_SECONDS)
        self._warnings = {
            key: warning
            for key, warning in self._warnings.items()
            if warning[0] > long_ago or key[1] in self._job_of_pod
        }
        for name, since in list(self._down_since.items()):
            if name not in self.fleet.nodes and since < long_ago:
                del self._down_since[name]

    def _enqueue_waiting(self, *reasons: Reason) -> None:
        for reason in reasons:
            for uid in self._waiting[reason]:
                self._enqueue(uid, _DEBOUNCE_SECONDS)

    def _put_job(self, body: Body) -> None:
        job = JobRecord.read(body).with_defaults(self._settings.defaults_in(body["metadata"]["namespace"]))
        self.jobs[job.uid] = job
        self._chains.put(job)
        self.neighbours.put(job)
        for reason, waiting in self._waiting.items():
            if job.status.reason == reason:
                waiting.add(job.uid)
            else:
                waiting.discard(job.uid)
        self._enqueue(job.uid, 0)

    def _drop_job(self, key: Key, uid: str) -> None:
        if job := self.jobs.pop(uid, None):
            self._chains.drop(job)
        self.fleet.forget(uid)
        self.neighbours.drop(uid)
        for waiting in self._waiting.values():
            waiting.discard(uid)
        self._enqueue(uid, 0)

    def _put_child(self, body: Body) -> None:
        if (owner := controller_uid(body)) is None:
            self._drop_child(key_of(body), body["metadata"]["uid"])
            return
        child = Child.read(body)
        job_key = JobKey(body["metadata"]["namespace"], owner)
        self._job_of_child[child.uid] = job_key
        children = self._children.setdefault(job_key, {})
        if children.get(child.uid) != child:
            children[child.uid] = child
            self._enqueue(owner, 0)

    def _drop_child(self, key: Key, uid: str) -> None:
        if job_key := self._job_of_child.pop(uid, None):
            del self._children[job_key][uid]
            self._enqueue(job_key.uid, 0)

    def _put_pod(self, body: Body) -> None:
        pods_with_gpus = len(self.fleet.pod_uids)
        self.fleet.put_pod(body)
        if len(self.fleet.pod_uids) < pods_with_gpus:
            self._enqueue_waiting(Reason.UNSCHEDULABLE)
        pod_labels = body["metadata"].get("labels", {})
        if labels.JOB_UID not in pod_labels:
            return
        pod = PodRecord.read(body)
        labelled_job = JobKey(body["metadata"]["namespace"], pod_labels[labels.JOB_UID])
        job_key = self._job_of_pod.setdefault(pod.uid, labelled_job)
        pods = self._pods.setdefault(job_key, {})
        known = pods.get(pod.uid)
        if known and known.deleted_at:  # A repeated delete moves the pod's deletionTimestamp, so the first is kept.
            pod = replace(pod, deleted_at=known.deleted_at)
        if pod != known:
            pods[pod.uid] = pod
            self._enqueue(job_key.uid, 0)
        if pod_labels.get(labels.STAGE) in POD_STAGES:
            self._put_child(body)

    def _drop_pod(self, key: Key, uid: str) -> None:
        if uid in self.fleet.pod_uids:
            self.fleet.drop_pod(uid)
            self._enqueue_waiting(Reason.UNSCHEDULABLE)
        if job_key := self._job_of_pod.get(uid):
            self._pods[job_key][uid] = replace(self._pods[job_key][uid], gone=True)
            self._enqueue(job_key.uid, 0)
        self._drop_child(key, uid)

    def _put_node(self, body: Body) -> None:
        name = body["metadata"]["name"]
        if self.fleet.put_node(body):
            self._node_changed(name, ready=self.fleet.nodes[name].ready)

    def _drop_node(self, key: Key, uid: str) -> None:
        self.fleet.drop_node(key[1])
        self._node_changed(key[1], ready=False)

    def _node_changed(self, name: str, *, ready: bool) -> None:
        self._enqueue_waiting(*_WAITING_FOR_NODES)
        if ready:
            self._down_since.pop(name, None)
        elif name not in self._down_since:
            self._down_since[name] = max(datetime.now(UTC), self._node_grace_until).replace(microsecond=0)
            for (_, uid), pods in self._pods.items():
                if any(pod.node == name for pod in pods.values()):
                    self._enqueue(uid, 0)

    def _put_warning(self, body: Body) -> None:
        """Records a warning Event.

        Only Events say why a Job gets no pods, or why a container is still being created.
        """
        if body.get("reason") not in _RELEVANT_WARNINGS or not body.get("lastTimestamp"):
            return
        subject = body["involvedObject"].get("uid", "")
        at = datetime.fromisoformat(body["lastTimestamp"])
        key = body["metadata"]["namespace"], subject
        if key not in self._warnings or self._warnings[key][0] <= at:
            self._warnings[key] = at, Notice(body["reason"], body.get("message", ""))
            if job_key := self._job_of_child.get(subject) or self._job_of_pod.get(subject):
                self._enqueue(job_key.uid, 0)

    def _put_claim(self, body: Body) -> None:
        if "deletionTimestamp" in body["metadata"]:  # No new pod can mount it.
            self._claims.pop(key_of(body), None)
        elif (claim := ClaimRecord.read(body)) != self._claims.get(key_of(body)):
            self._claims[key_of(body)] = claim
            self._enqueue_waiting(Reason.CLAIM_NOT_FOUND, Reason.NO_MATCHING_NODES)

    def _drop_claim(self, key: Key, uid: str) -> None:
        self._claims.pop(key, None)

    def _put_volume(self, body: Body) -> None:
        if terms := node_terms(body):
            self._volume_terms[body["metadata"]["name"]] = terms

    def _drop_volume(self, key: Key, uid: str) -> None:
        self._volume_terms.pop(key[1], None)

    def _put_slice(self, body: Body) -> None:
        if self.fleet.put_slice(body):
            self._enqueue_waiting(*_WAITING_FOR_NODES)

    def _drop_slice(self, key: Key, uid: str) -> None:
        if self.fleet.drop_slice(key[1]):
            self._enqueue_waiting(*_WAITING_FOR_NODES)

    def _put_device_claim(self, body: Body) -> None:
        if self.fleet.put_device_claim(body["metadata"]["uid"], body):
            self._enqueue_waiting(Reason.UNSCHEDULABLE)

    def _drop_device_claim(self, key: Key, uid: str) -> None:
        if self.fleet.drop_device_claim(uid):
            self._enqueue_waiting(Reason.UNSCHEDULABLE)

    def _put_queue(self, body: Body) -> None:
        self._queues.put(body)
        self._enqueue_waiting(Reason.NO_MATCHING_NODES)

    def _drop_queue(self, kind: str, key: Key, uid: str) -> None:
        self._queues.drop(kind, *key)
        self._enqueue_waiting(Reason.NO_MATCHING_NODES)

    def _put_workload(self, body: Body) -> None:
        if child := controller_uid(body):
            self._child_of_workload[body["metadata"]["uid"]] = child
            self._set_queue_message(child, waiting_message(body))

    def _drop_workload(self, key: Key, uid: str) -> None:
        if child := self._child_of_workload.pop(uid, None):
            self._set_queue_message(child, None)

    def _set_queue_message(self, child: str, message: str | None) -> None:
        before = self._queue_messages.pop(child, None)
        if message:
            self._queue_messages[child] = message
        if message != before and (job_key := self._job_of_child.get(child)):
            self._enqueue(job_key.uid, 0)
