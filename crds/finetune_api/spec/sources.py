"""Where the model and the data come from."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from finetune_api.base import ApiModel, cel_rules
from finetune_api.chat_templates import MAX_TEMPLATE_LENGTH, template_address
from finetune_api.images import DIGEST, is_image
from finetune_api.spec.fields import Affects, Edit
from finetune_api.uris import MAX_URI_LENGTH, Scheme, parse_uri

MAX_SOURCES = 32
MAX_OVERRIDES_BYTES = 16_384
MAX_SYSTEM_LENGTH = 16_384
Quantization = Literal["nf4", "int8"]
_Token = Annotated[str, Field(min_length=1, max_length=128, pattern=r"\S")]
_Name = Annotated[str, Field(min_length=1, max_length=256)]
_System = Annotated[str, Field(min_length=1, max_length=MAX_SYSTEM_LENGTH)]
_RowCount = Annotated[int, Field(ge=1)]
DATA_SCHEMES: tuple[Scheme, ...] = ("hf", "pvc", "s3", "configmap", "path")
MODEL_SCHEMES: tuple[Scheme, ...] = ("hf", "pvc", "s3", "job", "oci", "path")
PROMPT_WITH_COMPLETION = "prompt and completion go together"
_CHOSEN_WITH_REJECTED = "chosen and rejected go together"
_ONE_SHAPE = "name either prompt and completion, or messages, or text, or chosen and rejected"
_ONE_SOURCE = "set either uri or mix"


def _check_revision(uri: str, revision: str) -> None:
    """A digest is allowed, because that is how a run pins the tag of an image."""
    if is_image(uri) and revision != "main" and not re.fullmatch(DIGEST, revision):
        raise ValueError("an image has its tag in its address; remove revision")


class ModelSpec(ApiModel):
    """The model to start from."""

    uri: Annotated[str, Edit.NEVER, Affects.SOURCE] = Field(min_length=1, max_length=MAX_URI_LENGTH)
    """The location of a model, a PEFT adapter, a job's output or one of its checkpoints: hf://owner/name,
    oci://registry/repository:tag, pvc://claim/path, s3://bucket/key or a path. With job://name, this job waits for that
    job in the same namespace, and starts from its output.
    """
    revision: Annotated[str, Edit.NEVER, Affects.SOURCE] = Field(default="main", min_length=1, max_length=256)
    """The branch, tag or commit of an hf:// model. It is resolved to a commit once, and the job keeps using that
    commit.
    """
    trust_remote_code: Annotated[bool, Edit.NEVER, Affects.TOKENS] = False
    """Run the Python code that ships with the model instead of transformers' own class."""
    cache_uri: Annotated[str | None, Edit.NEVER, Affects.SOURCE] = Field(
        default=None, min_length=1, max_length=MAX_URI_LENGTH
    )
    """A pvc:// or s3:// folder that jobs share, so that an hf:// or oci:// model is downloaded only once."""
    chat_template: Annotated[str | None, Edit.NEVER, Affects.TOKENS] = Field(
        default=None, min_length=1, max_length=MAX_TEMPLATE_LENGTH
    )
    """The chat template to train and export with, instead of the model's own: the name alpaca or chatml, the address of
    a model or of a .jinja file, or the template's text.
    """
    config_overrides: Annotated[dict[str, Any] | None, Edit.NEVER, Affects.TOKENS | Affects.RESULT] = Field(
        default=None, max_length=64
    )
    """Values to merge into the model's config.json, such as rope_parameters for a longer context. The model is planned,
    trained and exported with them. As JSON they may take 16 KiB.
    """
    special_tokens: Annotated[list[_Token] | None, Edit.NEVER, Affects.TOKENS] = Field(default=None, max_length=1024)
    """Strings to add to the tokenizer as one token each. Their embeddings are trained, also with LoRA, and exported."""
    max_image_pixels: Annotated[int | None, Edit.NEVER, Affects.TOKENS] = Field(default=None, ge=1, le=64_000_000)
    """The maximum number of pixels in an image. Larger images are scaled down, and the exported processor gets the same
    limit. By default the model's own processor decides.
    """
    quantization: Annotated[Quantization | None, Edit.NEVER, Affects.RESULT] = None
    """Quantize the frozen base model's weights. With nf4 (QLoRA) they take less than a third of the memory, and with
    int8 about half. It requires spec.lora.
    """

    @property
    def parent_job(self) -> str | None:
        """The name of the job in a job://name URI, or None for any other URI."""
        return parse_uri(self.uri).root if self.uri.startswith("job://") else None

    @property
    def template_address(self) -> str | None:
        return template_address(self.chat_template)

    def with_template(self, text: str | None) -> Self:
        """Returns a copy in which `text`, if it is given, replaces the address of the chat template."""
        return self.model_copy(update={"chat_template": text}) if text else self

    @field_validator("uri")
    @classmethod
    def _readable(cls, uri: str) -> str:
        parse_uri(uri, MODEL_SCHEMES)
        return uri

    @model_validator(mode="after")
    def _image_has_no_revision(self) -> Self:
        _check_revision(self.uri, self.revision)
        return self

    @field_validator("config_overrides")
    @classmethod
    def _small_json(cls, overrides: dict[str, Any] | None) -> dict[str, Any] | None:
        # The encoder yields piece by piece, so YAML aliases that would expand to gigabytes are refused at once.
        size = 0
        try:
            for piece in json.JSONEncoder(allow_nan=False).iterencode(overrides):
                size += len(piece)
                if size > MAX_OVERRIDES_BYTES:
                    raise ValueError(f"may take at most {MAX_OVERRIDES_BYTES:,} bytes as JSON")
            as_json: dict[str, Any] | None = json.loads(json.dumps(overrides))
        except (TypeError, RecursionError) as error:
            raise ValueError(f"must hold only JSON values ({error})") from error
        return as_json

    @field_validator("cache_uri")
    @classmethod
    def _writable(cls, uri: str | None) -> str | None:
        if uri is not None:
            parse_uri(uri, ("pvc", "s3", "path"))
        return uri


