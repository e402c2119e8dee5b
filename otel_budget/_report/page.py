"""The report as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

import itertools
import math
from datetime import UTC, datetime
from typing import NamedTuple

import jinja2

from otel_budget._report import tables, wording
from otel_budget._report.summary import Summary
from otel_budget._util.text import shortened, usd

_DAY = 86_400
_PERIODS = {"second": 1, "minute": 60, "10 minutes": 600, "hour": 3600, "day": _DAY, "7 days": 7 * _DAY}
_MAX_BARS = 72
_MODELS = 5


class Slice(NamedTuple):
    series: int
    percent: float
    tip: str


class Bar(NamedTuple):
    label: str
    slices: list[Slice]


class Chart(NamedTuple):
    title: str
    legend: list[str]
    ticks: list[str]
    bars: list[Bar]


def render_page(summary: Summary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("otel_budget._report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    title, scope = wording.heading(summary)
    return environment.get_template("page.html.jinja").render(
        title=title,
        scope=scope,
        figures=wording.figures(summary),
        chart=None if summary.one_run else _cost_over_time(summary),
        tables=tables.tables(summary, dict.fromkeys([summary.by, "model", "run"])),
        notes=[*wording.notes(summary), *wording.damage(summary.files)],
    )


def _cost_over_time(summary: Summary) -> Chart | None:
    if not summary.totals["cost_usd"]:
        return None
    first, last = (int(datetime.fromisoformat(summary.totals[key]).timestamp()) for key in ("first_time", "last_time"))
    days = (last - first) // _DAY // _MAX_BARS + 1
    unit, seconds = next(
        ((unit, seconds) for unit, seconds in _PERIODS.items() if (last - first) / seconds < _MAX_BARS),
        (f"{days} days", days * _DAY),
    )
    dearest = itertools.islice(summary.tally.groups("model"), _MODELS)
    models = [group["key"] for group in dearest if group["cost_usd"]]
    costs = {(row["period"], row["model"]): row["cost_usd"] for row in summary.tally.timeline(seconds, models)}
    if any(cost for (_, model), cost in costs.items() if model is None):
        models.append(None)
    legend = ["all others" if model is None else shortened(model, 60) for model in models]
    periods = range(first // seconds, last // seconds + 1)
    step = _round_up(max(sum(costs.get((period, model), 0) for model in models) for period in periods) / 4)
    label_every = math.ceil(len(periods) / 10)
    form = "%b %d" if seconds >= _DAY else "%b %d %H:%M" if seconds >= 3600 else "%H:%M:%S"
    bars = []
    for index, period in enumerate(periods):
        label = datetime.fromtimestamp(period * seconds, UTC).strftime(form)
        slices = [
            Slice(series, cost / step * 25, f"{label}, {legend[series]}: {usd(cost)}")
            for series, model in enumerate(models)
            if (cost := costs.get((period, model)))
        ]
        bars.append(Bar("" if index % label_every else label, slices))
    places = max(2, -math.floor(math.log10(step)) + (step < 0.1))
    return Chart(f"Cost per {unit}", legend, [usd(step * tick, places) for tick in range(4, -1, -1)], bars)


def _round_up(value: float) -> float:
    """To a step that reads well on an axis."""
    magnitude = 10.0 ** math.floor(math.log10(value))
    return next(step * magnitude for step in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 20) if step * magnitude >= value)
