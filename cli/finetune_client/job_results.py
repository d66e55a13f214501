"""Checks that a job's output holds that job's own work, because an output outlives the jobs that use it."""

from typing import TYPE_CHECKING

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.status import Phase
from finetune_client.job import Job

if TYPE_CHECKING:
    from finetune_trainer.output.record import RunRecord


class OutputNotFromJob(JobError):
    """A job's output holds something other than its own work. `problem` is the message without the advice."""

    def __init__(self, job: Job, problem: str) -> None:
        advice = f"To use the files there anyway, pass the output's address, {job.spec.output.uri}"
        super().__init__(Reason.OUTPUT_CONFLICT, f"{problem}. {advice}")
        self.args = job, problem
        self.problem = problem


def require_has_trained(job: Job) -> None:
    if not job.has_trained:
        problem = f"{state_of(job)} and has not begun to train, so the files in its output are not from this job"
        raise OutputNotFromJob(job, problem)


def require_own_record(job: Job, record: "RunRecord | None") -> None:
    """Raises OutputNotFromJob if the output of a job that has trained has since been used by a later job."""
    if record is None:
        return
    if job.phase == Phase.FAILED and record.export is not None:
        raise OutputNotFromJob(job, f"{state_of(job)}, so the model in its output is the work of another job")
    if record.began_after(job.status.completion_time, job.status.progress):
        raise OutputNotFromJob(
            job, f"the output of {job.name} holds a run of {record.name} that began after it had ended"
        )


def state_of(job: Job) -> str:
    if job.phase == Phase.FAILED:
        return f"{job.name} has failed with {job.status.reason}"
    return f"{job.name} is {job.phase}"
