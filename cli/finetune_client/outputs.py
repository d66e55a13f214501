"""Compares the jobs of one submission with what their outputs hold, before any job is deleted or made."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from finetune_api.errors import ClusterError, JobError
from finetune_api.labels import FIRST_OUTPUT_ANNOTATION
from finetune_api.manifest import Manifest
from finetune_api.named_models import awaited_jobs
from finetune_api.output_choice import OutputAnswer, OutputQuestion, number_in_series
from finetune_api.reasons import Reason
from finetune_api.status import FineTuneJobStatus, Phase
from finetune_client.cluster import ClusterClient
from finetune_client.job import Job
from finetune_operator.inputs.parents import with_outputs_of_jobs

logger = logging.getLogger(__name__)

_FORBIDDEN = 403
_FOUND_BY_COMPARING = (Reason.OUTPUT_CONFLICT, Reason.DATASET_INVALID)
_NOT_COMPARED_WARNING = "%s is replaced without checking its output: %s"
_SKIP_COMPARISON_ADVICE = "To skip the comparison, delete the job first"


def with_moved_output(manifest: Manifest, before: Job | None) -> Manifest:
    """Returns the manifest with the output to which --new-output moved the existing job of its name, if it did."""
    annotations = before.body["metadata"].get("annotations", {}) if before else {}
    if before and annotations.get(FIRST_OUTPUT_ANNOTATION) == manifest.spec.output.uri:
        return _moved(manifest, before.spec.output.uri)
    return manifest


def _moved(manifest: Manifest, uri: str) -> Manifest:
    logger.info("The output of %s is %s", manifest.name, uri)
    metadata, spec = manifest.document.get("metadata") or {}, manifest.document["spec"]
    annotations = (metadata.get("annotations") or {}) | {FIRST_OUTPUT_ANNOTATION: manifest.spec.output.uri}
    changed = {
        "metadata": metadata | {"annotations": annotations},
        "spec": spec | {"output": spec["output"] | {"uri": uri}},
    }
    return replace(manifest, spec=manifest.spec.with_output(uri), document=manifest.document | changed)


class Outputs:
    """Compares each job of a submission with its output, at most once.

    A job that names another job of the submission needs that job's answer, because that result is one of its models.
    """

    def __init__(self, cluster: ClusterClient, manifests: Sequence[Manifest], *, may_move: bool) -> None:
        self._cluster = cluster
        self._manifests = manifests
        self._may_move = may_move
        self._answers: dict[int, OutputAnswer] = {}

    @cached_property
    def _jobs(self) -> dict[str, Job]:
        return {job.name: job for job in map(Job, self._cluster.list_jobs())}

    def with_usable_output(self, index: int) -> Manifest:
        """Returns the manifest at `index`, with the first of URI, URI-2 and so on that is free or holds its own run."""
        manifest, answer = self._manifests[index], self._answer(index)
        if answer.failure:
            raise answer.failure.to_error()
        if number_in_series(manifest.spec.output.uri, answer.uri) == 1:
            return manifest
        return _moved(manifest, answer.uri)

    def has_stale_preparation(self, index: int) -> bool:
        """Returns whether the job of the same name is about to train on files that changed after it read them."""
        return self._answer(index).is_prepared_otherwise

    def check_replacement(self, index: int, old: Job) -> None:
        """Refuses to replace a job that has trained if the new job would conflict with what the output holds."""
        if not old.has_trained:
            return
        try:
            failure = self._answer(index, old).failure
        except ClusterError as error:
            # A pipeline that may only manage FineTuneJobs must be able to retry one, and a failed job is no loss.
            # The new job makes the same comparison before it touches the output.
            if error.status != _FORBIDDEN and old.phase != Phase.FAILED:
                raise ClusterError(
                    f"{old.name} was not replaced: {error}. {_SKIP_COMPARISON_ADVICE}", error.status
                ) from error
            logger.warning(_NOT_COMPARED_WARNING, old.name, error)
            return
        if failure is None:
            return
        if failure.reason in _FOUND_BY_COMPARING:
            raise JobError(failure.reason, f"{old.name} was not replaced: {failure.message}", failure.field)
        # The pod lacks the chart's default variables, so it may fail where the job would not.
        if old.phase != Phase.FAILED:
            message = f"{old.name} was not replaced: {failure.message}. {_SKIP_COMPARISON_ADVICE}"
            raise JobError(failure.reason, message, failure.field)
        logger.warning(_NOT_COMPARED_WARNING, old.name, failure.message)

    def _answer(self, index: int, before: Job | None = None) -> OutputAnswer:
        if index not in self._answers:
            self._answers[index] = self._ask(index, before or self._job_with_same_name(self._manifests[index]))
        return self._answers[index]

    def _ask(self, index: int, before: Job | None) -> OutputAnswer:
        from finetune_client.comparison_pod import ask_pod  # Its imports take a second, and few submissions need it.

        manifest = self._manifests[index]
        name, spec = manifest.name, manifest.spec
        cache_uri = before.status.model_cache_uri if before and before.spec.model == spec.model else None
        results = {awaited: self._result_of(awaited) for awaited in awaited_jobs(spec).values()}
        known = with_outputs_of_jobs(FineTuneJobStatus(model_cache_uri=cache_uri), spec, results)
        if not self._may_move:
            return ask_pod(self._cluster, name, spec, OutputQuestion(may_move=False), known)
        if before and not before.has_ended and number_in_series(spec.output.uri, before.spec.output.uri):
            # The same command may have made that job, which then keeps its current output.
            stay = OutputQuestion(may_move=False, prepared_by=before.uid if before.awaits_first_step else None)
            answer = ask_pod(self._cluster, name, spec.with_output(before.spec.output.uri), stay, known)
            if not (answer.failure and answer.failure.holds_another_run):
                return answer
        return ask_pod(self._cluster, name, spec, OutputQuestion(may_move=True, taken=self._taken(index)), known)

    def _job_with_same_name(self, manifest: Manifest) -> Job | None:
        return None if manifest.has_generated_name else self._jobs.get(manifest.name)

    def _result_of(self, name: str) -> str | None:
        """Returns the output that job://name will resolve to if it already holds the finished model, or else None."""
        for index, manifest in enumerate(self._manifests):
            if manifest.name == name:
                answer = self._answer(index)
                return answer.uri.rstrip("/") if answer.is_finished else None
        job = self._jobs.get(name)
        return job.spec.output.uri.rstrip("/") if job and job.phase in (Phase.PUBLISHING, Phase.SUCCEEDED) else None

    def _taken(self, index: int) -> list[str]:
        """Returns the outputs in this job's series to which other jobs are going to write."""
        manifest = self._manifests[index]
        before = self._job_with_same_name(manifest)
        uris = [job.spec.output.uri for job in self._jobs.values() if not job.has_ended and job is not before]
        uris += [other.spec.output.uri for other in self._manifests if other is not manifest]
        uris += [answer.uri for answer in self._answers.values()]
        return sorted({uri for uri in uris if number_in_series(manifest.spec.output.uri, uri)})
