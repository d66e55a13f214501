"""A FineTuneJob as the API server last showed it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from finetune_api.publishing import publish_request
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Cause, FineTuneJobStatus, Phase
from finetune_api.verdict import is_worse, verdict
from finetune_client.cluster import Object


@dataclass(frozen=True)
class Job:
    """A snapshot of a job. Fields that only a newer operator knows are in `body`, but not in `spec` and `status`."""

    body: Object = field(repr=False)

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @cached_property
    def spec(self) -> FineTuneJobSpec:
        return FineTuneJobSpec.model_validate(self.body["spec"], extra="ignore")

    @cached_property
    def status(self) -> FineTuneJobStatus:
        return FineTuneJobStatus.model_validate(self.body.get("status", {}), extra="ignore")

    @property
    def phase(self) -> str:
        return str(self.body.get("status", {}).get("phase", Phase.PENDING))

    @property
    def has_ended(self) -> bool:
        """Whether the job has nothing left to do. One that has succeeded may still have addresses to publish to."""
        if self.phase == Phase.SUCCEEDED and (addresses := self.body["spec"]["output"].get("publish")):
            return not self.status.addresses_to_publish(addresses, publish_request(self.body["metadata"]))
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def failure(self) -> Cause | None:
        """Why the job has failed, or why its result is not at every address of spec.output.publish."""
        status = self.status
        if self.phase == Phase.FAILED:
            return Cause(reason=status.reason or Phase.FAILED, message=status.message, field=status.field)
        if not status.unpublished:
            return None
        first = status.unpublished[0]
        return Cause(reason=first.reason, message=f"not published to {first.uri}: {first.message}", field=first.field)

    @property
    def has_trained(self) -> bool:
        """Whether the trainer has taken over the output. Until then, the files there are not this job's work."""
        status = self.status
        return self._has_result or any((status.runtime, status.progress, status.checkpoint))

    @property
    def awaits_first_step(self) -> bool:
        """Whether the job may have resolved its parent or read its model and data, but has not started to train."""
        has_begun = self.phase != Phase.PENDING or bool(self.status.parent_uri or self.status.job_outputs)
        return has_begun and not (self.has_ended or self.has_trained)

    @property
    def verdict(self) -> str | None:
        """Whether training helped, in words. It is None until there is a result, and if nothing was measured."""
        progress = self.status.progress
        return verdict(progress, self.status.facts) if progress and self._has_result else None

    @property
    def metrics(self) -> dict[str, float]:
        """The latest held-out metrics by name, such as evalLoss and evalScore."""
        return self.status.progress.held_out_metrics if self.status.progress else {}

    def summary(self) -> dict[str, Any]:
        """Returns the phase, and those fields of a report's summary that the status alone can give."""
        fields: dict[str, Any] = {
            "name": self.name,
            "submitter": self.status.submitter,
            "phase": self.phase,
            "verdict": self.verdict or self.status.message,
            "finished": self._has_result,
        }
        if progress := self.status.progress:
            figures = {"steps": progress.step, "totalSteps": progress.total_steps, "worseThanBase": is_worse(progress)}
            fields |= figures | progress.model_dump(
                mode="json", include={"eval_loss_before", "eval_loss", "score"}, exclude_none=True
            )
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def _has_result(self) -> bool:
        return self.phase == Phase.SUCCEEDED or self.status.model_uri is not None

    def __repr__(self) -> str:
        return f"<Job {self.name}: {self.phase}>"


class JobFailed(Exception):
    """A job that was waited for has failed, could not be published, or was deleted."""

    def __init__(self, job: Job, reason: str, message: str, field: str | None = None) -> None:
        super().__init__(job, reason, message, field)
        self.job = job
        self.reason = reason
        self.message = message
        self.field = field

    @classmethod
    def of(cls, job: Job) -> "JobFailed":
        cause = job.failure
        assert cause, "only a job that has a failure is raised"
        return cls(job, str(cause.reason), cause.message, cause.field)

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.job.name, self.reason, self.field, self.message)))
