"""Copies the spans that start inside a session to its `trace_dir`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span
from opentelemetry.sdk.trace.export import SpanExporter

from otel_budget._calls.scope import Scope, surroundings
from otel_budget._calls.state import state
from otel_budget._telemetry.trace_files.copier import FileCopier


class SessionFiles(FileCopier):
    """Decides when a span starts: a stream's may end anywhere, and one trace may hold several sessions."""

    def __init__(self) -> None:
        super().__init__(self._take)
        self._of_run: WeakKeyDictionary[object, Mapping[Path, SpanExporter]] = WeakKeyDictionary()
        self._wanted: dict[int, Mapping[Path, SpanExporter]] = {}

    def add(self, scope: Scope, span: trace.Span, folder: Path, exporter: SpanExporter) -> None:
        """`span` is the session's own, which has started already."""
        self._of_run[scope.run] = {folder: exporter}
        if span.is_recording():
            self._want(span.get_span_context().span_id, scope)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self._want(span.get_span_context().span_id, surroundings()[0])

    def _want(self, span_id: int, scope: Scope | None) -> None:
        folders: dict[Path, SpanExporter] = {}
        while scope is not None:
            folders |= self._of_run.get(scope.run, {})
            scope = scope.parent
        if folders:
            self._wanted[span_id] = folders

    def _take(self, span: ReadableSpan) -> list[SpanExporter]:
        folders = self._wanted.pop(span.context.span_id, {})
        return [exporter for folder, exporter in folders.items() if folder != state.settings.trace_dir]


session_files = SessionFiles()
