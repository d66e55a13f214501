"""The latest state of the run, written by the loop and read by other threads."""

import time
from collections import deque
from collections.abc import Sequence

from finetune_api.progress import CheckpointReport, Progress, RuntimeReport, StepProgress
from finetune_trainer.output.metrics import StepMetrics

_RECENT_STEPS = 50


class ProgressState:
    def __init__(self) -> None:
        self.latest: StepMetrics | None = None
        self.checkpoint: CheckpointReport | None = None
        self.tokens = 0
        self.eval_loss: float | None = None
        self.total_steps: int | None = None
        self._runtime: RuntimeReport | None = None
        self._resumed_from: int | None = None
        self._step_ends: deque[float] = deque(maxlen=_RECENT_STEPS + 1)
        self._seconds_per_step: float | None = None

    def start(self, runtime: RuntimeReport, total_steps: int, history: Sequence[StepMetrics]) -> None:
        self._runtime, self.total_steps = runtime, total_steps
        self._resumed_from = len(history) or None
        for metrics in history:
            self._show(metrics)

    def start_clock(self) -> None:
        self._step_ends.append(time.monotonic())

    def show_step(self, metrics: StepMetrics) -> None:
        self._step_ends.append(time.monotonic())
        if len(self._step_ends) > 1:
            self._seconds_per_step = (self._step_ends[-1] - self._step_ends[0]) / (len(self._step_ends) - 1)
        self._show(metrics)

    def show_checkpoint(self, checkpoint: CheckpointReport) -> None:
        self.checkpoint = checkpoint

    @property
    def progress(self) -> Progress:
        return Progress(
            runtime=self._runtime,
            progress=self._step_progress(),
            checkpoint=self.checkpoint,
            resumed_from_step=self._resumed_from,
        )

    def _show(self, metrics: StepMetrics) -> None:
        self.latest = metrics
        self.tokens += metrics.tokens
        if metrics.eval_loss is not None:
            self.eval_loss = metrics.eval_loss

    def _step_progress(self) -> StepProgress | None:
        latest, total, pace = self.latest, self.total_steps, self._seconds_per_step
        if total is None:
            return None
        step = latest.step if latest else 0
        return StepProgress(
            step=step,
            total_steps=total,
            loss=latest.loss if latest else None,
            eval_loss=self.eval_loss,
            tokens_per_second=latest.tokens_per_second if latest else None,
            seconds_left=None if pace is None else round(pace * (total - step)),
        )
