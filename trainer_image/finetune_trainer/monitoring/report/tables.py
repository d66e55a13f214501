"""What the report and `finetune report` say about runs, as rows of text with one column for each run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from finetune_api.base import ApiModel
from finetune_trainer.output.metrics import StepMetrics, metric_label
from finetune_trainer.output.record import RunRecord


@dataclass(frozen=True)
class Run:
    record: RunRecord
    history: Sequence[StepMetrics]

    def last_named_metrics(self) -> dict[str, float]:
        """The last value that a step recorded for each of the objective's own metrics."""
        return {name: value for step in self.history for name, value in step.named.items()}


@dataclass(frozen=True)
class TableRow:
    label: str
    cells: list[str]

    @property
    def differs(self) -> bool:
        return len(set(self.cells)) > 1


class RunSummary(ApiModel):
    name: str
    finished: bool
    steps: int
    total_steps: int
    eval_loss_before: float | None
    eval_loss: float | None
    loss: float | None
    tokens_per_second: float | None
    mfu: float | None
    restarts: int
    data_hash: str
    metrics: dict[str, float]
    eval_metrics_before: dict[str, float]


def summarize(run: Run) -> RunSummary:
    record, history = run.record, run.history
    utilization = [step.mfu for step in history if step.mfu is not None]
    eval_losses = [step.eval_loss for step in history if step.eval_loss is not None]
    return RunSummary(
        name=record.name,
        finished=record.export is not None,
        steps=len(history),
        total_steps=record.total_steps,
        eval_loss_before=record.eval_loss_before,
        eval_loss=eval_losses[-1] if eval_losses else None,
        loss=history[-1].loss if history else None,
        tokens_per_second=median(step.tokens_per_second for step in history) if history else None,
        mfu=median(utilization) if utilization else None,
        restarts=len(record.starts) - 1,
        data_hash=record.data_hash,
        metrics=run.last_named_metrics(),
        eval_metrics_before=record.eval_metrics_before,
    )


def results(run: Run) -> dict[str, str]:
    summary = summarize(run)
    before, after = summary.eval_loss_before, summary.eval_loss
    change = after / before - 1 if before and after is not None else None
    figures = {
        "Held-out loss before": (before, ".4f"),
        "Held-out loss after": (after, ".4f"),
        "Change": (change, "+.1%"),
        "Last training loss": (summary.loss, ".4f"),
    }
    for name, value in summary.eval_metrics_before.items():
        label = metric_label(name).capitalize()
        figures[f"{label} before"] = (value, ".4f")
        figures[f"{label} after"] = (summary.metrics.get(name), ".4f")
    for name, value in summary.metrics.items():
        if name not in summary.eval_metrics_before:
            figures[f"Last {metric_label(name)}"] = (value, ".4f")
    figures["Median tokens/s"] = (summary.tokens_per_second, ",.0f")
    figures["Median MFU"] = (summary.mfu, ".0%")
    return {
        "Steps": f"{summary.steps:,} of {summary.total_steps:,}" + ("" if summary.finished else ", not exported"),
        **{label: format(value, style) for label, (value, style) in figures.items() if value is not None},
        "Hardware": run.record.starts[-1].hardware,
        "Restarts": str(summary.restarts),
    }


def settings(run: Run) -> dict[str, str]:
    return dict(_flattened({key: run.record.spec.get(key, {}) for key in ("model", "dataset", "lora", "training")}))


def data(run: Run) -> dict[str, str]:
    return dict(_flattened(run.record.facts.data.to_wire())) | {"hash": run.record.data_hash}


def plan(run: Run) -> dict[str, str]:
    return dict(_flattened(run.record.plan))


def runtime(run: Run) -> dict[str, str]:
    return dict(_flattened(run.record.runtime.to_wire()))


def starts(run: Run) -> dict[str, str]:
    return {
        f"Start {number}": f"{start.time:%Y-%m-%d %H:%M:%S} UTC, from step {start.from_step:,}, on {start.hardware}"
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
        return "These runs differ in their data, tokenizer or held-out rows, so their losses may not be comparable."
    if all(run.record.eval_loss_before is None for run in runs):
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
