"""The status of a FineTuneJob. The operator keeps no other state about a job."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field, WithJsonSchema

from finetune_api.base import ApiModel
from finetune_api.elastic import ElasticStatus
from finetune_api.facts import Facts
from finetune_api.plan import Plan
from finetune_api.progress import CheckpointReport, RuntimeReport, StepProgress
from finetune_api.publishing import Published
from finetune_api.reasons import Reason

Stage = Literal["prepare", "train", "publish"]
StoredReason = Annotated[Reason | str, Field(union_mode="left_to_right"), WithJsonSchema({"type": "string"})]
"""A reason in the status. One that only a newer operator knows stays a string, so the job can still be read."""


class Phase(StrEnum):
    PENDING = "Pending"
    PREPARING = "Preparing"
    QUEUED = "Queued"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    PUBLISHING = "Publishing"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def final(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED)


class Condition(ApiModel):
    type: str
    """Prepared, Planned, Running, Suspended, Succeeded or Failed, and Published if the job publishes."""
    status: Literal["True", "False"]
    """True or False."""
    reason: str
    """The cause, as one CamelCase word."""
    message: str
    """The cause, for people to read."""
    last_transition_time: AwareDatetime
    """When the status last changed."""
    observed_generation: int
    """The generation of the spec that it refers to."""


class Cause(ApiModel):
    """Why a job waits, restarts or fails."""

    reason: StoredReason
    """The cause, as one CamelCase word."""
    message: str
    """What happened, and what to do."""
    field: str | None = None
    """The path of the spec field to change, such as spec.dataset.uri."""
    rank: int | None = None
    """The rank that failed first."""
    pod: str | None = None
    """The pod in which it happened."""
    unix_time: float | None = None
    """When it happened, in seconds since the Unix epoch."""
    retry_after_seconds: int | None = None
    """How long the pod was asked to wait, if a rate limit ended it."""


class Attempt(ApiModel):
    """The latest attempt, which is one run of the prepare pod or of the trainer pods."""

    stage: Stage
    """prepare, train or publish."""
    number: int
    """The attempt's number, which counts from 1 in each stage."""
    name: str
    """The name of the pod or, in training, of the trainer pods' Job."""
    uid: str
    """The UID of that pod or Job."""
    created_at: AwareDatetime
    """When it was created."""
    checkpoint_step: int = 0
    """The step of the latest checkpoint when the attempt was created."""
    resumed_from_step: int | None = None
    """The step of the checkpoint that it resumed from."""
    blocked_since: AwareDatetime | None = None
    """When its pods were first blocked from starting by the cause in status.reason."""
    running_since: AwareDatetime | None = None
    """When all of its pods were first running."""
    stepping_since: AwareDatetime | None = None
    """When its rank 0 first reported that it had loaded the model and was taking steps."""
    stopping_since: AwareDatetime | None = None
    """When the first pod stopped."""
    cause: Cause | None = None
    """Why it stopped. Absent after a success."""
    ended_at: AwareDatetime | None = None
    """When the operator decided why it had ended."""
    retry_at: AwareDatetime | None = None
    """The end of the backoff, before which the next attempt does not start."""


class PublishAttempt(Attempt):
    """The latest pod that sends the tuned model to an address of spec.output.publish."""

    uri: str
    """That address."""
    request: str
    """The job's generation and its finetune.dev/publish annotation when the pod was created."""
    tries: int = 1
    """How many pods in a row have tried this address for this request."""


class Unpublished(Cause):
    """An address that the tuned model could not be sent to."""

    uri: str
    """The address, as spec.output.publish has it."""
    request: str
    """The job's generation and its finetune.dev/publish annotation at the time. A change of either tries again."""


class GpuUse(ApiModel):
    """The GPUs that the job's running pods hold."""

    gpus: int
    """The number of GPUs."""
    counted_until: AwareDatetime
    """The time up to which status.gpuHours includes them."""


class Summary(ApiModel):
    """Short texts for the columns of kubectl get."""

    gpus: str | None = None
    """The hardware, such as 16xH100."""
    step: str | None = None
    """The completed steps and the total steps, such as 120/500."""
    reward: str | None = None
    """In a job that samples its answers, the latest mean reward, rounded."""
    loss: str | None = None
    """The latest loss, rounded."""
    score: str | None = None
    """With graders, the latest mean score on the held-out rows or, at the end, the right answers, such as 18/24."""
    time_left: str | None = None
    """The estimated time to the last step, such as 1h05m."""
    tokens_per_second: str | None = None
    """Throughput, rounded."""


