"""Where results and checkpoints go."""

from pydantic import Field, field_validator

from finetune_api.base import ApiModel
from finetune_api.uris import MAX_URI_LENGTH, parse_uri


class OutputSpec(ApiModel):
    """The folder for the tuned model, its checkpoints and its metrics. Deleting the job never deletes it."""

    uri: str = Field(min_length=1, max_length=MAX_URI_LENGTH)
    """pvc://claim/path, s3://bucket/key or a path on a lasting volume."""

    @field_validator("uri")
    @classmethod
    def _writable(cls, uri: str) -> str:
        parse_uri(uri, ("pvc", "s3", "path"))
        return uri


class CheckpointSpec(ApiModel):
    """When to save: by steps or by time, whichever comes first."""

    every_steps: int = Field(default=500, ge=1)
    """Steps between checkpoints."""
    every_minutes: float = Field(default=30, gt=0)
    """Minutes between checkpoints."""
    keep: int = Field(default=2, ge=1)
    """How many complete checkpoints to keep."""
