"""Renders report.html. It has no scripts or external files, so it opens anywhere, and it escapes users' text."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from finetune_api.metrics import ANSWER_PROBLEMS, HIGHEST_ACCURACY, HIGHEST_SCORE, REWARD, metric_title
from finetune_api.printable import printable
from finetune_api.progress import without_ties
from finetune_api.verdict import is_worse
from finetune_trainer.monitoring.report import answers, charts, tables
from finetune_trainer.monitoring.report.tables import Run

MAX_RUNS = 8
"""The most runs on one page, which is the number of colours that it has."""

_FIRST_CHARTS = {
    REWARD: "Reward",
    HIGHEST_SCORE.name: "Held-out score",
    HIGHEST_ACCURACY.name: "Held-out accuracy",
    "evalLoss": "Held-out loss",
    "loss": "Training loss",
}
_OTHER_CHARTS = {"gradNorm": "Gradient norm", "tokensPerSecond": "Tokens per second", "learningRate": "Learning rate"}
_SECTIONS = {
    "Settings": tables.settings,
    "Data": tables.data,
    "Plan": tables.plan,
    "What ran": tables.runtime,
    "Starts and restarts": tables.starts,
    "Versions": tables.versions,
}


@cache
def page_template() -> Template:
    """Compiles the page and the templates that it uses once for all reports."""
    environment = Environment(
        loader=PackageLoader("finetune_trainer.monitoring.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.globals["words"] = answers
    for name in environment.list_templates(extensions=["jinja"]):
        environment.get_template(name)
    return environment.get_template("page.html.jinja")


def render_report(runs: Sequence[Run]) -> str:
    page = page_template().render(
        names=[run.record.name for run in runs],
        caveat=tables.caveat(runs),
        headlines=[(tables.headline(run), is_worse(run.progress())) for run in runs],
        differences=tables.differences(runs),
        before_and_after=tables.before_and_after(runs[0]) if len(runs) == 1 else [],
        before_and_after_header=tables.BEFORE_AND_AFTER,
        results=tables.results_of(runs),
        records=[run.record for run in runs],
        worst_examples=[run.record.worst_examples for run in runs],
        charts=_charts(runs),
        sections={title: tables.side_by_side(runs, section) for title, section in _SECTIONS.items()},
        frame=charts,
    )
    return printable(page)


def _charts(runs: Sequence[Run]) -> list[charts.Chart]:
    named = {name: metric_title(name) for run in runs for name in run.last_named_metrics()}
    curves = [_curves(run) for run in runs]
    last_step = max(run.record.last_step for run in runs)
    if not last_step:
        return []
    restarts = [start.from_step for start in runs[0].record.starts[1:]] if len(runs) == 1 else []
    drawn = (
        charts.line_chart(title, [of_run[name] for of_run in curves], last_step, restarts)
        for name, title in (_FIRST_CHARTS | named | _OTHER_CHARTS).items()
        if name not in ANSWER_PROBLEMS or any(value for of_run in curves for _, value in of_run[name])
    )
    return [chart for chart in drawn if chart]


def _curves(run: Run) -> defaultdict[str, list[charts.Point]]:
    """Returns each metric's points by its name in metrics.jsonl. Values from before training are at step 0."""
    curves: defaultdict[str, list[charts.Point]] = defaultdict(list)
    for name, value in without_ties(run.record.held_out_before.by_name()).items():
        curves[name].append((0, value))
    for metrics in run.history:
        for name, value in without_ties(metrics.to_wire()).items():
            curves[name].append((metrics.step, value))
    return curves
