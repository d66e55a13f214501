"""Follows jobs to their end, through outages of the API server."""

import logging
import time
from collections.abc import Iterator, Sequence

from finetune_api.errors import ClusterError
from finetune_api.reasons import Reason
from finetune_client.cluster import POLL_SECONDS, ClusterClient
from finetune_client.job import Job, JobFailed

logger = logging.getLogger(__name__)


def follow(cluster: ClusterClient, jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    """Yields the jobs about once a second, until all have ended. Raises JobFailed if one is deleted before it ends."""
    reachable = True
    while True:
        try:
            jobs = _refreshed(cluster, jobs)
            if not reachable:
                logger.info("the API server answers again")
            reachable = True
        except ClusterError as error:
            if not error.transient:
                raise
            if reachable:
                logger.warning("%s; trying again", error)
            reachable = False
        yield jobs
        if all(job.has_ended for job in jobs):
            return
        time.sleep(POLL_SECONDS)


def _refreshed(cluster: ClusterClient, jobs: Sequence[Job]) -> list[Job]:
    bodies = cluster.list_jobs() if len(jobs) > 1 else filter(None, [cluster.find_job(jobs[0].name)])
    found = {job.uid: job for job in map(Job, bodies)}
    for job in jobs:
        if job.uid not in found and not job.has_ended:
            raise JobFailed(job, Reason.DISRUPTED, f"{job.name} was deleted; its output is kept")
    return [found.get(job.uid, job) for job in jobs]
