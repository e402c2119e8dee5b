"""Reads trace files into the figures that every form of the report shows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from otel_budget._report.entries import Selection
from otel_budget._report.tally import Row, Tally
from otel_budget._telemetry.trace_files.reader import TraceFiles


class ReportError(Exception):
    """There is nothing to report on, and the message says why."""


@dataclass(frozen=True)
class Summary:
    """Groups and steps have no bound, so they are streamed from the tally."""

    files: TraceFiles
    tally: Tally
    by: str
    top: int
    totals: Row
    runs: list[Row]
    one_run: bool


@contextlib.contextmanager
def summarize(
    files: TraceFiles, selection: Selection, by: str, top: int, advance: Callable[[int], None]
) -> Iterator[Summary]:
    if not files.files:
        raise ReportError("No trace files found. A folder is searched for *.jsonl, *.json and *.ndjson.")
    with contextlib.closing(Tally(files.read(selection.entry, advance))) as tally:
        if files.damaged_lines and not files.spans:
            raise ReportError("No span could be read.")
        runs = tally.dearest_runs(5 if selection.trace else top)
        if selection.trace and not runs:
            raise ReportError(f"No run has an id that starts with {selection.trace}.")
        if selection.trace and len(runs) > 1:
            ids = ", ".join(run["id"] for run in runs)
            raise ReportError(f"Several runs have an id that starts with {selection.trace}, among them {ids}.")
        yield Summary(files, tally, by, top, tally.totals(), runs, one_run=bool(selection.trace))
