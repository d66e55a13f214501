"""The input and the output of a decision."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from finetune_api.progress import Progress
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Attempt, FineTuneJobStatus
from finetune_operator.decisions.neighbours import Neighbours
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.records import KUEUE_QUEUE, Body, Child, ClaimRecord, JobRecord, Notice, PodRecord
from finetune_operator.inputs.settings import Settings
from finetune_operator.placement import Fleet
from finetune_operator.placement.queues import Queue, Queues


@dataclass(frozen=True)
class Observed:
    """One job, and everything in the cluster that concerns it, at one moment."""

    job: JobRecord
    now: datetime
    fleet: Fleet
    settings: Settings
    children: Sequence[Child] = ()
    pods: Sequence[PodRecord] = ()
    claims: Mapping[str, ClaimRecord] = field(default_factory=dict)
    nodes_down_since: Mapping[str, datetime] = field(default_factory=dict)
    latest_report: Progress | None = None
    """The latest progress that was polled from the current attempt's rank 0."""
    warnings: Mapping[str, Notice] = field(default_factory=dict)
    """The latest warning Event about each child or pod, by UID."""
    queues: Queues = field(default_factory=Queues)
    queue_messages: Mapping[str, str] = field(default_factory=dict)
    """Why Kueue keeps each Job suspended, by the Job's UID."""
    has_compute_domains: bool = False
    jobs_in_namespace: Mapping[str, JobRecord] = field(default_factory=dict)
    """The jobs in this job's namespace, by name."""
    has_dependents: bool = False
    """Whether another job names this one through job://name and has not resolved its output yet."""
    rules: NamespaceRules = field(default_factory=NamespaceRules)
    """The namespace's quotas and LimitRanges. They are read only when an attempt is about to be created or resized."""
    neighbours: Neighbours = field(default_factory=Neighbours)
    observe: Callable[[JobRecord, datetime], "Observed"] | None = None

    def about(self, job: JobRecord) -> "Observed":
        """Returns what is observed of one of the neighbours at the same moment, without its report and its rules."""
        assert self.observe
        return self.observe(job, self.now)

    @property
    def spec(self) -> FineTuneJobSpec:
        assert isinstance(self.job.spec, FineTuneJobSpec), "a job with an invalid spec fails before anything reads it"
        return self.job.spec

    @property
    def queue(self) -> Queue | None:
        return self.queues.find(self.job.namespace, self.job.queue_labels.get(KUEUE_QUEUE))

    def child_of(self, attempt: Attempt) -> Child | None:
        return next((child for child in self.children if child.uid == attempt.uid), None)

    def pods_of(self, attempt: Attempt) -> list[PodRecord]:
        """Returns the pods by index. If Kueue has suspended and resumed the Job, only its new pods are returned."""
        pods = [pod for pod in self.pods if pod.attempt_uid == attempt.uid]
        child = self.child_of(attempt)
        if child and child.queued and child.started_at:
            pods = [pod for pod in pods if pod.deleted_at is None or pod.deleted_at > child.started_at]
        return sorted(pods, key=lambda pod: (pod.index, pod.deleted_at is not None))

    def active_pods(self, attempt: Attempt) -> list[PodRecord]:
        """Returns the attempt's pods, except those that may be terminating only because Kueue suspended their Job.

        The watch can deliver their deletion before the Job's suspension. If they were deleted for another reason, the
        Job fails, and they are returned again.
        """
        child, pods = self.child_of(attempt), self.pods_of(attempt)
        if child is None or not child.is_live_in_kueue:
            return pods
        if child.suspended:
            return []
        return [pod for pod in pods if not pod.leaving or pod.disruption or (pod.alive and self.is_lost(pod))]

    def lost_at(self, pod: PodRecord) -> datetime | None:
        """Returns when the pod's node will count as lost if it stays down, or None if the node is up."""
        since = self.nodes_down_since.get(pod.node or "")
        return after(since, self.settings.timing.node_loss) if since else None

    def is_lost(self, pod: PodRecord) -> bool:
        lost_at = self.lost_at(pod)
        return lost_at is not None and lost_at <= self.now

    def live_pods(self, attempt: Attempt) -> list[PodRecord]:
        """Returns the pods that have not ended, except those on a lost node, which may never report their end."""
        return [pod for pod in self.pods_of(attempt) if pod.alive and not self.is_lost(pod)]

    def jitter(self, attempt: Attempt) -> float:
        """Returns a pseudo-random number from 0 to 1 for this attempt, which is the same after an operator restart."""
        return hashlib.sha256(f"{self.job.uid}/{attempt.number}".encode()).digest()[0] / 255


@dataclass(frozen=True)
class Decision:
    status: FineTuneJobStatus
    create: Sequence[Body] = ()
    """The objects to create, in order. The last is the new attempt's pod or Job."""
    wake_at: Sequence[datetime | None] = ()
    """Moments at which to decide again even if nothing changes."""


def after(moment: datetime, seconds: float) -> datetime:
    return moment + timedelta(seconds=round(seconds))
