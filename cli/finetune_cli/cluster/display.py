"""Shows the progress of jobs: a live panel on a terminal, or one line for each change in a pipe."""

from collections.abc import Sequence
from typing import Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from finetune_api.metrics import ANSWER_PROBLEMS, MACRO_F1, REWARD, held_out_name, metric_format, metric_label
from finetune_api.printable import printable
from finetune_api.progress import StepProgress, without_ties
from finetune_api.verdict import short_score
from finetune_client.cluster import Object

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 40
_PHASE_STYLES = {"Running": "cyan", "Succeeded": "green", "Failed": "red", "Restarting": "yellow"}


def sparkline(values: Sequence[float], width: int = _WIDTH) -> str:
    """Draws the values as a line of bars. A long series is averaged down to `width` bars."""
    bars = min(width, len(values))
    buckets = [values[bar * len(values) // bars : (bar + 1) * len(values) // bars] for bar in range(bars)]
    means = [sum(bucket) / len(bucket) for bucket in buckets]
    low, high = min(means, default=0), max(means, default=0)
    heights = [(mean - low) / (high - low or 1) for mean in means]
    return "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)


class Display:
    def __init__(self, stream: TextIO, *, with_names: bool = False) -> None:
        self._with_names = with_names
        self._console = Console(file=stream, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_interactive else None
        self._curves: dict[tuple[str, str], dict[int, float]] = {}
        """The values by step, for a job's name and a field of its progress."""
        self._last_lines: dict[str, str] = {}

    def __enter__(self) -> "Display":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def note(self, text: str, *, warning: bool = False) -> None:
        self._console.print(Text(printable(text), style="yellow" if warning else "dim"), soft_wrap=True)

    def show(self, *jobs: Object) -> None:
        statuses = {job["metadata"]["name"]: job.get("status", {}) for job in jobs}
        for name, status in statuses.items():
            for field in ("reward", "loss"):
                self._record(name, field, status.get("progress", {}))
        if self._live:
            self._live.update(Group(*(self._panel(*job) for job in statuses.items())), refresh=True)
            return
        for name, status in statuses.items():
            line = _join(name, _line(status)) if self._with_names else _line(status)
            if line != self._last_lines.get(name):
                self._console.print(Text(line), soft_wrap=True)
                self._last_lines[name] = line

    def _record(self, name: str, field: str, progress: Object) -> None:
        if field in progress:
            # After a restart the steps since the checkpoint are trained again.
            curve = self._curves.get((name, field), {})
            earlier = {step: value for step, value in curve.items() if step < progress["step"]}
            self._curves[name, field] = earlier | {progress["step"]: progress[field]}

    def _panel(self, name: str, status: Object) -> RenderableType:
        phase = status.get("phase", "Pending")
        progress, summary = status.get("progress"), status.get("summary", {})
        details = (summary.get("gpus"), status.get("runtime", {}).get("attention"), _restarts(status))
        title = Text.assemble((name, "bold"), "  ", (phase, _PHASE_STYLES.get(phase, "")), "  ", _join(*details))
        rows = Table.grid(padding=(0, 2))
        if progress and progress["totalSteps"]:
            bar = ProgressBar(progress["totalSteps"], progress["step"], width=_WIDTH)
            rows.add_row("step", bar, Text(_join(summary.get("step"), *_speed(summary))))
        if rewards := self._curves.get((name, "reward")):
            rows.add_row("reward", sparkline(list(rewards.values())), Text(_reward(status)))
        if score := _score(status):
            rows.add_row("score", Text(score))
        if losses := self._curves.get((name, "loss")):
            rows.add_row("loss", sparkline(list(losses.values())), Text(_join(*_losses(status))))
        return Group(title, rows, Text(_message(status)))


def _join(*parts: Any) -> str:
    return printable("  ".join(str(part) for part in parts if part))


def _message(status: Object) -> str:
    """Returns the status message, unless the job failed. That message is printed as the error that ends the watch."""
    return "" if status.get("phase") == "Failed" else printable(status.get("message", ""))


def _restarts(status: Object) -> str:
    counts = {name: status.get(name) for name in ("restarts", "disruptions")}
    counts["resizes"] = status.get("elastic", {}).get("resizes")
    return _join(*(f"{name} {number}" for name, number in counts.items() if number))


def _speed(summary: Object) -> list[str]:
    forms = {"tokensPerSecond": "{} tokens/s", "timeLeft": "{} left"}
    return [form.format(summary[key]) for key, form in forms.items() if summary.get(key)]


def _progress(status: Object) -> Object:
    """Returns the progress with its metrics by name, which the status of a job that ended before an upgrade lacks."""
    return StepProgress.model_validate(status["progress"], extra="ignore").to_wire() if "progress" in status else {}


def _reward(status: Object, label: str = "") -> str:
    reward = status.get("progress", {}).get("reward")
    return "" if reward is None else f"{label}{reward:{metric_format(REWARD)}}"


def _score(status: Object, label: str = "") -> str:
    score = short_score(StepProgress.model_validate(_progress(status))) if "progress" in status else None
    return label + score if score else ""


def _losses(status: Object, label: str = "") -> list[str]:
    progress = _progress(status)
    forms = {"loss": label + "{:.4f}", "evalLoss": "held-out {:.4f}"}
    figures = [form.format(progress[key]) for key, form in forms.items() if key in progress]
    held_out_metrics = without_ties(progress.get("evalMetrics", {}))
    for name, value in without_ties(progress.get("metrics", {})).items():
        if name == REWARD or (name in ANSWER_PROBLEMS and not value):
            continue
        figures.append(f"{metric_label(name)} {value:{metric_format(name)}}")
        if (held_out := held_out_metrics.get(held_out_name(name))) is not None:
            figures.append(f"held-out {held_out:{metric_format(name)}}")
    if MACRO_F1 in held_out_metrics:
        figures.append(f"{metric_label(MACRO_F1)} {held_out_metrics[MACRO_F1]:{metric_format(MACRO_F1)}}")
    return figures


def _line(status: Object) -> str:
    phase, summary = status.get("phase", "Pending"), status.get("summary", {})
    is_scoring = "scoring" in _progress(status)
    if phase not in ("Running", "Succeeded") or not summary.get("step") or is_scoring:
        return _join(phase, _message(status))
    step = "evaluation only" if status.get("progress", {}).get("totalSteps") == 0 else f"step {summary['step']}"
    leading = (step, _reward(status, "reward "), _score(status, "score "))
    figures = (*leading, *_losses(status, "loss "), *_speed(summary), _restarts(status))
    return _join(phase, status.get("reason"), *figures)