class TeacherSpec(ApiModel):
    """The model that the objective distillation imitates. It must have the same tokens as spec.model."""

    uri: Annotated[str, Edit.NEVER, Affects.SOURCE] = Field(min_length=1, max_length=MAX_URI_LENGTH)
    """The location of the model, in any form that model.uri takes."""
    revision: Annotated[str, Edit.NEVER, Affects.SOURCE] = Field(default="main", min_length=1, max_length=256)
    """The branch, tag or commit of an hf:// model. It is resolved to a commit once."""

    @field_validator("uri")
    @classmethod
    def _readable(cls, uri: str) -> str:
        parse_uri(uri, MODEL_SCHEMES)
        return uri

    @model_validator(mode="after")
    def _image_has_no_revision(self) -> Self:
        _check_revision(self.uri, self.revision)
        return self


class Columns(ApiModel):
    """Which columns hold the examples: prompt and completion, messages, text, or chosen and rejected. If only images,
    answer or label is set, the other columns are detected.
    """

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            ("has(self.prompt) || !has(self.completion)", PROMPT_WITH_COMPLETION),
            ("has(self.chosen) == has(self.rejected)", _CHOSEN_WITH_REJECTED),
            (
                "[has(self.completion) || (has(self.prompt) && !has(self.chosen)), has(self.messages), has(self.text), "
                "has(self.chosen)].filter(x, x).size() in "
                "(has(self.images) || has(self.answer) || has(self.label) ? [0, 1] : [1])",
                _ONE_SHAPE,
            ),
        )
    )

    prompt: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that becomes the user's turn. If answers are sampled, it needs no completion."""
    completion: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that becomes the assistant's turn."""
    messages: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that holds a list of chat messages."""
    text: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that holds plain text, all of which is trained or classified."""
    chosen: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that holds the preferred answer of a preference pair. If prompt is not set, it holds the whole chat.
    """
    rejected: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that holds the rejected answer of a preference pair."""
    images: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that holds a row's image or images. By default, the column named images, image or image_url."""
    answer: str | None = Field(default=None, min_length=1, max_length=256)
    """The column with which built-in graders compare the model's answer. By default, the column named answer, or else
    the row's own last answer.
    """
    label: str | None = Field(default=None, min_length=1, max_length=256)
    """The column that holds a row's class, or a list of its classes, for the objective classification."""

    @property
    def determines_format(self) -> bool:
        return bool(self.prompt or self.messages or self.text or self.chosen)

    @property
    def names_only_a_prompt(self) -> bool:
        return bool(self.prompt) and not (self.completion or self.chosen)

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.chosen is None) != (self.rejected is None):
            raise ValueError(_CHOSEN_WITH_REJECTED)
        if self.completion and not self.prompt:
            raise ValueError(PROMPT_WITH_COMPLETION)
        shapes = sum(map(bool, (self.completion, self.names_only_a_prompt, self.messages, self.text, self.chosen)))
        if shapes > 1 or not (shapes or self.images or self.answer or self.label):
            raise ValueError(_ONE_SHAPE)
        return self


class DataSource(ApiModel):
    """One source of a mix. A field that is absent here takes the dataset's value."""

    uri: str = Field(min_length=1, max_length=MAX_URI_LENGTH)
    """A file, folder or glob, as for the dataset's uri."""
    columns: Columns | None = None
    """Which columns hold the examples."""
    subset: _Name | None = None
    """The name of a config in the dataset card."""
    split: _Name | None = None
    """The split to train on, or a slice of it."""
    max_rows: _RowCount | None = None
    """The maximum number of rows to read. They are taken from the start of the data."""
    system: _System | None = None
    """The system prompt for chats that have none."""
    repeat: float = Field(default=1, gt=0, le=1000)
    """How many times the source's rows are trained in each epoch. A fractional part selects that fraction of the rows,
    chosen by the seed. Held-out rows are removed first.
    """

    @property
    def shape_columns(self) -> Columns | None:
        """The columns if they determine the format of the rows, or None if the format has to be detected."""
        return self.columns if self.columns and self.columns.determines_format else None

    @field_validator("uri")
    @classmethod
    def _readable(cls, uri: str) -> str:
        parse_uri(uri, DATA_SCHEMES)
        return uri