class FineTuneJobStatus(ApiModel):
    """What the job is doing, and why."""

    phase: Phase = Phase.PENDING
    """Pending, Preparing, Queued, Running, Restarting, Suspended, Publishing, Succeeded or Failed. The last two are
    final.
    """
    reason: StoredReason | None = None
    """Why the job waits, restarts or has failed. WorseThanBase if it has succeeded with a higher held-out loss or, with
    graders, with a score that fell by more than chance. Otherwise a job that has succeeded has a reason only if it
    could not be published.
    """
    message: str = ""
    """The current state, for people to read."""
    field: str | None = None
    """The path of the spec field to change, such as spec.dataset.uri."""
    conditions: list[Condition] = []
    """Standard conditions, for kubectl wait."""
    observed_generation: int = 0
    """The generation of the spec that this status refers to."""
    submitter: str | None = None
    """The user who created the job. It is set only if the chart's admission policy has checked that name."""
    start_time: AwareDatetime | None = None
    """When the job was first seen or last resumed. The deadline counts from here."""
    completion_time: AwareDatetime | None = None
    """When the job ended."""
    restarts: int = 0
    """Restarts after a crash. These count against spec.maxRestarts."""
    restarts_forgiven: int = 0
    """The number of restarts that no longer count against spec.maxRestarts, because the job has since trained for an
    hour and saved a checkpoint.
    """
    disruptions: int = 0
    """Restarts after an eviction, a lost node or a failure to schedule. spec.maxRestarts does not limit these."""
    setbacks: int = 0
    """Consecutive attempts that ended without a new checkpoint. The job fails at the chart's maxSetbacks."""
    leaner_plans: int = 0
    """The number of GPU OOMs so far. After each, the job gets a plan that needs less memory."""
    fp16_overflowed: bool = False
    """Whether the model overflowed fp16. While spec.runtime.precision is auto, later attempts are planned in fp32."""
    avoided_nodes: list[str] | None = None
    """The nodes on which a pod could not use its GPUs. Later attempts use other nodes if there are any."""
    prepare_disk_bytes: int | None = None
    """The ephemeral storage that the prepare pod needs to copy the model to S3."""
    model_cache_uri: str | None = None
    """The model cache: spec.model.cacheUri, or else the chart's default when the job started."""
    parent_uri: str | None = None
    """The output of the job that spec.model.uri names, once that job has succeeded."""
    job_outputs: dict[str, str] | None = None
    """The outputs of the jobs that the teacher and the graders name, by the job's name, once all have succeeded."""
    base_claims: list[str] | None = None
    """Additional PersistentVolumeClaims that the pods mount, because they hold the base model of the adapter or
    checkpoint that the job names.
    """
    gpu_hours: float | None = None
    """The GPU-hours that the job's trainer pods have used, over all attempts."""
    gpu_use: GpuUse | None = None
    facts: Facts | None = None
    plan: Plan | None = None
    elastic: ElasticStatus | None = None
    attempt: Attempt | None = None
    runtime: RuntimeReport | None = None
    progress: StepProgress | None = None
    checkpoint: CheckpointReport | None = None
    failure: Cause | None = None
    """The root cause of the latest failed attempt. It is kept after the pods are gone."""
    model_uri: str | None = None
    """Where the tuned model is, once the job has succeeded."""
    published: list[Published] | None = None
    """The addresses of spec.output.publish that hold the tuned model."""
    unpublished: list[Unpublished] | None = None
    """The addresses of spec.output.publish that do not, and why. `kubectl finetune publish` tries them again."""
    publishing: PublishAttempt | None = None
    summary: Summary = Summary()

    def addresses_to_publish(self, addresses: Sequence[str], request: str) -> list[str]:
        """Returns those of the addresses that are neither published nor have failed under this request."""
        done = {entry.uri for entry in self.published or ()}
        done |= {entry.uri for entry in self.unpublished or () if entry.request == request}
        return [uri for uri in addresses if uri not in done]
