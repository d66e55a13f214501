"""What the report and `finetune report` say about runs, as rows of text with one column for each run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median
from typing import Any

from finetune_api.base import ApiModel
from finetune_api.metrics import ANSWER_PROBLEMS, REWARD, metric_format, metric_label, metric_title
from finetune_api.progress import ScoreReport, StepProgress, for_display, without_ties
from finetune_api.verdict import ending_summary, held_out_verdict, is_worse, omission_summary, reward_summary
from finetune_trainer.output.answer_summary import GraderMean
from finetune_trainer.output.label_results import LabelResults
from finetune_trainer.output.metrics import HeldOutMetrics, StepMetrics, held_out_at, progress_fields
from finetune_trainer.output.record import RunRecord

BEFORE_AND_AFTER = ("Before", "After")


@dataclass(frozen=True)
class Run:
    record: RunRecord
    history: Sequence[StepMetrics]

    @property
    def held_out_after(self) -> HeldOutMetrics:
        """The evaluation of the exported step, or else the latest one."""
        if not self.record.total_steps:
            return self.record.held_out_before
        return held_out_at(self.history, self.record.exported_step)

    @property
    def held_out_step(self) -> int | None:
        """The step at which `held_out_after` was measured."""
        steps = self.history[: self.record.exported_step]
        return next((metrics.step for metrics in reversed(steps) if metrics.was_evaluated), None)

    def last_named_metrics(self) -> dict[str, float]:
        """Returns the last value of each of the objective's metrics. Held-out values come from the exported step."""
        last = {name: value for step in self.history for name, value in step.named.items()}
        return for_display(last | self.held_out_after.named)

    def progress(self) -> StepProgress:
        """Returns the run's progress with its held-out figures filled in, since a stored run.json may lack some."""
        record = self.record
        final = record.final.progress if record.final else None
        progress = final or StepProgress(
            step=len(self.history), total_steps=record.total_steps, best_metric=record.best_metric
        )
        score = {"score": record.answers.score} if record.answers else {}
        return progress.model_copy(update=progress_fields(record.held_out_before, self.held_out_after) | score)

    def usage(self) -> tuple[float, float]:
        """Returns seconds and GPU-hours over all attempts. A killed attempt counts only for its saved steps."""
        starts = self.record.starts
        ends = [*(start.from_step for start in starts[1:]), len(self.history)]
        total_seconds = gpu_hours = 0.0
        for start, end in zip(starts, ends, strict=True):
            steps = self.history[start.from_step : end]
            seconds = start.seconds or sum(step.tokens / step.tokens_per_second for step in steps)
            count, _, device = start.hardware.partition(" x ")
            total_seconds += seconds
            if device != "CPU":
                gpu_hours += int(count) * seconds / 3600
        return total_seconds, gpu_hours


@dataclass(frozen=True)
class TableRow:
    label: str
    cells: list[str]

    @property
    def differs(self) -> bool:
        return len(set(self.cells)) > 1


class RunSummary(ApiModel):
    name: str
    submitter: str | None
    resumed_by: list[str | None] | None
    """The other submitters whose jobs have continued the run. None in the list stands for one that is unknown."""
    verdict: str
    score: ScoreReport | None
    finished: bool
    steps: int
    total_steps: int
    eval_loss_before: float | None
    eval_loss: float | None
    eval_step: int | None
    loss: float | None
    tokens_per_second: float | None
    mfu: float | None
    starts: int
    restarts: int
    """The number of starts after a crash or a kill. An attempt that was suspended or stopped is not counted."""
    data_hash: str
    metrics: dict[str, float]
    eval_metrics_before: dict[str, float]
    worse_than_base: bool
    exported_step: int | None
    seconds: float
    gpu_hours: float
    graders: dict[str, GraderMean] | None
    labels: LabelResults | None


def summarize(run: Run) -> RunSummary:
    record, history = run.record, run.history
    utilization = [step.mfu for step in history if step.mfu is not None]
    seconds, gpu_hours = run.usage()
    return RunSummary(
        name=record.name,
        submitter=record.submitter,
        resumed_by=_resumed_by(record) or None,
        finished=record.export is not None,
        steps=len(history),
        total_steps=record.total_steps,
        eval_loss_before=record.eval_loss_before,
        eval_loss=run.held_out_after.loss,
        eval_step=run.held_out_step,
        loss=history[-1].loss if history else None,
        tokens_per_second=median(step.tokens_per_second for step in history) if history else None,
        mfu=median(utilization) if utilization else None,
        starts=len(record.starts),
        restarts=sum(start.seconds is None for start in record.starts[:-1]),
        data_hash=record.data_hash,
        metrics=run.last_named_metrics(),
        eval_metrics_before=for_display(record.eval_metrics_before),
        verdict=_verdict(run),
        score=run.progress().score,
        worse_than_base=is_worse(run.progress()),
        exported_step=record.exported_step if record.export else None,
        seconds=seconds,
        gpu_hours=gpu_hours,
        graders=record.answers.graders if record.answers else None,
        labels=record.answers.labels if record.answers else None,
    )


