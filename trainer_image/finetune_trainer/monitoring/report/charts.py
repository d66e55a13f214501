"""The geometry of line charts. The template draws it as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 520, 260
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 18, 12, HEIGHT - 38
_MAX_POINTS = 400
_MAX_DOTS = 30

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    run: int
    points: list[Point]

    @property
    def dots(self) -> list[Point]:
        return self.points if len(self.points) <= _MAX_DOTS else []


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    restarts: list[float]


def line_chart(title: str, series: Sequence[Sequence[Point]], last_step: int, restarts: Sequence[int]) -> Chart | None:
    """Returns a chart of one (step, value) series per run, or None if all series are empty."""
    series = [_downsample(points) for points in series]
    values = [value for points in series for _, value in points]
    if not values:
        return None
    ticks = _tick_values(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    steps = [step for step in _tick_values(0, last_step) if step <= last_step and step == int(step)]
    return Chart(
        title=title,
        lines=[Line(run, [(x(s), y(v)) for s, v in points]) for run, points in enumerate(series) if points],
        x_ticks=[(x(step), f"{step:,.0f}") for step in steps],
        y_ticks=[(y(tick), f"{tick:,.6g}") for tick in ticks],
        restarts=[x(step) for step in restarts],
    )


def _downsample(points: Sequence[Point]) -> list[Point]:
    """Averages neighbouring points, so that the page stays small however long the run is."""
    size = max(1, math.ceil(len(points) / _MAX_POINTS))
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _tick_values(low: float, high: float) -> list[float]:
    """Returns about five round numbers that enclose the range."""
    span = max(high - low, abs(high) * 1e-3) or 1.0
    power = 10.0 ** math.floor(math.log10(span / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
