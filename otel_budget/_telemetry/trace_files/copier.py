"""Copies our spans to trace files. The app's unrelated spans go nowhere new."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter

from otel_budget._telemetry import names

_MARKS = (names.RUN_COST, names.COST_SOURCE, names.UNPRICED)


class FileCopier(SpanProcessor):
    """A span processor that writes each span about cost as soon as it ends, so that a killed process loses none."""

    def __init__(self, exporters: Callable[[ReadableSpan], Iterable[SpanExporter]]) -> None:
        self._exporters = exporters

    def on_end(self, span: ReadableSpan) -> None:
        for exporter in self._exporters(span):
            scope, attributes = span.instrumentation_scope, span.attributes or {}
            ours = scope is not None and scope.name == names.SCOPE
            if ours or attributes.get(names.OPERATION) == "execute_tool" or any(mark in attributes for mark in _MARKS):
                exporter.export([span])

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True
