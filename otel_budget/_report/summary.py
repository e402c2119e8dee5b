"""Reads trace files into the figures that every form of the report shows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from otel_budget._report import advice, limits
from otel_budget._report.selection import Selection
from otel_budget._report.storage import Storage, pack
from otel_budget._report.tally import Row, Tally
from otel_budget._telemetry.trace_files.parts import Converter
from otel_budget._telemetry.trace_files.reader import TraceFiles


class ReportError(Exception):
    """There is nothing to report on, and the message says why."""


@dataclass(frozen=True)
class Question:
    """What the user asked to see."""

    selection: Selection
    by: str
    top: int
    what_if: Sequence[limits.Limit]


class Summary:
    """The figures of one report, each worked out on first use. Groups and steps have no bound, so stream them."""

    def __init__(self, files: TraceFiles, tally: Tally, question: Question) -> None:
        self.files, self.tally, self._question = files, tally, question
        self.by, self.top = question.by, question.top
        self.one_run = bool(question.selection.trace)

    @cached_property
    def totals(self) -> Row:
        return self.tally.totals(self.by)

    @cached_property
    def runs(self) -> list[Row]:
        return self.tally.most_expensive_runs(5 if self.one_run else self.top)

    @cached_property
    def advice(self) -> list[Row]:
        return advice.find_advice(self.tally)

    @cached_property
    def unpriced(self) -> list[Row]:
        return self.tally.unpriced_models(self.top) if self.totals["unpriced_calls"] else []

    @cached_property
    def per_run(self) -> list[Row]:
        return limits.usage_per_run(self.tally, self.top)

    @cached_property
    def per_day(self) -> Row | None:
        """None unless calls are grouped by an attribute."""
        return limits.usage_per_day(self.tally, self.top) if self._question.selection.attribute else None

    @cached_property
    def what_if(self) -> list[Row]:
        return list(limits.what_if(self.tally, self._question.what_if, self._question.selection.attribute))


@contextlib.contextmanager
def summarize(files: TraceFiles, question: Question, advance: Callable[[int], None]) -> Iterator[Summary]:
    """Read the files. The summary can be used until the block ends. Raises `ReportError` if there is none to give."""
    if not files.files:
        raise ReportError("No trace files found. A folder is searched for *.jsonl, *.json and *.ndjson.")
    with contextlib.closing(Storage()) as storage:
        for batch in files.read(Converter(question.selection.entry, pack), advance):
            storage.add(batch)
        if files.damaged_lines and not files.spans:
            raise ReportError("No span could be read.")
        summary, trace = Summary(files, Tally(storage), question), question.selection.trace
        if trace and not summary.runs:
            raise ReportError(f"No run has an id that starts with {trace}.")
        if trace and len(summary.runs) > 1:
            ids = ", ".join(run["id"] for run in summary.runs)
            raise ReportError(f"Several runs have an id that starts with {trace}, among them {ids}.")
        yield summary
