"""Where results, checkpoints and measurements go."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from finetune_api.base import ApiModel
from finetune_api.publishing import MAX_TARGETS, valid_target
from finetune_api.spec.fields import Affects, Edit
from finetune_api.uris import MAX_URI_LENGTH, parse_uri

TrackerName = Literal["tensorboard", "mlflow", "wandb"]
_Target = Annotated[str, Field(min_length=1, max_length=MAX_URI_LENGTH), AfterValidator(valid_target)]


class OutputSpec(ApiModel):
    """The folder for the tuned model, its checkpoints and its metrics. Deleting the job never deletes it."""

    uri: Annotated[str, Edit.NEVER, Affects.NOTHING] = Field(min_length=1, max_length=MAX_URI_LENGTH)
    """pvc://claim/path, s3://bucket/key or a path on a persistent volume that spec.pod mounts."""
    merged: Annotated[bool, Edit.NEVER, Affects.NOTHING] = False
    """With LoRA, also write merged/: the base model with the adapter merged into its weights."""
    select: Annotated[Literal["last", "best"], Edit.NEVER, Affects.RESULT] = "last"
    """Which step to export. last exports the final step, and best exports the step with the lowest held-out loss or,
    with graders, the highest score.
    """

    publish: Annotated[list[_Target] | None, Edit.ALWAYS, Affects.NOTHING] = Field(default=None, max_length=MAX_TARGETS)
    """Where to send the tuned model once it is exported and checked: oci://registry/repository:tag or hf://owner/name.
    An address may be added after the job has succeeded.
    """
    overwrite_published: Annotated[bool, Edit.ALWAYS, Affects.NOTHING] = False
    """Publish even to a tag or a hub repository that holds something else."""
    publish_if_worse: Annotated[bool, Edit.ALWAYS, Affects.NOTHING] = False
    """Publish even a result that is worse than its base on the held-out rows."""

    @field_validator("uri")
    @classmethod
    def _writable(cls, uri: str) -> str:
        parse_uri(uri, ("pvc", "s3", "path"))
        return uri

    @field_validator("publish")
    @classmethod
    def _distinct(cls, targets: list[str] | None) -> list[str] | None:
        if targets and len(set(targets)) < len(targets):
            raise ValueError("names an address twice; remove one")
        return targets


class CheckpointSpec(ApiModel):
    """When to save a checkpoint: after everySteps steps or everyMinutes minutes, whichever comes first."""

    every_steps: Annotated[int, Edit.ALWAYS, Affects.NOTHING] = Field(default=500, ge=1)
    """Steps between checkpoints."""
    every_minutes: Annotated[float, Edit.ALWAYS, Affects.NOTHING] = Field(default=30, gt=0)
    """Minutes between checkpoints."""
    keep: Annotated[int, Edit.ALWAYS, Affects.NOTHING] = Field(default=2, ge=1)
    """How many complete checkpoints to keep. With output.select best, the best one is kept as well."""


class MonitoringSpec(ApiModel):
    """What is measured during training, and where else it is sent."""

    eval_every_steps: Annotated[int | None, Edit.ALWAYS, Affects.NOTHING] = Field(default=None, ge=1)
    """Steps between evaluations on the held-out rows. By default, a quarter of the run's total steps."""
    samples_per_step: Annotated[int, Edit.ALWAYS, Affects.NOTHING] = Field(default=1, ge=0, le=1_000_000)
    """How many of a step's prompts have their sampled answers written to samples.jsonl."""
    trackers: Annotated[list[TrackerName], Edit.ALWAYS, Affects.NOTHING] = Field(default=[], max_length=3)
    """Experiment trackers, each configured by its own environment variables in spec.pod.env."""
