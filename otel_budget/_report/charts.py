"""Stacked bar charts for the page, and the chart of cost over time. Control characters are escaped."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from otel_budget._report.summary import Summary
from otel_budget._util.text import shortened, usd

MAX_BARS = 72
MAX_SERIES = 5  # this many get their own name and colour

_DAY = 86_400
_PERIODS = {"second": 1, "minute": 60, "10 minutes": 600, "hour": 3600, "day": _DAY, "7 days": 7 * _DAY}


class Column(NamedTuple):
    """The data of one bar: an amount for each series, by its place in the legend."""

    label: str
    tip: str
    amounts: Mapping[int, float]
    mark: str = ""  # "acted" or "stopped", if a limit acted on this bar's calls


class Slice(NamedTuple):
    """One series' part of a bar, with its height as a share of the axis."""

    series: int
    percent: float
    tip: str


class Bar(NamedTuple):
    """A bar as it is drawn. Few bars have a label, and a narrow screen hides the `minor` labels to avoid overlaps."""

    label: str
    minor: bool
    slices: list[Slice]
    mark: str
    tip: str


class Chart(NamedTuple):
    """A chart as it is drawn. `limit` is the label and the height of a line across it."""

    title: str
    legend: list[str]
    ticks: list[str]
    bars: list[Bar]
    limit: tuple[str, float] | None


def bar_chart(
    title: str, legend: list[str], columns: Sequence[Column], *, money: bool = True, limit: float | None = None
) -> Chart | None:
    """Scale the columns to an axis in dollars or in tokens. Returns None if there is nothing to draw."""
    highest = max((sum(column.amounts.values()) for column in columns), default=0)
    if highest <= 0:
        return None
    step = _round_up(max(highest, limit or 0) / 4)
    places = max(2, -math.floor(math.log10(step)) + (step < 0.1))
    ticks = [usd(step * tick, places) if money else f"{step * tick:,.10g}" for tick in range(4, -1, -1)]
    show: Callable[[float], str] = usd if money else "{:,.0f} tokens".format
    label_every, long_labels = math.ceil(len(columns) / 8), len(columns[-1].label) > 3
    bars = []
    for index, column in enumerate(columns):
        slices = [
            Slice(series, amount / step * 25, f"{column.tip}, {legend[series]}: {show(amount)}")
            for series, amount in sorted(column.amounts.items())
            if amount > 0
        ]
        label, minor = "" if index % label_every else column.label, long_labels and index // label_every % 3 != 0
        bars.append(Bar(label, minor, slices, column.mark, column.tip))
    return Chart(title, legend, ticks, bars, (f"max_cost {usd(limit)}", limit / step * 25) if limit else None)


def cost_over_time(summary: Summary) -> Chart | None:
    """Chart the cost of the most expensive models, in periods of a length that suits the data."""
    if not summary.totals["cost_usd"]:
        return None
    first, last = (int(datetime.fromisoformat(summary.totals[key]).timestamp()) for key in ("first_time", "last_time"))
    days = (last - first) // _DAY // MAX_BARS + 1
    unit, seconds = next(
        ((unit, seconds) for unit, seconds in _PERIODS.items() if (last - first) / seconds < MAX_BARS),
        (f"{days} days", days * _DAY),
    )
    models = [group["key"] for group in summary.tally.groups("model", MAX_SERIES) if group["cost_usd"] and group["key"]]
    costs = {(row["period"], row["model"]): row["cost_usd"] for row in summary.tally.timeline(seconds, models)}
    if any(cost for (_, model), cost in costs.items() if model is None):
        models.append(None)
    form = "%b %d" if seconds >= _DAY else "%b %d %H:%M" if seconds >= 3600 else "%H:%M:%S"
    columns = []
    for period in range(first // seconds, last // seconds + 1):
        label = datetime.fromtimestamp(period * seconds, UTC).strftime(form)
        columns.append(Column(label, label, {n: costs.get((period, model), 0) for n, model in enumerate(models)}))
    legend = ["all others" if model is None else shortened(model, 60) for model in models]
    return bar_chart(f"Cost per {unit}", legend, columns)


def _round_up(value: float) -> float:
    """Round up to a step that reads well on an axis."""
    magnitude = 10.0 ** math.floor(math.log10(value))
    return next(step * magnitude for step in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 20) if step * magnitude >= value)
