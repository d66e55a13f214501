"""metrics.jsonl: exactly one line for each step."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from finetune_api.base import ApiModel
from finetune_api.metrics import held_out_name
from finetune_api.progress import metric_fields
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.growing_file import GrowingFile

METRICS_NAME = "metrics.jsonl"
_UPLOAD_SECONDS = 30
_HELD_OUT = re.compile("eval[A-Z]")


class StepMetrics(ApiModel):
    """One line of the file. An objective's own metrics are extra fields, under their camelCase names."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    trained_tokens: int
    tokens_per_second: float
    mfu: float | None = None
    eval_loss: float | None = None

    @property
    def named(self) -> dict[str, float]:
        """The objective's own metrics, both of the step and of the held-out rows."""
        return self.__pydantic_extra__

    def with_named(self, metrics: Mapping[str, float]) -> Self:
        own_fields = set(map(to_camel, type(self).model_fields))
        if taken := own_fields & metrics.keys():
            raise ValueError(f"an objective may not name a metric {min(taken)}, which {METRICS_NAME} already has")
        return self.model_validate(self.to_wire() | _finite(metrics))

    def with_held_out(self, held_out: "HeldOutMetrics") -> Self:
        return self.model_copy(update={"eval_loss": held_out.loss}).with_named(held_out.named)

    @property
    def named_in_training(self) -> dict[str, float]:
        return {name: value for name, value in self.named.items() if not _HELD_OUT.match(name)}

    @property
    def held_out(self) -> "HeldOutMetrics":
        return HeldOutMetrics(self.eval_loss, {name: v for name, v in self.named.items() if _HELD_OUT.match(name)})

    @property
    def was_evaluated(self) -> bool:
        return not self.held_out.is_empty

    def to_line(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


@dataclass(frozen=True)
class HeldOutMetrics:
    """What one evaluation measured. Without held-out rows, it is empty."""

    loss: float | None = None
    named: dict[str, float] = field(default_factory=dict)
    """The objective's own held-out metrics. The keys start with `eval`, as in metrics.jsonl."""

    @classmethod
    def of(cls, loss: float | None, metrics: Mapping[str, float]) -> Self:
        return cls(loss, {held_out_name(name): value for name, value in _finite(metrics).items()})

    @property
    def is_empty(self) -> bool:
        """Held-out prompts give a score but no loss."""
        return self.loss is None and not self.named

    def updated(self, other: "HeldOutMetrics") -> "HeldOutMetrics":
        """Returns these metrics with the named ones of `other` laid over them."""
        return HeldOutMetrics(self.loss, self.named | other.named)

    def by_name(self) -> dict[str, float]:
        return self.named if self.loss is None else {"evalLoss": self.loss, **self.named}


def held_out_at(history: Sequence[StepMetrics], step: int | None = None) -> HeldOutMetrics:
    """Returns the latest evaluation up to `step`, or the latest of all if `step` is None."""
    evaluated = (metrics.held_out for metrics in reversed(history[:step]) if metrics.was_evaluated)
    return next(evaluated, HeldOutMetrics())


def progress_fields(before: HeldOutMetrics, after: HeldOutMetrics) -> dict[str, Any]:
    """Returns the held-out fields of `StepProgress`."""
    values = after.by_name() | {f"{name}Before": value for name, value in before.by_name().items()}
    return {"eval_metrics": after.named or None, "eval_metrics_before": before.named or None, **metric_fields(values)}


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    """Drops the metrics that are not finite, such as a mean over nothing, because JSON has no NaN."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def parse_metrics(content: bytes) -> list[StepMetrics]:
    """Parses metrics.jsonl. A last line without a newline is still being written, and is left out."""
    history = []
    for number, line in enumerate(content.split(b"\n")[:-1], start=1):
        try:
            history.append(StepMetrics.model_validate_json(line))
        except ValidationError as error:
            problem = f"line {number} of {METRICS_NAME} is not a step's metrics"
            raise ValueError(f"{problem}; each checkpoint holds a copy of that file to restore it from") from error
    return history


class MetricsFile:
    """Replaces the file with the steps of the checkpoint that was resumed, then adds this attempt's."""

    def __init__(self, attempt: OutputAttempt, history: Sequence[StepMetrics]) -> None:
        self.content = bytearray(b"".join(metrics.to_line() for metrics in history))
        self._file = GrowingFile(attempt, METRICS_NAME, [bytes(self.content)])
        self._upload_at = 0.0

    def add(self, metrics: StepMetrics) -> None:
        line = metrics.to_line()
        self.content += line
        self._file.add(line)
        if time.monotonic() >= self._upload_at:
            self._file.upload()
            self._upload_at = time.monotonic() + _UPLOAD_SECONDS

    def close(self) -> None:
        self._file.close()