def _resumed_by(record: RunRecord) -> list[str | None]:
    resumes = [*takewhile(lambda start: start.from_step, reversed(record.starts))]
    return [name for name in dict.fromkeys(start.submitter for start in reversed(resumes)) if name != record.submitter]


def submitters_text(submitter: str | None, resumed_by: Sequence[str | None] | None) -> str | None:
    """Returns who ran a run, such as "ann, resumed by bob", or None if nobody is known."""
    if not resumed_by:
        return submitter
    return f"{submitter or 'unknown'}, resumed by {' and '.join(name or 'unknown' for name in resumed_by)}"


def _verdict(run: Run) -> str:
    progress = run.progress()
    judged = held_out_verdict(progress, run.record.facts) or "No held-out rows show whether training helped."
    sentences = [reward_summary(progress), judged, omission_summary(run.record.facts), ending_summary(progress)]
    sentences += [warning.message for warning in progress.warnings or ()]
    if run.record.export is None and not progress.total_steps:
        sentences.append("The evaluation has not finished.")
    elif run.record.export is None:
        sentences.append(f"The run has not finished: it is at step {progress.step:,} of {progress.total_steps:,}.")
        if run.held_out_step not in (None, progress.step):
            sentences.append(f"It was last evaluated at step {run.held_out_step:,}.")
    return " ".join(filter(None, sentences))


def headline(run: Run) -> str:
    """Returns the verdict, the duration and the GPU-hours as text."""
    summary = summarize(run)
    cost = f" and {_gpu_hours(summary)} GPU-hours" if summary.gpu_hours else " on CPU, and no GPU-hours"
    return f"{summary.verdict} It took {_duration(summary)}{cost}."


