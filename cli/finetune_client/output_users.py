"""The unfinished jobs that depend on an output."""

import posixpath
from collections.abc import Iterator

from finetune_client.cluster import ClusterClient
from finetune_client.job import Job


def users_of(cluster: ClusterClient, uri: str) -> Iterator[str]:
    """Yields a clause for each unfinished job that uses the output, such as "the job a is Running and writes to it"."""
    jobs = {job.name: job for job in map(Job, cluster.list_jobs())}
    for job in jobs.values():
        if job.has_ended:
            continue
        sources = (*_model_and_bases(job, jobs), job.status.model_cache_uri or job.spec.model.cache_uri)
        if _as_prefix(job.spec.output.uri) == _as_prefix(uri):
            yield f"the job {job.name} is {job.phase} and writes to it"
        elif any(source and _as_prefix(source).startswith(_as_prefix(uri)) for source in sources):
            yield f"the job {job.name} is {job.phase} and reads its model from it"


def _model_and_bases(job: Job, jobs: dict[str, Job]) -> Iterator[str]:
    """Yields the job's model and, if that is the adapter of another job here, the base models of that adapter."""
    parent = jobs.get(job.spec.model.parent_job or "")
    model = job.status.parent_uri or (parent.spec.output.uri if parent else job.spec.model.uri)
    yield model
    others = {name: other for name, other in jobs.items() if other is not job}
    for other in others.values():
        if other.spec.lora and _as_prefix(model).startswith(_as_prefix(other.spec.output.uri)):
            yield from _model_and_bases(other, others)


def _as_prefix(uri: str) -> str:
    return posixpath.normpath(uri) + "/"
