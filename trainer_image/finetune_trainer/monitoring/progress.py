"""The latest state of the run. The training loop writes it, and the HTTP server's threads read it."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from finetune_api.metrics import LOWEST_LOSS, REWARD
from finetune_api.progress import (
    CheckpointReport,
    Progress,
    RuntimeReport,
    RunWarning,
    ScoreReport,
    ScoringProgress,
    StepProgress,
    metric_fields,
)
from finetune_trainer.monitoring.run_warnings import RunWarnings
from finetune_trainer.output.metrics import HeldOutMetrics, StepMetrics, progress_fields

_RECENT_STEPS = 50
"""The number of recent steps from whose pace the remaining time is estimated."""


class ProgressState:
    def __init__(self) -> None:
        self.latest: StepMetrics | None = None
        self.checkpoint: CheckpointReport | None = None
        self.tokens = 0
        self.named_metrics: dict[str, float] = {}
        """The latest value of each of the objective's own metrics."""
        self.tracker_problems: Callable[[], list[str]] = list
        """A function that lists tracker problems. Each report calls it, since a tracker can fail at any time."""
        self._before = self._held_out = HeldOutMetrics()
        self.best_metric = LOWEST_LOSS
        self._scoring: tuple[str, ScoringProgress] | None = None
        self._ended_by: str | None = None
        self._exported_step: int | None = None
        self._score: ScoreReport | None = None
        self._total_steps: int | None = None
        self._runtime: RuntimeReport | None = None
        self._resumed_from: int | None = None
        self._step_ends: deque[float] = deque(maxlen=_RECENT_STEPS + 1)
        self._seconds_per_step: float | None = None
        self._first_reward: float | None = None
        self._warnings = RunWarnings(0)

    def start(
        self, runtime: RuntimeReport, total_steps: int, before: HeldOutMetrics, history: Sequence[StepMetrics]
    ) -> None:
        """Starts reporting. `before` was measured before step 1, and `history` holds the steps before a resume."""
        self._runtime = runtime
        self._scoring = None
        self._total_steps = total_steps
        self._resumed_from = len(history) or None
        self._before = self._held_out = before
        self.named_metrics = before.named
        self._warnings = RunWarnings(total_steps)
        for metrics in history:
            self._update(metrics)

    def start_clock(self) -> None:
        self._step_ends.append(time.monotonic())

    def record_step(self, metrics: StepMetrics) -> list[RunWarning]:
        """Returns the warnings that this step adds."""
        self._step_ends.append(time.monotonic())
        if len(self._step_ends) > 1:
            self._seconds_per_step = (self._step_ends[-1] - self._step_ends[0]) / (len(self._step_ends) - 1)
        return self._update(metrics)

    def record_scoring(self, name: str, description: str, percent: int, total_steps: int) -> None:
        self._scoring = name, ScoringProgress(description=description, percent=percent)
        self._total_steps = total_steps

    def record_checkpoint(self, checkpoint: CheckpointReport) -> None:
        self.checkpoint = checkpoint

    def finish(
        self, ended_by: str | None, exported_step: int, held_out: HeldOutMetrics, score: ScoreReport | None = None
    ) -> StepProgress:
        """Records the end of the run and returns the final progress.

        `held_out` and `score` were measured at the exported step, which is 0 in a job that only evaluates.
        """
        self._ended_by = ended_by
        self._exported_step = exported_step or None
        self._score = score
        self._held_out = held_out
        self._seconds_per_step = 0
        progress = self._step_progress()
        assert progress is not None
        return progress

    @property
    def progress(self) -> Progress:
        runtime = self._runtime
        if runtime and (problems := self.tracker_problems()):
            runtime = runtime.model_copy(update={"tracker_problems": problems})
        return Progress(
            runtime=runtime,
            progress=self._step_progress(),
            checkpoint=self.checkpoint,
            resumed_from_step=self._resumed_from,
        )

    def _update(self, metrics: StepMetrics) -> list[RunWarning]:
        self.latest = metrics
        self.tokens += metrics.tokens
        if metrics.step == 1:
            self._first_reward = metrics.named.get(REWARD)
        # This makes a new dict, because another thread may be iterating over the old one.
        self.named_metrics = self.named_metrics | metrics.named
        if metrics.was_evaluated:
            self._held_out = metrics.held_out
        return self._warnings.add(metrics, self._first_reward)

    def _step_progress(self) -> StepProgress | None:
        if self._total_steps is None:
            return None
        latest = self.latest
        step = latest.step if latest else 0
        seconds_left = None
        if self._seconds_per_step is not None:
            seconds_left = round(self._seconds_per_step * (self._total_steps - step))
        metrics = latest.named_in_training if latest else {}
        progress = StepProgress(
            step=step,
            total_steps=self._total_steps,
            loss=latest.loss if latest else None,
            tokens_per_second=latest.tokens_per_second if latest else None,
            first_reward=self._first_reward,
            seconds_left=seconds_left,
            metrics=metrics or None,
            best_metric=self.best_metric,
            score=self._score,
            warnings=self._warnings.given or None,
            ended_by=self._ended_by,
            exported_step=self._exported_step,
        )
        fields = progress_fields(self._before, self._held_out) | metric_fields(metrics)
        if running_pass := self._scoring:
            name, scoring = running_pass
            fields |= {"scoring": scoring, **metric_fields({f"{name}Percent": scoring.percent})}
        return progress.model_copy(update=fields)