def _duration(summary: RunSummary) -> str:
    minutes, seconds = divmod(round(summary.seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _gpu_hours(summary: RunSummary) -> str:
    return f"{summary.gpu_hours:,.0f}" if summary.gpu_hours >= 100 else f"{summary.gpu_hours:.3g}"


def before_and_after(run: Run) -> list[TableRow]:
    """Returns the held-out figures of a run that trains, in the columns `BEFORE_AND_AFTER`."""
    figures = _held_out_figures(run) if run.record.total_steps else {}
    return [TableRow(label, list(cells)) for label, cells in figures.items()]


def results_of(runs: Sequence[Run]) -> list[TableRow]:
    """Returns the results in one column for each run. They leave out what `before_and_after` shows for a single run."""

    def held_out(run: Run) -> dict[str, str]:
        figures = _held_out_figures(run)
        if not run.record.total_steps:
            return {label: after for label, (_, after) in figures.items()}
        return {label: " \u2192 ".join(cells) for label, cells in figures.items()} if len(runs) > 1 else {}

    return [*side_by_side(runs, held_out), *side_by_side(runs, _results)]


def _held_out_figures(run: Run) -> dict[str, tuple[str, str]]:
    """Returns each held-out figure before and after training, by its label."""
    figures = {}
    if (score := run.progress().score) and score.right is not None:
        right_before = f"{score.right_before:,} of {score.graded_before:,}"
        figures["Right answers"] = (right_before, f"{score.right:,} of {score.graded:,}")
    sides = run.record.held_out_before.by_name(), run.held_out_after.by_name()
    for name in for_display(dict.fromkeys([*sides[0], *sides[1]], 1)):
        if name not in ANSWER_PROBLEMS or any(side.get(name) for side in sides):
            figures[metric_title(name)] = (_figure(name, sides[0]), _figure(name, sides[1]))
    if (labels := run.record.answers and run.record.answers.labels) and not labels.head:
        title = "Invented labels" if labels.includes_trained_labels else "Answers outside held-out labels"
        figures[title] = (f"{labels.invented_before:,}", f"{labels.invented:,}")
    return figures


def _figure(name: str, metrics: dict[str, float]) -> str:
    if name not in metrics:
        return "-"
    return format(metrics[name], metric_format(name)) if name in without_ties(metrics) else "all tied"


def _results(run: Run) -> dict[str, str]:
    summary = summarize(run)
    figures: dict[str, tuple[float | None, str]] = {
        "Evaluated at step": (summary.eval_step, ","),
        "Last reward": (summary.metrics.get(REWARD), metric_format(REWARD)),
        "Last training loss": (summary.loss, ".4f"),
    }
    held_out = run.record.eval_metrics_before | run.held_out_after.named
    for name, value in summary.metrics.items():
        if name not in held_out and (value or name not in ANSWER_PROBLEMS):
            figures[f"Last {metric_label(name)}"] = (value, metric_format(name))
    if summary.exported_step != summary.steps:
        figures["Exported step"] = (summary.exported_step, ",")
    figures["Median tokens/s"] = (summary.tokens_per_second, ",.0f")
    figures["Median MFU"] = (summary.mfu, ".0%")
    steps = f"{summary.steps:,} of {summary.total_steps:,}" + ("" if summary.finished else ", not exported")
    submitters = submitters_text(summary.submitter, summary.resumed_by)
    return {
        "Steps": steps if summary.total_steps else "0, evaluation only",
        **{label: format(value, style) for label, (value, style) in figures.items() if value is not None},
        "Duration": _duration(summary),
        "GPU-hours": _gpu_hours(summary),
        "Hardware": run.record.starts[-1].hardware,
        "Starts": str(summary.starts),
        **({"Submitter": submitters} if submitters else {}),
    }


def settings(run: Run) -> dict[str, str]:
    spec, parent = run.record.spec, run.record.parent
    sections = {key: spec.get(key, {}) for key in ("model", "dataset", "lora", "training")}
    sections["output"] = {"select": spec["output"].get("select", "last")}
    if not run.record.total_steps:
        sections |= {"training": {key: spec["training"][key] for key in ("objective", "maxSteps")}, "output": {}}
    sections["graders"] = {str(number): grader for number, grader in enumerate(spec.get("graders", ()), start=1)}
    sections |= {key: spec.get(key, {}) for key in ("code", "generation")}
    if parent and parent.name:
        sections["continues from"] = f"{parent.name}, step {parent.step:,}"
    return dict(_flattened(sections))


def differences(runs: Sequence[Run]) -> list[TableRow]:
    return [row for row in side_by_side(runs, settings) if row.differs]


def data(run: Run) -> dict[str, str]:
    return dict(_flattened(run.record.facts.data.to_wire())) | {"hash": run.record.data_hash}


def plan(run: Run) -> dict[str, str]:
    return dict(_flattened(run.record.plan))


def runtime(run: Run) -> dict[str, str]:
    return dict(_flattened(run.record.runtime.to_wire()))


def starts(run: Run) -> dict[str, str]:
    return {
        f"Start {number}": f"{start.time:%Y-%m-%d %H:%M:%S} UTC, from step {start.from_step:,}, on {start.hardware}"
        + (f", by {start.submitter}" if start.submitter else "")
        for number, start in enumerate(run.record.starts, start=1)
    }


def versions(run: Run) -> dict[str, str]:
    return run.record.versions | {"model": run.record.model_commit or run.record.model_hash}


def side_by_side(runs: Sequence[Run], section: Callable[[Run], dict[str, str]]) -> list[TableRow]:
    columns = [section(run) for run in runs]
    labels = dict.fromkeys(label for column in columns for label in column)
    return [TableRow(label, [column.get(label, "-") for column in columns]) for label in labels]


def caveat(runs: Sequence[Run]) -> str | None:
    if len({run.record.data_hash for run in runs}) > 1:
        return "These runs differ in their data, tokenizer or held-out rows, so their results may not be comparable."
    graded = [run.record for run in runs if "graders" in run.record.spec]
    graders = [(record.spec["graders"], record.code_hash, record.graded_rows_hash) for record in graded]
    if any(of_run != graders[0] for of_run in graders):
        return "These runs differ in their graders or expected answers, so their scores may not be comparable."
    steps = {run.record.name: run.held_out_step for run in runs if run.held_out_step}
    if len(set(steps.values())) > 1 and any(run.record.export is None for run in runs):
        named = ", ".join(f"step {step:,} of {name}" for name, step in steps.items())
        return f"Not all of these runs have finished, and their held-out figures are from different steps: {named}."
    if all(run.record.held_out_before.is_empty for run in runs):
        return "No rows were held out. Set dataset.evalFraction or dataset.evalUri to see whether training helped."
    return None


def _flattened(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield prefix + key, "\n".join(map(str, value)) or "none"
        elif isinstance(value, bool):
            yield prefix + key, str(value).lower()
        else:
            yield prefix + key, str(value)
