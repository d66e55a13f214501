"""A job that names a model as job://name waits for that job, and then reads the model from its output."""

from finetune_api.chains import refuse_loop, refuse_parent_without_model
from finetune_api.errors import JobError
from finetune_api.named_models import MODEL_FIELD
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Phase
from finetune_operator.decisions.observed import Observed
from finetune_operator.inputs.records import JobRecord


def awaited_outputs(observed: Observed) -> dict[str, str]:
    """Returns the output URI of each job that this one waits for. Raises JobError until all of them have succeeded."""
    jobs = observed.jobs_in_namespace
    refuse_loop(observed.job.name, lambda name: jobs[name].awaited_jobs if name in jobs else {})
    outputs, waits = {}, []
    for field, name in observed.job.awaited_jobs.items():
        try:
            outputs[name] = _output_of(observed, name, field)
        except JobError as error:
            if error.reason != Reason.WAITING_FOR_JOB:
                raise  # Waiting for the other jobs would not help.
            waits.append(error)
    if waits:
        raise waits[0]
    return outputs


def _output_of(observed: Observed, name: str, field: str) -> str:
    jobs_in_namespace = observed.jobs_in_namespace
    parent = jobs_in_namespace.get(name)
    if parent is None:
        message = f"The job {name} does not exist in {observed.job.namespace}. If it is gone, name its output instead."
        raise JobError(Reason.WAITING_FOR_JOB, message, field)
    if isinstance(parent.spec, FineTuneJobSpec):
        refuse_parent_without_model(name, parent.spec, field)
    if parent.status.phase == Phase.FAILED:
        relation = "which this one starts from" if field == MODEL_FIELD else "whose result this one needs"
        message = f"The job {name}, {relation}, has failed with {parent.status.reason}. Fix it first."
        raise JobError(Reason.PARENT_FAILED, message, field)
    if parent.status.phase != Phase.SUCCEEDED or not isinstance(parent.spec, FineTuneJobSpec):
        raise JobError(Reason.WAITING_FOR_JOB, f"Waiting for the job {name} to succeed.")
    output = parent.spec.output.uri.rstrip("/")
    if later := next((job for job in jobs_in_namespace.values() if _has_overwritten(job, parent, output)), None):
        message = (
            f"The result of {name} is gone: the job {later.name} has since trained another run in {output}. "
            f"To start from that one, write job://{later.name}."
        )
        raise JobError(Reason.MODEL_NOT_FOUND, message, field)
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
