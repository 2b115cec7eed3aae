"""The geometry of the page's charts. report.html draws them as SVG."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from endstop.audit.report import AuditReport

LEFT, RIGHT, TOP, BOTTOM = 52, 388, 10, 214  # the plot's area in a picture of 400 by 260
_MOST_BARS, _MOST_LABELS, _LONGEST_LABEL = 60, 8, 11
_LOWEST_LOGPROB = -20.0
_LENGTH_BINS = 20


@dataclass
class Chart:
    """Coordinates are the picture's. A mark's last number is that of its series."""

    title: str
    caption: str
    x_label: str
    y_label: str
    series: list[str] = field(default_factory=list)
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    dots: list[tuple[float, float, int]] = field(default_factory=list)
    bars: list[tuple[float, float, float, str, int]] = field(default_factory=list)  # x, y, width
    line: tuple[float, float, float, float] | None = None  # what a sound file would follow


def charts_of(report: "AuditReport") -> list[Chart]:
    data, charts = report.plot_data, []
    if data.logprobs:
        charts.append(_logprobs(data.logprobs))
    if data.ranks:
        differs = any(abs(each[1] - each[2]) > 1e-3 for each in data.ranks.values())
        series = ["Sampled", "Expected as claimed", "Expected under the fit"][: 2 + differs]
        caption = "A temperature tilts the counts, and a filter empties the tail."
        chart = Chart("Ranks of the sampled tokens", caption, "Rank", "Tokens", series)
        _add_bars(chart, {ranks: counts[: len(series)] for ranks, counts in data.ranks.items()})
        charts.append(chart)
    if data.gaps:
        charts.append(_gaps(report))
    lengths = Chart("Lengths", "Of every rollout.", "Tokens", "Rollouts")
    _add_bars(lengths, _binned(data.lengths))
    reasons = Chart("Finish reasons", "As recorded, or else as the claims imply.", "", "Rollouts")
    commonest = Counter(report.summary["finish_reasons"]).most_common(5)
    _add_bars(reasons, {reason: [count] for reason, count in commonest})
    return [*charts, lengths, reasons]


def _logprobs(points: list[list[float]]) -> Chart:
    caption = "Each dot is a token. In a sound file they lie on the line."
    chart = Chart("Recorded and rescored logprobs", caption, "Rescored", "Recorded", ["As claimed"])
    lowest = max(min(map(min, points)), _LOWEST_LOGPROB)
    ticks = [-tick for tick in reversed(_ticks(-lowest))]
    x, y = _scale(ticks, LEFT, RIGHT), _scale(ticks, BOTTOM, TOP)
    chart.x_ticks, chart.y_ticks = ([(f(t), f"{t + 0:g}") for t in ticks] for f in (x, y))
    chart.line = LEFT, BOTTOM, RIGHT, TOP
    chart.dots = [(x(rescored), y(recorded), 0) for recorded, rescored, _, _ in points]
    if any(each[:2] != each[2:] for each in points):
        chart.series.append("Under the fit")
        chart.dots += [(x(rescored), y(recorded), 1) for _, _, recorded, rescored in points]
    return chart


def _gaps(report: "AuditReport") -> Chart:
    gaps = report.plot_data.gaps
    off = {row for each in report.findings if each.cause == "weights" for row in each.rows}
    worst = sorted(sorted(gaps, key=gaps.__getitem__)[-_MOST_BARS:])
    caption = "What the fit leaves unexplained. The line is bfloat16's rounding."
    caption += f" Only the {_MOST_BARS} worst rows are shown." if len(worst) < len(gaps) else ""
    chart = Chart("Logprob gap by row", caption, "Row", "Times bfloat16's noise")
    y = _add_bars(chart, {str(row): [gaps[row]] for row in worst}, least_top=2)
    if off:
        chart.series = ["Other weights", "Within noise"]
    chart.bars = [
        (*bar[:4], int(row not in off)) for row, bar in zip(worst, chart.bars, strict=True)
    ]
    chart.line = LEFT, y(1), RIGHT, y(1)
    return chart


def _binned(lengths: Mapping[int, int]) -> dict[str, list[float]]:
    width = max(1, math.ceil(_step(max(lengths) + 1, _LENGTH_BINS)))
    counts = [0.0] * (max(lengths) // width + 1)
    for length, count in lengths.items():
        counts[length // width] += count
    return {f"{number * width:,}": [count] for number, count in enumerate(counts)}


def _add_bars(
    chart: Chart, groups: Mapping[str, Sequence[float]], least_top: float = 4
) -> Callable[[float], float]:
    ticks = _ticks(max(least_top, *map(max, groups.values())))
    y, room = _scale(ticks, BOTTOM, TOP), (RIGHT - LEFT) / len(groups)
    chart.y_ticks = [
        (y(tick), f"{tick / 1000:g}k" if tick >= 1e4 else f"{tick:g}") for tick in ticks
    ]
    for number, (label, values) in enumerate(groups.items()):
        middle, width = LEFT + room * (number + 0.5), min(0.8 * room / len(values), 48)
        if number % math.ceil(len(groups) / _MOST_LABELS) == 0:
            chart.x_ticks.append((middle, label[:_LONGEST_LABEL]))
        for series, value in enumerate(values):
            x = middle + width * (series - len(values) / 2)
            chart.bars.append((x, y(value), width, f"{label}: {round(value, 1):,}", series))
    return y


def _step(span: float, count: int) -> float:
    """The smallest round step that covers `span` in `count` steps."""
    unit = math.pow(10, math.floor(math.log10(span / count)))
    return next(unit * each for each in (1, 2, 5, 10) if unit * each * count >= span * 0.999)


def _ticks(top: float) -> list[float]:
    step = _step(max(top, 1), 4)
    return [step * number for number in range(math.ceil(max(top, 1) / step) + 1)]


def _scale(ticks: list[float], start: float, end: float) -> Callable[[float], float]:
    low, high = ticks[0], ticks[-1]
    return lambda value: round(start + (end - start) * (max(value, low) - low) / (high - low), 1)
