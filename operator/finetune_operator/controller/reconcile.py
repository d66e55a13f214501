"""Reconciles one job: observe, clean up, decide, create, and write the status once."""

import asyncio
import logging
from dataclasses import replace
from datetime import UTC, datetime

from finetune_api.reasons import Reason
from finetune_api.status import Cause, FineTuneJobStatus
from finetune_operator.cluster.api import (
    CLAIM_TEMPLATES,
    COMPUTE_DOMAINS,
    FINETUNE_JOBS,
    JOBS,
    PODS,
    SERVICES,
    UNAVAILABLE,
    Api,
    ApiError,
)
from finetune_operator.cluster.cache import ClusterCache
from finetune_operator.cluster.events import post_event
from finetune_operator.cluster.quotas import RecentRules
from finetune_operator.cluster.submitter import with_checked_submitter
from finetune_operator.controller import monitoring
from finetune_operator.controller.polling import Poller
from finetune_operator.controller.work_queue import WorkQueue
from finetune_operator.decisions.cleanup import SHORT_GRACE_SECONDS, Cleanup, plan_cleanup
from finetune_operator.decisions.conditions import with_conditions
from finetune_operator.decisions.decide import decide
from finetune_operator.decisions.events import events
from finetune_operator.decisions.launch import as_refused, with_new_attempt
from finetune_operator.decisions.observed import Decision, Observed
from finetune_operator.decisions.resize import depends_on_rules
from finetune_operator.inputs.records import POD_STAGES, Body, Child, JobRecord, controller_uid
from finetune_operator.manifests.pod import missing_annotations

_KINDS = {kind.name: kind for kind in (PODS, JOBS, SERVICES, CLAIM_TEMPLATES, COMPUTE_DOMAINS)}

logger = logging.getLogger(__name__)


class RefusedError(Exception):
    """The API server refused to create an object. It is retried, since quota may free up or the spec be edited."""

    def __init__(self, reason: Reason, message: str) -> None:
        self.cause = Cause(reason=reason, message=message, field="spec.pod")


