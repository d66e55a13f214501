"""The types of what preparation leaves in the output's .work folder, and of what training gets from there."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import Field
from upath import UPath

from finetune_api.base import ApiModel
from finetune_api.facts import DataFacts, Facts
from finetune_api.named_models import TEACHER_FIELD
from finetune_api.paths import ConfinedPath
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.prompt_rows import PromptRow, TrainingRows
from finetune_trainer.data.sources.config_overrides import Settings, stored_patch
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_identity import KnownFiles, KnownModel
from finetune_trainer.data.sources.other_model import OpenedModel, StoredModel
from finetune_trainer.data.sources.parent import Parent
from finetune_trainer.data.tokenizer import Tokenizer

RECORD_FILE = "examples.json"
TOKENS_FILE = "tokens.json"
TOKENIZER_FOLDER = "tokenizer"
TOKEN_RULES = 4
"""The version of the tokenization rules.

Raise it whenever the same files and settings give different examples, or different embedding rows for LoRA to train.
"""
LAST_LENIENT_RULES = 3
"""The last version of the token rules that was lenient.

Up to this version, data that was left out drew only a warning, chats were truncated by default, and rows with the same
prompt could be split between training and evaluation.
"""
FORMAT_VERSION: Literal[1] = 1


class Labels(ApiModel):
    """The classes of a classifier, in the order of its outputs."""

    names: list[str]
    multi_label: bool = False


class DataRecord(ApiModel):
    """examples.json, which is stored with a set of tokenized examples."""

    format_version: Literal[1] = FORMAT_VERSION
    facts: DataFacts
    data_hash: str
    graded_rows_hash: str | None = Field(default=None, exclude_if=lambda value: value is None)
    warnings: list[str]
    """All warnings in full. `facts` holds only the first few, shortened."""
    stop_token_ids: list[int]
    """The tokens that end the trained turns."""
    template_token_ids: list[int]
    """The added tokens that the chat template writes."""
    labels: Labels | None = Field(default=None, exclude_if=lambda value: value is None)


class TokenRecord(ApiModel):
    """tokens.json, which is stored beside examples.json and records the special tokens that the examples use."""

    format_version: Literal[1] = 1
    requested_ids: list[int] = []
    """The tokens of spec.model.specialTokens."""
    trained_added_ids: list[int] = []
    """The added tokens that carry a loss somewhere."""
    has_only_plain_rows: bool = False
    """Whether every row is of a kind that all versions of the token rules tokenize alike."""


class StartingAdapter(ApiModel):
    folder: str
    """The address of the adapter's copy in the output, as the job's pods see it."""
    hash: str


@dataclass(frozen=True)
class Prepared:
    model_dir: Path
    """The folder with the whole model's config and weights."""
    config_dir: Path
    """The folder of the adapter that the job starts from, with its config and tokenizer, or else `model_dir`."""
    base_uri: str
    """The address of the model in `model_dir`."""
    tokenizer_dir: Path | None
    """The tokenizer, with the chat template of the examples. It is None if the model has no tokenizer."""
    stop_token_ids: list[int]
    """The tokens that end the trained turns. Empty when the rows are not chats."""
    new_token_ids: list[int]
    """The tokens whose embedding and head rows LoRA must train too, because the base model never learned them."""
    facts: Facts
    data_hash: str
    base: KnownModel
    """The base model's folder and the files that it must hold. `model_dir` may be a local copy of it."""
    model_commit: str | None
    train: Examples
    eval: Examples | None
    inputs_hash: str | None = None
    token_rules: int = 1
    vocabulary_size: int | None = None
    """The size to which the embedding and the head must be resized, or None if they keep the base's size."""
    parent: Parent | None = None
    adapter: StartingAdapter | None = None
    prompts_file: Path | None = None
    """The hashes of the trained prompts. Examples that were made under the lenient rules may lack them."""
    held_out_rows: list[PromptRow] = field(default_factory=list)
    """The rows whose prompts the model answers. A job without graders has none."""
    training_rows: TrainingRows | None = None
    """What graders get of each training example, in a job that samples its answers."""
    code_dir: Path | None = None
    """The local copy of spec.code, from which grader functions are imported."""
    code_hash: str | None = None
    graded_rows_hash: str | None = None
    labels: Labels | None = None
    other_models: dict[str, OpenedModel] = field(default_factory=dict)
    """The teacher and the reward models, by the spec field that names each."""
    chat_template: str | None = None
    """The text that was read from the address in model.chatTemplate."""

    def load_tokenizer(self, spec: ModelSpec) -> Tokenizer:
        return Tokenizer(self.config_dir, spec.with_template(self.chat_template))

    @property
    def teacher(self) -> OpenedModel | None:
        return self.other_models.get(TEACHER_FIELD)

    def config_patch(self, spec: ModelSpec) -> Settings:
        """Returns the values that the job's overrides, and those of its starting adapter, change in the config."""
        inherited = stored_patch(UPath(self.config_dir) if self.adapter else None)
        return ModelConfig(UPath(self.model_dir), spec.config_overrides, inherited).patch

    @cached_property
    def base_files(self) -> KnownFiles:
        """The base's files, each with its SHA-256. For a model on S3, this reads the local copy."""
        return self.base.with_all_hashes(self.model_dir)


class PreparationResult(ApiModel):
    """Names the cache entries of one job, so that its trainers need not read the data files again."""

    format_version: Literal[1] = 1
    examples: ConfinedPath
    downloaded_model: str | None
    """The folder of the whole model, if that is not the one that the spec names, as the job's pods see it."""
    new_token_ids: list[int]
    facts: Facts
    data_hash: str
    model_hash: str
    """A hash of samples of the weights, for comparison with a run whose run.json has no `modelFiles`."""
    model_files: KnownFiles | None = None
    inputs_hash: str | None = None
    replaces_data_hash: str | None = None
    """The data hash that the stored run began with, if it resumes on these examples instead."""
    token_rules: int = 1
    vocabulary_size: int | None = None
    parent: Parent | None = None
    base_uri: str | None = None
    adapter: StartingAdapter | None = None
    code_hash: ConfinedPath | None = Field(default=None, exclude_if=lambda value: value is None)
    """The hash of spec.code, which names its copy in .work/code."""
    other_models: dict[str, StoredModel] = Field(default={}, exclude_if=lambda models: not models)
    chat_template: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """The text that was read from the address in model.chatTemplate."""
    graded_rows_hash: str | None = Field(default=None, exclude_if=lambda value: value is None)
