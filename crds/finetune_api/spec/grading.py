"""How the model's answers are generated and scored."""

import re
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from finetune_api.base import ApiModel, cel_rules
from finetune_api.spec.fields import Affects, Edit
from finetune_api.spec.sources import DATA_SCHEMES, MODEL_SCHEMES
from finetune_api.uris import MAX_URI_LENGTH, parse_uri

MAX_GRADERS = 16
GRADERS_FIELD = "spec.graders"

_ONE_KIND = "set one of builtin, function and model"
_PATTERN_WITH_REGEX = "builtin regex needs a pattern, and no other grader takes one"

BuiltinGrader = Literal["exact-match", "contains", "number", "math", "json", "regex"]


class CodeSpec(ApiModel):
    """The Python code that holds the job's grader functions. It runs in the job's pods."""

    uri: Annotated[str, Edit.NEVER, Affects.SOURCE] = Field(min_length=1, max_length=MAX_URI_LENGTH)
    """A .py file or a folder, at any address that a dataset may have, such as configmap://graders/rewards.py."""

    @field_validator("uri")
    @classmethod
    def _readable(cls, uri: str) -> str:
        parse_uri(uri, DATA_SCHEMES)
        return uri


class Grader(ApiModel):
    """One way to score an answer."""

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            # `function` is a reserved word in CEL, and Kubernetes 1.31 refuses a CRD that does not escape it.
            ("[has(self.builtin), has(self.__function__), has(self.model)].filter(x, x).size() == 1", _ONE_KIND),
            ("has(self.pattern) == (has(self.builtin) && self.builtin == 'regex')", _PATTERN_WITH_REGEX),
        )
    )

    builtin: BuiltinGrader | None = None
    """A grader that needs no code. It gives 1 or 0, by comparing the answer with the row's answer column, or else with
    the row's own last answer.
    """
    function: str | None = Field(default=None, max_length=256, pattern=r"^[A-Za-z_][\w.-]*:[A-Za-z_][\w.]*$")
    """A function in spec.code, written module:name. It has TRL's signature, f(prompts, completions, completion_ids,
    **columns), and returns a list with a number or None for each completion.
    """
    model: str | None = Field(default=None, min_length=1, max_length=MAX_URI_LENGTH)
    """A reward model, in any form that model.uri takes, such as job://name. It scores the prompt with its answer."""
    pattern: str | None = Field(default=None, min_length=1, max_length=1024)
    """The regular expression of builtin regex, in Python's syntax."""
    weight: float = 1
    """The factor of this grader's result in an answer's score, which is the weighted sum over all graders."""
    timeout_seconds: int = Field(default=120, ge=1, le=3600)
    """The time limit for one call of the grader."""

    @property
    def name(self) -> str:
        return self.builtin or (self.function.rpartition(":")[2] if self.function else "reward-model")

    @field_validator("model")
    @classmethod
    def _readable(cls, uri: str | None) -> str | None:
        if uri is not None:
            parse_uri(uri, MODEL_SCHEMES)
        return uri

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"it is not a regular expression: {error}") from error
        return pattern

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.builtin, self.function, self.model)) != 1:
            raise ValueError(_ONE_KIND)
        if (self.pattern is not None) != (self.builtin == "regex"):
            raise ValueError(_PATTERN_WITH_REGEX)
        return self


class GenerationSpec(ApiModel):
    """How the model generates answers, for graders or for training."""

    max_new_tokens: Annotated[int, Edit.NEVER, Affects.RESULT] = Field(default=256, ge=1, le=1_048_576)
    """The most tokens in one answer, including its end token. A longer answer is truncated, and graded as it is."""
    temperature: Annotated[float, Edit.NEVER, Affects.RESULT] = Field(default=1, gt=0, le=100)
    """The temperature at which answers are sampled for training. Held-out answers are always greedy."""
