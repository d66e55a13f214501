"""report.html: no scripts and no outside files, so it opens anywhere and shows users' text only as text."""

from collections.abc import Callable, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from finetune_trainer.monitoring.report import charts, tables
from finetune_trainer.monitoring.report.tables import Run
from finetune_trainer.output.metrics import StepMetrics

REPORT_NAME = "report.html"
MAX_RUNS = 8
"""One for each colour."""

_CURVES: dict[str, Callable[[StepMetrics], float | None]] = {
    "Training loss": lambda step: step.loss,
    "Gradient norm": lambda step: step.grad_norm,
    "Tokens per second": lambda step: step.tokens_per_second,
    "Learning rate": lambda step: step.learning_rate,
}
_SECTIONS = {
    "Settings": tables.settings,
    "Data": tables.data,
    "Plan": tables.plan,
    "What ran": tables.runtime,
    "Starts and restarts": tables.starts,
    "Versions": tables.versions,
}


def render_report(runs: Sequence[Run]) -> str:
    environment = Environment(
        loader=PackageLoader("finetune_trainer.monitoring.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        names=[run.record.name for run in runs],
        caveat=tables.caveat(runs),
        results=tables.side_by_side(runs, tables.results),
        charts=_charts(runs),
        sections={title: tables.side_by_side(runs, section) for title, section in _SECTIONS.items()},
        frame=charts,
    )


def _charts(runs: Sequence[Run]) -> list[charts.Chart]:
    series = {"Held-out loss": [_held_out(run) for run in runs]}
    series |= {title: [_points(run, read) for run in runs] for title, read in _CURVES.items()}
    last_step = max(run.record.total_steps for run in runs)
    restarts = [start.from_step for start in runs[0].record.starts[1:]] if len(runs) == 1 else []
    return [chart for title, lines in series.items() if (chart := charts.line_chart(title, lines, last_step, restarts))]


def _points(run: Run, read: Callable[[StepMetrics], float | None]) -> list[charts.Point]:
    return [(step.step, value) for step in run.history if (value := read(step)) is not None]


def _held_out(run: Run) -> list[charts.Point]:
    before = run.record.eval_loss_before
    return ([] if before is None else [(0, before)]) + _points(run, lambda step: step.eval_loss)
