"""The unfinished jobs that depend on an output."""

import posixpath
from collections.abc import Iterator

from finetune_client.cluster import ClusterClient
from finetune_client.job import Job


def users_of(cluster: ClusterClient, uri: str) -> Iterator[str]:
    """A clause for each, such as "the job a writes to it"."""
    jobs = {job.name: job for job in map(Job, cluster.list_jobs())}
    for job in jobs.values():
        if job.has_ended:
            continue
        parent = jobs.get(job.spec.model.parent_job or "")
        model = job.status.parent_uri or (parent.spec.output.uri if parent else job.spec.model.uri)
        cache = job.status.model_cache_uri or job.spec.model.cache_uri
        if _as_prefix(job.spec.output.uri) == _as_prefix(uri):
            yield f"the job {job.name} is {job.phase} and writes to it"
        elif any(source and _as_prefix(source).startswith(_as_prefix(uri)) for source in (model, cache)):
            yield f"the job {job.name} is {job.phase} and reads its model from it"


def _as_prefix(uri: str) -> str:
    return posixpath.normpath(uri) + "/"
