"""Where the model and the data come from."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from finetune_api.base import ApiModel, cel_rules
from finetune_api.spec.fields import Affects, Edit
from finetune_api.uris import MAX_URI_LENGTH, parse_uri


class ModelSpec(ApiModel):
    """The model to start from."""

    uri: Annotated[str, Edit.NEVER, Affects.SOURCE] = Field(min_length=1, max_length=MAX_URI_LENGTH)
    """hf://owner/name, pvc://claim/path, s3://bucket/key or a path."""
    revision: Annotated[str, Edit.NEVER, Affects.SOURCE] = Field(default="main", min_length=1, max_length=256)
    """The branch, tag or commit of an hf:// model. The commit it resolves to is recorded and kept."""
    trust_remote_code: Annotated[bool, Edit.NEVER, Affects.TOKENS] = False
    """Run the Python code that ships with the model instead of transformers' own class."""
    cache_uri: Annotated[str | None, Edit.NEVER, Affects.SOURCE] = Field(
        default=None, min_length=1, max_length=MAX_URI_LENGTH
    )
    """A pvc:// or s3:// folder that jobs share, so that an hf:// model is downloaded once for all of them."""
    chat_template: Annotated[str | None, Edit.NEVER, Affects.TOKENS] = Field(
        default=None, min_length=1, max_length=49_152
    )
    """The text of a Jinja chat template to train and export with, instead of the model's own."""

    @field_validator("uri")
    @classmethod
    def _readable(cls, uri: str) -> str:
        parse_uri(uri, ("hf", "pvc", "s3", "path"))
        return uri

    @field_validator("cache_uri")
    @classmethod
    def _writable(cls, uri: str | None) -> str | None:
        if uri is not None:
            parse_uri(uri, ("pvc", "s3", "path"))
        return uri


class Columns(ApiModel):
    """Which columns hold the examples: prompt and completion, or messages, or text."""

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            ("has(self.prompt) == has(self.completion)", "prompt and completion go together"),
            (
                "[has(self.prompt), has(self.messages), has(self.text)].exists_one(x, x)",
                "name either prompt and completion, or messages, or text",
            ),
        )
    )

    prompt: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that becomes the user's turn."""
    completion: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that becomes the assistant's turn."""
    messages: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that holds a list of chat messages."""
    text: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that holds plain text, all of which is trained."""

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.prompt is None) != (self.completion is None):
            raise ValueError("prompt and completion go together")
        if sum(column is not None for column in (self.prompt, self.messages, self.text)) != 1:
            raise ValueError("name either prompt and completion, or messages, or text")
        return self


class DatasetSpec(ApiModel):
    """The examples to train on."""

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (
                "!(has(self.evalUri) && has(self.evalFraction) && self.evalFraction > 0.0)",
                "set evalFraction or evalUri, not both",
            )
        )
    )

    uri: Annotated[str, Edit.NEVER, Affects.SOURCE] = Field(min_length=1, max_length=MAX_URI_LENGTH)
    """A file, folder or glob: pvc://claim/path, s3://bucket/key, configmap://name/key, hf://datasets/... or a path."""
    columns: Annotated[Columns | None, Edit.NEVER, Affects.TOKENS] = None
    """Which columns hold the examples. Detected when absent."""
    eval_fraction: Annotated[float | None, Edit.NEVER, Affects.TOKENS] = Field(default=None, ge=0, lt=1)
    """The fraction of rows to hold out for evaluation. By default no rows are held out."""
    eval_uri: Annotated[str | None, Edit.NEVER, Affects.SOURCE] = Field(
        default=None, min_length=1, max_length=MAX_URI_LENGTH
    )
    """A separate dataset for evaluation, with the same columns."""
    max_bad_rows: Annotated[int, Edit.NEVER, Affects.TOKENS] = Field(default=0, ge=0)
    """How many unreadable rows may be skipped. One more fails the job."""

    @field_validator("uri", "eval_uri")
    @classmethod
    def _readable(cls, uri: str | None) -> str | None:
        if uri is not None:
            parse_uri(uri)
        return uri

    @model_validator(mode="after")
    def _one_evaluation_source(self) -> Self:
        if self.eval_uri is not None and self.eval_fraction:
            raise ValueError("set evalFraction or evalUri, not both")
        return self