class DatasetSpec(ApiModel):
    """The examples to train on."""

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (
                "!(has(self.evalUri) && has(self.evalFraction) && self.evalFraction > 0.0)",
                "set evalFraction or evalUri, not both",
            ),
            ("has(self.uri) != has(self.mix)", _ONE_SOURCE),
        )
    )

    uri: Annotated[str | None, Edit.NEVER, Affects.SOURCE] = Field(
        default=None, min_length=1, max_length=MAX_URI_LENGTH
    )
    """A file, folder or glob: pvc://claim/path, s3://bucket/key, configmap://name/key, hf://datasets/... or a path."""
    mix: Annotated[list[DataSource] | None, Edit.NEVER, Affects.TOKENS] = Field(
        default=None, min_length=1, max_length=MAX_SOURCES
    )
    """Several sources to train on together, instead of uri."""
    columns: Annotated[Columns | None, Edit.NEVER, Affects.TOKENS] = None
    """Which columns hold the examples. By default they are detected."""
    subset: Annotated[_Name | None, Edit.NEVER, Affects.TOKENS] = None
    """The name of a config in the dataset card. For a dataset without a card it names a subfolder, and for a workbook
    it names a sheet.
    """
    split: Annotated[_Name | None, Edit.NEVER, Affects.TOKENS] = None
    """The split to train on, or a slice as the datasets library reads it, such as train[:20%]. By default it is train,
    if a dataset card or save_to_disk declares splits.
    """
    train_on: Annotated[Literal["answers", "last", "all"], Edit.NEVER, Affects.TOKENS] = "answers"
    """Which tokens of a chat are trained: those of every answer, those of the last answer, or all of them. It applies
    to causal-lm, and to distillation without onPolicy.
    """
    max_rows: Annotated[_RowCount | None, Edit.NEVER, Affects.TOKENS] = None
    """The maximum number of rows to read. They are taken from the start of the data."""
    system: Annotated[_System | None, Edit.NEVER, Affects.TOKENS] = None
    """The system prompt for chats that have none."""
    eval_fraction: Annotated[float | None, Edit.NEVER, Affects.TOKENS] = Field(default=None, ge=0, lt=1)
    """The fraction of rows to hold out for evaluation. By default no rows are held out."""
    eval_uri: Annotated[str | None, Edit.NEVER, Affects.SOURCE] = Field(
        default=None, min_length=1, max_length=MAX_URI_LENGTH
    )
    """A separate dataset for evaluation, with the same columns, subset and system prompt."""
    ignore: Annotated[list[_Name] | None, Edit.NEVER, Affects.TOKENS] = Field(default=None, max_length=256)
    """What may be left out of the examples: reasoning, tools, images, longRows, system, openingTurns, endTokens,
    unknownTokens, or the name of a column or of a message's field. A job that would omit anything else is refused, and
    the error names the value to add here.
    """
    max_bad_rows: Annotated[int, Edit.NEVER, Affects.TOKENS] = Field(default=0, ge=0)
    """How many unreadable rows may be skipped. The job fails if there are more."""

    @field_validator("uri", "eval_uri")
    @classmethod
    def _readable(cls, uri: str | None) -> str | None:
        if uri is not None:
            parse_uri(uri, DATA_SCHEMES)
        return uri

    @model_validator(mode="after")
    def _one_evaluation_source(self) -> Self:
        if self.eval_uri is not None and self.eval_fraction:
            raise ValueError("set evalFraction or evalUri, not both")
        return self

    @model_validator(mode="after")
    def _one_training_source(self) -> Self:
        if (self.uri is None) == (self.mix is None):
            raise ValueError(_ONE_SOURCE)
        return self

    @property
    def all_columns(self) -> list[Columns]:
        return [own.columns for own in (self, *(self.mix or ())) if own.columns]

    def training_sources(self) -> dict[str, DataSource]:
        """Returns the training sources, keyed by the manifest path of each one's uri field.

        A field that a source leaves out takes the dataset's value.
        """
        shared = {name: getattr(self, name) for name in ("columns", "subset", "split", "max_rows", "system")}
        if self.uri is not None:
            return {"spec.dataset.uri": DataSource(uri=self.uri, **shared)}
        return {
            f"spec.dataset.mix[{index}].uri": DataSource(**shared | {k: v for k, v in source if v is not None})
            for index, source in enumerate(self.mix or ())
        }

    def eval_sources(self) -> list[DataSource]:
        if self.eval_uri is None:
            return []
        return [DataSource(uri=self.eval_uri, columns=self.columns, subset=self.subset, system=self.system)]
