"""Draws one run: its cost and context turn by turn, and a timeline of its agents and tools."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_budget._report import wording
from otel_budget._report.charts import MAX_BARS, MAX_SERIES, Chart, Column, bar_chart
from otel_budget._report.entries import NANO
from otel_budget._report.summary import Summary
from otel_budget._report.tally import Row
from otel_budget._util.text import shortened, shown_name, usd

_MAX_LANES = 30
_CONTEXT = ["read from cache", "written to cache", "not cached"]


@dataclass
class _Turns:
    """One turn, or several in a long run, with the tools and refusals that followed."""

    first: int
    last: int
    cost: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by series
    running_cost: float = 0
    context: tuple[int, ...] = (0, 0, 0)  # of the largest prompt
    mark: str = ""
    actions: list[str] = field(default_factory=list)

    def add(self, step: Row, series: int) -> None:
        self.cost[series] += step["cost_usd"] or 0
        self.running_cost = step["running_cost_usd"]
        if step["turn"] and step["input_tokens"] > sum(self.context):
            read, written = step["cache_read_tokens"], step["cache_write_tokens"]
            self.context = read, written, step["input_tokens"] - read - written
        if self.mark != "stopped" and (mark := _mark(step)):
            self.mark, self.actions = mark, [*self.actions[-3:], *wording.limit_actions(step)]

    def column(self, amounts: dict[int, float]) -> Column:
        turns = f"Turn {self.first}" if self.first == self.last else f"Turns {self.first} to {self.last}"
        tip = f"{turns} ({shortened('; '.join(self.actions), 200)})" if self.actions else turns
        return Column(str(self.first), tip, amounts, self.mark)


def turn_charts(summary: Summary) -> list[Chart]:
    """Chart the cost of each turn by agent, the cost so far against the limit, and the size of each prompt."""
    [counted] = summary.tally.rows("SELECT max(total(turns), 1) AS turns FROM calls")
    turns, per_bar = counted["turns"], math.ceil(counted["turns"] / MAX_BARS)
    bars = [_Turns(first, min(first + per_bar - 1, turns)) for first in range(1, turns + 1, per_bar)]
    query = "SELECT iif(agent != '', agent, run_name) AS key FROM calls GROUP BY key ORDER BY total(cost) DESC LIMIT ?"
    named = [row["key"] for row in summary.tally.rows(query, MAX_SERIES - 1)]
    legend: dict[str, int] = {}
    turn = 1
    for step in summary.tally.steps():
        turn = step["turn"] or turn
        agent = step["agent"] or step["run_name"]
        name = _lane_name(agent) if agent in named else "all others"
        series = "paid tools" if step["type"] == "tool" else name
        bars[(turn - 1) // per_bar].add(step, legend.setdefault(series, len(legend)) if step["cost_usd"] else 0)
    # A sub-agent's limit covers only a part of the cost, so it gets no line.
    whole = (run for run in summary.tally.run_spans(wording.MAX_STEPS) if _covers_all(run, summary))
    limit = min((run["max_cost_usd"] for run in whole if run["max_cost_usd"]), default=None)
    each = "each turn" if per_bar == 1 else f"every {per_bar:,} turns"
    charts = (
        bar_chart(f"Cost of {each}", list(legend), [bar.column(bar.cost) for bar in bars]),
        bar_chart("Cost so far", ["spent"], [bar.column({0: bar.running_cost}) for bar in bars], limit=limit),
        bar_chart(
            "Context size of each turn, in tokens" if per_bar == 1 else f"Largest context in {each}, in tokens",
            _CONTEXT,
            [bar.column(dict(enumerate(bar.context))) for bar in bars],
            money=False,
        ),
    )
    return [chart for chart in charts if chart]


class Segment(NamedTuple):
    """One bar in a lane of the timeline. Its position is in percent, and `style` is its CSS class."""

    style: str
    left: float
    width: float
    tip: str


class Timeline(NamedTuple):
    """A lane for each agent and each tool, in the order in which they first appear."""

    lanes: dict[str, list[Segment]]
    ticks: list[str]
    footnote: str


def timeline(summary: Summary) -> Timeline:
    """Lay out when each agent ran, and when it called a model, waited, ran a tool or was stopped."""
    steps = list(itertools.islice(summary.tally.steps(), wording.MAX_STEPS + 1))
    spans: list[tuple[str, str, int, float, str]] = []  # the lane, the style, the start, the seconds and the tip
    for run in summary.tally.run_spans(wording.MAX_STEPS):
        limit = f" of {usd(run['max_cost_usd'])}" if run["max_cost_usd"] else ""
        name = _lane_name(run["name"])
        spans.append((name, "open", run["start"], run["seconds"], f"{name}: {usd(run['cost_usd'])}{limit}"))
    for step in steps[: wording.MAX_STEPS]:
        is_tool, name = step["type"] == "tool", shown_name(step["name"])
        lane = f"tool {name}" if is_tool else _lane_name(step["agent"] or step["run_name"])
        facts = [f"Turn {step['turn']}"] * bool(step["turn"]) + [name, *wording.limit_actions(step)]
        tip = shortened(", ".join(facts + [usd(step["cost_usd"] or 0)] * bool(step["cost_usd"])), 300)
        if step["waited"]:  # a call's span starts when its wait is over
            spans.append((lane, "waited", step["start"] - round(step["waited"] * NANO), step["waited"], tip))
        spans.append((lane, _mark(step) or ("tool" if is_tool else "call"), step["start"], step["seconds"], tip))
    first = min((span[2] for span in spans), default=0)
    length = max(((span[2] - first) / NANO + span[3] for span in spans), default=0) or 1
    lanes: dict[str, list[Segment]] = {}
    for lane, style, start, seconds, tip in sorted(spans, key=lambda span: span[2]):
        segment = Segment(style, (start - first) / NANO / length * 100, seconds / length * 100, tip)
        lanes.setdefault(lane if lane in lanes or len(lanes) < _MAX_LANES else "all others", []).append(segment)
    footnote = f"These are the first {wording.MAX_STEPS:,} steps." if len(steps) > wording.MAX_STEPS else ""
    return Timeline(lanes, [wording.duration(length * tick / 4) for tick in range(5)], footnote)


def _covers_all(run: Row, summary: Summary) -> bool:
    return math.isclose(run["cost_usd"], summary.totals["cost_usd"], rel_tol=1e-4)


def _lane_name(run_name: str | None) -> str:
    return shortened(run_name, 60) if run_name else "(no name)"


def _mark(step: Row) -> str:
    if step["stopped_by"] and step["type"] != "warning":
        return "stopped"
    return "acted" if wording.limit_actions(step) else ""
