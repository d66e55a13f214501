"""The operator's logs, probes and Prometheus metrics."""

import asyncio
import collections
import logging
from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Gauge, Histogram, generate_latest
from pythonjsonlogger.json import JsonFormatter

from finetune_api.status import FineTuneJobStatus, Phase
from finetune_operator.cluster.cache import ClusterCache
from finetune_operator.controller.work_queue import WorkQueue
from finetune_operator.inputs.records import JobRecord

RECONCILE_SECONDS = Histogram("finetune_operator_reconcile_seconds", "Time to reconcile one job")
RECONCILE_ERRORS = Counter("finetune_operator_reconcile_errors", "Reconciles that must be repeated", ["kind"])
_ATTEMPTS_ENDED = Counter("finetune_operator_attempts_ended", "Attempts that ended, by cause", ["stage", "reason"])
_GPU_HOURS = Counter("finetune_operator_gpu_hours", "GPU-hours that trainer pods have run", ["namespace", "gpu"])
_JOBS = Gauge("finetune_operator_jobs", "Jobs in each phase", ["phase"])
_GPUS = Gauge("finetune_operator_gpus", "GPUs of running jobs", ["gpu"])
_QUEUE_DEPTH = Gauge("finetune_operator_queue_depth", "Jobs that wait to be reconciled")
_LEADER = Gauge("finetune_operator_leader", "1 on the replica that holds the Lease")


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp=True))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.getLogger("kopf").setLevel(logging.WARNING)  # It reports every handled event.


def count_transition(job: JobRecord, new: FineTuneJobStatus) -> None:
    old = job.status
    plan = old.plan or new.plan
    if plan and new.gpu_hours is not None:
        _GPU_HOURS.labels(job.namespace, plan.gpu or "unknown").inc(max(0, new.gpu_hours - (old.gpu_hours or 0)))
    had_ended = old.attempt and old.attempt.ended_at
    if new.attempt and new.attempt.ended_at and not had_ended:
        reason = new.attempt.cause.reason if new.attempt.cause else "Done"
        _ATTEMPTS_ENDED.labels(new.attempt.stage, reason).inc()


def _measure(cache: ClusterCache, queue: WorkQueue, *, leading: bool) -> None:
    """Updates the gauges. Only the leader counts jobs, so that a sum over replicas is right."""
    statuses = [job.status for job in cache.jobs.values()] if leading else []
    phases = collections.Counter(status.phase for status in statuses)
    for phase in Phase:
        _JOBS.labels(phase).set(phases[phase])
    _GPUS.clear()
    for status in statuses:
        if status.phase == Phase.RUNNING and status.plan and status.plan.gpus:
            _GPUS.labels(status.plan.gpu or "unknown").inc(status.plan.ranks)
    _QUEUE_DEPTH.set(len(queue) if leading else 0)
    _LEADER.set(leading)


async def serve(
    port: int, cache: ClusterCache, queue: WorkQueue, leading: asyncio.Event, ready: Callable[[], bool]
) -> None:
    """Serves /healthz, /readyz and /metrics.

    The process ends when any of its tasks does, so /healthz only has to show that the event loop runs.
    """

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready() else web.Response(status=503, text="filling the caches")

    async def metrics(_: web.Request) -> web.Response:
        _measure(cache, queue, leading=leading.is_set())
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    application = web.Application()
    application.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        await asyncio.Future()
    finally:
        await runner.cleanup()
