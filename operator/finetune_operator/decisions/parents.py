"""A job whose model is job://name waits for that job, and then starts from its output."""

from finetune_api.chains import refuse_loop, refuse_parent_without_model
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Phase
from finetune_operator.decisions.observed import Observed
from finetune_operator.inputs.records import JobRecord

_FIELD = "spec.model.uri"


def parent_output(observed: Observed, name: str) -> str:
    """Returns the output URI of the job `name`. Raises JobError until that job has succeeded."""
    jobs_in_namespace = observed.jobs_in_namespace
    refuse_loop(
        observed.job.name, lambda job: jobs_in_namespace[job].unresolved_parent if job in jobs_in_namespace else None
    )
    parent = jobs_in_namespace.get(name)
    if parent is None:
        message = f"The job {name} does not exist in {observed.job.namespace}. If it is gone, name its output instead."
        raise JobError(Reason.WAITING_FOR_JOB, message, _FIELD)
    if isinstance(parent.spec, FineTuneJobSpec):
        refuse_parent_without_model(name, parent.spec)
    if parent.status.phase == Phase.FAILED:
        message = f"The job {name}, which this one starts from, has failed with {parent.status.reason}. Fix it first."
        raise JobError(Reason.PARENT_FAILED, message, _FIELD)
    if parent.status.phase != Phase.SUCCEEDED or not isinstance(parent.spec, FineTuneJobSpec):
        raise JobError(Reason.WAITING_FOR_JOB, f"Waiting for the job {name} to succeed.")
    output = parent.spec.output.uri.rstrip("/")
    if later := next((job for job in jobs_in_namespace.values() if _has_overwritten(job, parent, output)), None):
        message = (
            f"The result of {name} is gone: the job {later.name} has since trained another run in {output}. "
            f"To start from that one, write job://{later.name}."
        )
        raise JobError(Reason.MODEL_NOT_FOUND, message, _FIELD)
    return output


def _has_overwritten(job: JobRecord, earlier: JobRecord, output: str) -> bool:
    """Returns whether `job` has trained a different run in the output of `earlier`.

    That can happen only after the output was deleted. A job that finds the same run there reports that run's step and
    loss, so these are compared.
    """
    if not isinstance(job.spec, FineTuneJobSpec) or job.spec.output.uri.rstrip("/") != output:
        return False
    own, theirs = job.status.progress, earlier.status.progress
    began, ended = job.status.start_time, earlier.status.completion_time
    if not (own and own.step and theirs and began and ended):
        return False
    return began >= ended and (own.step, own.loss) != (theirs.step, theirs.loss)