class Reconciler:
    def __init__(self, api: Api, cache: ClusterCache, queue: WorkQueue, poller: Poller) -> None:
        self._api = api
        self._cache = cache
        self._queue = queue
        self._poller = poller
        self._rules = RecentRules(api)

    async def work(self, leading: asyncio.Event) -> None:
        while True:
            uid = await self._queue.take()
            await leading.wait()
            done = await self._reconcile_safely(uid)
            self._queue.done(uid, retry=not done)

    async def _reconcile_safely(self, uid: str) -> bool:
        job = self._cache.jobs.get(uid)
        if job is None or job.deleting:
            return True
        try:
            with monitoring.RECONCILE_SECONDS.time():
                return await self.reconcile(job)
        except UNAVAILABLE as error:
            # A conflict or a missing object only means that the cache is behind.
            behind = isinstance(error, ApiError) and error.code in (404, 409)
            logger.log(logging.DEBUG if behind else logging.WARNING, "Will retry: %r", error, extra=job.log_fields)
            monitoring.RECONCILE_ERRORS.labels("conflict" if behind else "api").inc()
        except Exception:  # One job must never stop the others.
            logger.exception("Cannot reconcile", extra=job.log_fields)
            monitoring.RECONCILE_ERRORS.labels("internal").inc()
        return False

    async def reconcile(self, job: JobRecord) -> bool:
        """Returns False if the job should be reconciled again after a backoff."""
        observed = self._cache.observe(job, datetime.now(UTC).replace(microsecond=0))
        observed = replace(observed, latest_report=self._poller.latest(job))
        named = await with_checked_submitter(self._api, observed.job, observed.settings.submitter_policy)
        observed = replace(observed, job=named)
        cleanup = plan_cleanup(observed)
        await self._remove(job, cleanup)
        if cleanup.job_expired:
            return True

        rules = self._rules.get(job.namespace)
        decision = decide(replace(observed, rules=rules) if rules else observed)
        if rules is None and (decision.create or depends_on_rules(observed, decision)):
            # Other jobs may take GPUs while the rules are read, so the whole decision is made again.
            decision = decide(replace(observed, rules=await self._rules.read(job.namespace)))
        status = decision.status
        refused = False
        if decision.create:
            try:
                child = await self._launch(job, decision)
                status = with_new_attempt(status, child)
            except RefusedError as refusal:
                status = as_refused(observed, status, refusal.cause)
                refused = True
        self._count_unscheduled_pods(observed, status)
        if status.elastic and (current := self._cache.jobs.get(job.uid)):
            # A job that decides while this status is being written must already see the resize in it.
            self._cache.neighbours.put(replace(current, status=status))
        await self._write(job, with_conditions(status, job, observed.now))
        annotated = await self._annotate_first_pod(observed)

        future = [moment for moment in (*decision.wake_at, *cleanup.wake_at) if moment and moment > observed.now]
        if future:
            delay = (min(future) - datetime.now(UTC)).total_seconds()
            self._queue.add(job.uid, delay + 0.01)  # The margin keeps the timer from firing just before its time.
        return annotated and not refused

    async def _remove(self, job: JobRecord, cleanup: Cleanup) -> None:
        if cleanup.job_expired:
            await self._api.delete(FINETUNE_JOBS, job.namespace, job.name, job.uid)
        for child in cleanup.children:
            if child.stage in POD_STAGES:
                await self._delete_pod(job, child.name, child.uid, None)
            else:
                await self._api.delete(JOBS, job.namespace, child.name, child.uid)
                self._cache.stores[JOBS].drop((job.namespace, child.name), child.uid)
        await asyncio.gather(
            *(self._delete_pod(job, p.name, p.uid, SHORT_GRACE_SECONDS) for p in cleanup.pods_to_kill_early)
        )

    async def _delete_pod(self, job: JobRecord, name: str, uid: str, grace: int | None) -> None:
        pod = await self._api.delete(PODS, job.namespace, name, uid, grace)
        if pod and pod["kind"] == PODS.name:  # The API server may answer with a Status instead.
            self._cache.stores[PODS].put(pod)

    async def _launch(self, job: JobRecord, decision: Decision) -> Child:
        # The GPUs count as taken before the first await, so that a job planned in the meantime does not get them.
        if (plan := decision.status.plan) and decision.create[-1]["kind"] == JOBS.name:
            self._cache.fleet.expect(job.uid, plan, plan.nodes)
        created = [await self._create(job, manifest) for manifest in decision.create]
        child = created[-1]
        self._cache.stores[_KINDS[child["kind"]]].put(child)
        return Child.read(child)

    async def _create(self, job: JobRecord, manifest: Body) -> Body:
        kind, name = _KINDS[manifest["kind"]], manifest["metadata"]["name"]
        try:
            return await self._api.create(kind, manifest)
        except ApiError as error:
            if error.code in (400, 403, 404, 413, 422):
                reason = Reason.INVALID_SPEC if error.code == 422 else Reason.ADMISSION_REFUSED
                raise RefusedError(reason, error.message) from error
            if error.code != 409:
                raise
        existing = await self._api.call("GET", kind.path(job.namespace, name))
        if controller_uid(existing) != job.uid:
            raise RefusedError(Reason.ADMISSION_REFUSED, f"A {kind.name} named {name} exists and is not this job's.")
        return existing

    async def _annotate_first_pod(self, observed: Observed) -> bool:
        """Puts the image digest and the stop request on rank 0's pod. Returns False if that has to be retried."""
        job, attempt = observed.job, observed.job.status.attempt
        if attempt is None or attempt.stage != "train":
            return True
        for pod in observed.pods_of(attempt):
            if pod.index == 0 and pod.alive and (annotations := missing_annotations(job, pod)):
                change = {"metadata": {"uid": pod.uid, "annotations": annotations}}
                try:
                    annotated = await self._api.merge(PODS.path(job.namespace, pod.name), change)
                    self._cache.stores[PODS].put(annotated)
                except UNAVAILABLE as error:
                    logger.warning("Cannot annotate the pod %s: %r", pod.name, error, extra=job.log_fields)
                    return False
        return True

    def _count_unscheduled_pods(self, observed: Observed, status: FineTuneJobStatus) -> None:
        """Tells the planner of the GPUs that the attempt's pods will take once the scheduler has placed them."""
        uid, attempt = observed.job.uid, status.attempt
        unplaced = 0
        if status.plan and attempt and attempt.ended_at is None and uid in self._cache.jobs:
            unplaced = status.plan.nodes - sum(pod.node is not None for pod in observed.pods_of(attempt))
        if status.plan and unplaced > 0:
            self._cache.fleet.expect(uid, status.plan, unplaced)
        else:
            self._cache.fleet.forget(uid)

    async def _write(self, job: JobRecord, status: FineTuneJobStatus) -> None:
        if status == job.status:
            return
        operations: list[Body] = [
            # The write is refused if the job has changed since it was read, so no transition happens twice.
            {"op": "replace", "path": "/metadata/resourceVersion", "value": job.resource_version},
            {"op": "add", "path": "/status", "value": status.to_wire()},
        ]
        stored = await self._api.patch(f"{FINETUNE_JOBS.path(job.namespace, job.name)}/status", operations)
        self._cache.stores[FINETUNE_JOBS].put(stored)
        monitoring.count_transition(job, status)
        for event in events(job.status, status):
            await post_event(self._api, job, event)
