"""A job's log: from its pods while they exist, and otherwise from its output."""

import logging
import re
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from finetune_api import labels
from finetune_api.errors import ClusterError, JobError
from finetune_api.reasons import Reason
from finetune_api.status import Phase
from finetune_client.cluster import POLL_SECONDS, ClusterClient, Object
from finetune_client.files.access import FileAccess
from finetune_client.files.copying import Place, require_inside, symlink_boundary
from finetune_client.job import Job
from finetune_trainer.output.log_files import LOGS_FOLDER, log_parts

logger = logging.getLogger(__name__)


def log_chunks(
    cluster: ClusterClient, name: str, *, follow: bool, rank: int | None, tail: int | None
) -> Generator[bytes, None, None]:
    """Yields the log of the pod of `rank`. By default that is the failed pod, rank 0's pod or the prepare pod."""
    shown: set[str] = set()
    announced_state = None
    while True:
        job = Job(cluster.get_job(name))
        pod = _choose_pod(cluster, job, rank)
        if pod and pod not in shown:
            yield from _pod_log(cluster, pod, follow=follow, tail=None if shown else tail)
            shown.add(pod)
            if follow:
                continue
        if not follow or job.has_ended or _is_suspended(job):
            break
        if not shown and (state := _state(job)) != announced_state:
            logger.info("Waiting for a pod. The job is %s", state)
            announced_state = state
        time.sleep(POLL_SECONDS)
    if not shown:
        lines = split_lines(_stored_log(cluster, job, rank))
        yield from (line + b"\n" for line in (lines if tail is None else deque(lines, maxlen=tail)))


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
    if rest:
        yield rest


def _stored_log(cluster: ClusterClient, job: Job, rank: int | None) -> Iterator[bytes]:
    """Yields the logs that the output holds for the node of `rank`, or else the failed node, from every attempt."""
    attempt, parts = job.status.attempt, []
    with FileAccess(lambda: cluster) as access:
        if attempt and attempt.stage == "train":
            address = f"job://{job.name}/{LOGS_FOLDER}"
            folder, path = access.locate(address)
            entries = {entry.name: entry for entry in folder.children(path)} if folder.entry(path) else {}
            # A node that was lost early may have kept no log.
            nodes = (_failed_node(job), 0) if rank is None else (_node_of(rank, job),)
            parts = next(filter(None, (log_parts(entries, node) for node in nodes)), [])
            logs = Place(folder, path, address)
            boundary = symlink_boundary(logs)
            for part in parts:
                require_inside(logs / part.name, entries[part.name], boundary)
        if not parts:
            of_rank = "" if rank is None else f" of rank {rank}"
            raise ClusterError(
                f"{job.name} has no pod{of_rank} to read from, and kept no log. It is {_state(job)}", 404
            )
        logger.info("Log from the job's output, of node %d", parts[0].node)
        for part in parts:
            yield folder.read(f"{path}/{part.name}", 0, None)


def _failed_node(job: Job) -> int:
    """Returns the node on which the latest attempt failed, or else 0. An Indexed Job puts it in its pods' names."""
    attempt = job.status.attempt
    if not (attempt and attempt.cause):
        return 0
    named = re.fullmatch(rf"{re.escape(attempt.name)}-(\d+)-\w+", attempt.cause.pod or "")
    return int(named[1]) if named else 0


def _is_suspended(job: Job) -> bool:
    """Returns whether both spec and status say suspended. Just after `resume`, only the status still does."""
    return job.spec.is_suspended and job.phase == Phase.SUSPENDED


def _state(job: Job) -> str:
    return f"{job.phase}: {job.status.message or 'not seen by the operator yet'}"


def _pod_log(cluster: ClusterClient, pod: str, *, follow: bool, tail: int | None) -> Iterator[bytes]:
    logger.info("Log of pod %s", pod)
    try:
        yield from cluster.pod_log(pod, follow=follow, tail=tail)
    except ClusterError as error:
        if not (follow and error.status == 404):
            raise
        logger.info("The pod %s is gone", pod)


def _choose_pod(cluster: ClusterClient, job: Job, rank: int | None) -> str | None:
    """Returns the pod whose log to show, among the pods of the latest attempt that have started."""
    if not (attempt := job.status.attempt):
        return None
    wanted = {labels.JOB_UID: job.uid, labels.STAGE: attempt.stage, labels.ATTEMPT: attempt.number}
    selector = ",".join(f"{key}={value}" for key, value in wanted.items())
    pods = cluster.items(cluster.core.list_namespaced_pod, cluster.namespace, label_selector=selector)
    by_index = {
        int(pod["metadata"].get("annotations", {}).get(labels.POD_INDEX, 0)): str(pod["metadata"]["name"])
        for pod in pods
        if _has_started(pod)
    }
    if rank is None:
        failed = attempt.cause.pod if attempt.cause else None
        return failed if failed in by_index.values() else by_index.get(0)
    return by_index.get(_node_of(rank, job))


def _has_started(pod: Object) -> bool:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return any(entry["name"] == labels.CONTAINER and "waiting" not in entry["state"] for entry in containers)


def _node_of(rank: int, job: Job) -> int:
    plan = job.status.plan
    if plan is None:
        return 0
    if rank >= plan.ranks:
        raise JobError(Reason.INVALID_SPEC, f"{job.name} has no rank {rank}; the last rank is {plan.ranks - 1}")
    return rank // plan.processes_per_node
