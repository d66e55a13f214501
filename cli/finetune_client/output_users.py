"""The unfinished jobs that depend on an output."""

import posixpath
from collections.abc import Iterable, Iterator

from finetune_api.named_models import MODEL_FIELD, TEACHER_FIELD, named_models, other_models
from finetune_client.cluster import ClusterClient
from finetune_client.job import Job
from finetune_operator.inputs.parents import with_parent


def users_of(cluster: ClusterClient, uri: str) -> Iterator[str]:
    """Yields a clause for each unfinished job that uses the output, such as "the job a is Running and writes to it"."""
    jobs = {job.name: job for job in map(Job, cluster.list_jobs())}
    for job in jobs.values():
        if job.has_ended:
            continue
        sources = (*_model_and_bases(job, jobs), job.status.model_cache_uri or job.spec.model.cache_uri)
        others = {field: _model_and_bases(job, jobs, field) for field in other_models(job.spec)}
        if _as_prefix(job.spec.output.uri) == _as_prefix(uri):
            yield f"the job {job.name} is {job.phase} and writes to it"
        elif _holds_any(uri, sources):
            yield f"the job {job.name} is {job.phase} and reads its model from it"
        elif field := next((field for field, own in others.items() if _holds_any(uri, own)), None):
            role = "teacher" if field == TEACHER_FIELD else "reward model"
            yield f"the job {job.name} is {job.phase} and reads its {role} from it"


def _holds_any(uri: str, sources: Iterable[str | None]) -> bool:
    return any(source and _as_prefix(source).startswith(_as_prefix(uri)) for source in sources)


def _model_and_bases(job: Job, jobs: dict[str, Job], field: str = MODEL_FIELD) -> Iterator[str]:
    """Yields the model in a field and, if that is the adapter of another job here, the base models of that adapter."""
    named = named_models(with_parent(job.spec, job.status))[field]
    parent = jobs.get(named.parent_job or "")
    model = parent.spec.output.uri if parent else named.uri
    yield model
    others = {name: other for name, other in jobs.items() if other is not job}
    for other in others.values():
        if other.spec.lora and _as_prefix(model).startswith(_as_prefix(other.spec.output.uri)):
            yield from _model_and_bases(other, others)


def _as_prefix(uri: str) -> str:
    return posixpath.normpath(uri) + "/"
