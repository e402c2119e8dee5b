"""The report's tables, shared by the terminal and the page. All text leaves here printable."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from otel_budget._report.summary import Summary
from otel_budget._report.tally import GROUP_FIELDS, GROUPINGS, Row
from otel_budget._util.text import moment, places_for, shortened, shown_name, usd

_MAX_STEPS = 1000
_MAX_DAYS = 62
_ID_DIGITS = 12
_TEXT_COLUMNS = {"Id", "Run", "Started", "Stopped by", "Limit", "Budget", "Latest", "Model", "Step", "Notes"}


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    costs: list[float] = field(default_factory=list)  # of each row, where a bar would help
    footnotes: list[str] = field(default_factory=list)

    def is_text(self, column: int) -> bool:
        return column == 0 or self.columns[column] in _TEXT_COLUMNS


def tables(summary: Summary, groupings: Iterable[str]) -> list[Table]:
    found = [_groups(summary, by) for by in groupings]
    found = [_steps(summary), *found] if summary.one_run else [*found, _runs(summary)]
    return [table for table in (*found, _stops(summary), _unpriced(summary)) if table.rows]


def _groups(summary: Summary, by: str) -> Table:
    groups = summary.tally.groups(by)
    if by == "day":
        shown = list(deque(groups, maxlen=max(summary.top, _MAX_DAYS)))
    else:
        shown = list(itertools.islice(groups, summary.top))
    rest = {name: summary.totals[name] - sum(group[name] for group in shown) for name in GROUP_FIELDS}
    footnotes = []
    if rest["calls"]:
        shown = [rest | {"key": "(earlier)"}, *shown] if by == "day" else [*shown, rest | {"key": "(all others)"}]
        footnotes.append("--top N shows more rows, and --csv all of them.")
    elif [group["key"] for group in shown] == [None] and by != "run":
        footnotes.append(
            f"No call has the attribute {shown_name(by)}. --by takes model, run, day or an attribute's name."
        )
    total = summary.totals["cost_usd"]
    costs = [group["cost_usd"] for group in shown]
    places = places_for(max(costs, default=0))
    rows = [
        [
            shown_name(group["key"]),
            *_counts(group),
            _cost(group, places),
            f"{group['cost_usd'] / total:.0%}" if group["cost_usd"] > 0 else "",
        ]
        for group in shown
    ]
    label = by.capitalize() if by in GROUPINGS else shown_name(by)
    return Table(f"By {shown_name(by)}", [label, "Calls", "Input", "Output", "Cost", "Share"], rows, costs, footnotes)


def _runs(summary: Summary) -> Table:
    costs = [run["cost_usd"] for run in summary.runs]
    places = places_for(max(costs, default=0))
    rows = [
        [
            shown_name(run["name"]),
            run["id"][:_ID_DIGITS],
            moment(run["time"]),
            f"{run['calls']:,}",
            _cost(run, places),
            shown_name(run["stopped_by"] or ""),
        ]
        for run in summary.runs
    ]
    columns = ["Run", "Id", "Started", "Calls", "Cost", "Stopped by"]
    return Table("Dearest runs", columns, rows, costs, ["--trace ID shows a run turn by turn."])


def _stops(summary: Summary) -> Table:
    rows = [
        [
            shown_name(stop["stopped_by"]) + " (dry run)" * stop["dry_run"],
            shown_name(stop["budget"] or ""),
            f"{stop['runs']:,}",
            f"{stop['calls']:,}",
            f"{stop['last_run_id'][:_ID_DIGITS]} {shortened(stop['last_message'] or stop['last_run_name'] or '', 400)}",
        ]
        for stop in summary.tally.stops()
    ]
    return Table("Stops", ["Limit", "Budget", "Runs", "Calls", "Latest"], rows)


def _unpriced(summary: Summary) -> Table:
    models = summary.tally.unpriced_models(summary.top) if summary.totals["unpriced_calls"] else []
    rows = [[shown_name(model["model"]), *_counts(model), usd(model["estimated_cost_usd"])] for model in models]
    footnote = "Their true cost is unknown, and + marks each sum that has one. Add these models to the prices setting."
    return Table("Unpriced calls", ["Model", "Calls", "Input", "Output", "Estimate charged"], rows, [], [footnote])


def _steps(summary: Summary) -> Table:
    steps = list(itertools.islice(summary.tally.steps(), _MAX_STEPS + 1))
    footnotes = [f"These are the first {_MAX_STEPS:,} steps. --csv has all of them."] * (len(steps) > _MAX_STEPS)
    del steps[_MAX_STEPS:]
    places = max(places_for(summary.totals["cost_usd"]), 4)
    nested = len({step["run_name"] for step in steps if step["run_name"]}) > 1
    rows = []
    for step in steps:
        billed = step["type"] in ("call", "charge")
        prefix = {"tool": "tool ", "refusal": "refused ", "warning": "would refuse "}.get(step["type"], "")
        amounts = [
            f"{step['input_tokens']:,}",
            f"{step['output_tokens']:,}",
            "?" if step["cost_usd"] is None and step["unpriced"] else usd(step["cost_usd"] or 0, places),
            usd(step["running_cost_usd"], places),
        ]
        rows.append(
            [
                str(step["turn"] or ""),
                prefix + shown_name(step["name"]),
                f"{step['seconds']:.1f}s",
                *(amounts if billed else [""] * len(amounts)),
                shortened("; ".join(_remarks(step, nested)), 400),
            ]
        )
    columns = ["Turn", "Step", "Took", "Input", "Output", "Cost", "So far", "Notes"]
    return Table("Turn by turn", columns, rows, [step["cost_usd"] or 0 for step in steps], footnotes)


def _remarks(step: Row, nested: bool) -> Iterator[str]:
    if nested and step["run_name"]:
        yield f"in {step['run_name']}"
    if step["stopped_by"]:
        yield step["stopped_by"]
    if step["tools"]:
        yield f"asks for {', '.join(step['tools'])}"
    if step["cache_read_tokens"]:
        yield f"{step['cache_read_tokens']:,} cached"
    if step["waited"]:
        yield f"waited {step['waited']:.1f}s"
    if "length" in (step["finish_reasons"] or ()):
        yield "cut short"
    yield from (flag for flag in ("estimated", "unpriced") if step[flag])
    if step["error"]:
        yield f"failed: {step['error']}"


def _counts(row: Row) -> list[str]:
    return [f"{row[name]:,}" for name in ("calls", "input_tokens", "output_tokens")]


def _cost(row: Row, places: int) -> str:
    if row["unpriced_calls"] and row["cost_usd"] <= 0:
        return "?"
    return usd(max(row["cost_usd"], 0), places) + "+" * bool(row["unpriced_calls"])
