"""metrics.jsonl: exactly one line for each step."""

import time
from collections.abc import Sequence

from pydantic import ConfigDict

from finetune_api.base import ApiModel
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.output.attempts import Attempt
from finetune_trainer.output.files import make_folder

METRICS_NAME = "metrics.jsonl"
_UPLOAD_SECONDS = 30


class StepMetrics(ApiModel):
    model_config = ConfigDict(extra="ignore")

    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    trained_tokens: int
    tokens_per_second: float
    mfu: float | None = None
    eval_loss: float | None = None

    def to_line(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


def parse_metrics(content: bytes) -> list[StepMetrics]:
    """A last line without its newline is still being written."""
    return [StepMetrics.model_validate_json(line) for line in content.split(b"\n")[:-1]]


class MetricsFile:
    """Replaces the file with the steps of the checkpoint that was resumed, then adds this attempt's."""

    def __init__(self, attempt: Attempt, history: Sequence[StepMetrics]) -> None:
        self._attempt = attempt
        self._path = attempt.output / METRICS_NAME
        self.content = bytearray(b"".join(metrics.to_line() for metrics in history))
        self._upload_at = 0.0
        self._stream = None
        if is_local(self._path):
            # Appending through the handle, never by name, keeps a superseded attempt out of its successor's file.
            staged = attempt.staging / "live-metrics.jsonl"
            make_folder(staged.parent)
            self._stream = staged.open("wb")
            self._stream.write(self.content)
            self._stream.flush()
            attempt.promote(staged, self._path)
        else:
            self._upload()

    def add(self, metrics: StepMetrics) -> None:
        line = metrics.to_line()
        self.content += line
        if self._stream:
            self._stream.write(line)
            self._stream.flush()
        elif time.monotonic() >= self._upload_at:
            self._upload()
            self._upload_at = time.monotonic() + _UPLOAD_SECONDS

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        else:
            self._upload()

    def _upload(self) -> None:
        self._attempt.publish(self._path, bytes(self.content))
