"""Finds the providers to report to: those passed in, the app's global ones whenever they appear, or our own."""

from __future__ import annotations

import importlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.metrics import MeterProvider, get_meter_provider
from opentelemetry.sdk.trace import SpanProcessor

from otel_budget._budgets.budget import Budget
from otel_budget._config.settings import Settings
from otel_budget._telemetry import names
from otel_budget._telemetry.metrics import Metrics
from otel_budget._telemetry.private import PrivateProviders
from otel_budget._telemetry.sdk_versions import LOGS
from otel_budget._telemetry.trace_files.copier import FileCopier
from otel_budget._telemetry.trace_files.unsampled import RecordingTracer
from otel_budget._util.background import Worker, after_fork
from otel_budget._util.faults import log_once, report_fault
from otel_budget._util.patch import without_our_wrapper

_SHUTDOWN_SECONDS = 3.0


class Providers:
    """Hands out the tracer and the metrics to use now, and flushes the providers behind them."""

    def __init__(self, read_quotas: Callable[[], Sequence[Budget]]) -> None:
        self._read_quotas = read_quotas
        self._settings = Settings()
        self._environment: object = None
        self._private = PrivateProviders(None)
        self._processors: list[SpanProcessor] = []
        self._attached: weakref.WeakKeyDictionary[Any, set[SpanProcessor]] = weakref.WeakKeyDictionary()
        self._flushers = [Worker("flush-traces"), Worker("flush-metrics"), Worker("flush-logs")]
        self._start_process()
        after_fork(self._start_process)

    def _start_process(self) -> None:
        self._metrics_of: weakref.WeakKeyDictionary[Any, Metrics] = weakref.WeakKeyDictionary()
        self._forget_choice()

    def _forget_choice(self) -> None:
        self._lock = threading.RLock()
        self._starter: tuple[object, Callable[..., trace.Span]] = None, trace.NoOpTracer().start_span
        self._tracing: tuple[object, trace.Tracer, trace.TracerProvider | None] = None, trace.NoOpTracer(), None
        self._metering: tuple[object, Metrics | None, MeterProvider | None] = None, None, None

    def configure(self, settings: Settings) -> None:
        """Take new settings. Our own providers are replaced if the service's name or an `OTEL_` variable changed."""
        environment = settings.service_name, {key: os.environ[key] for key in os.environ if key.startswith("OTEL_")}
        if environment != self._environment:
            self.close()
            self._environment, self._private = environment, PrivateProviders(settings.service_name)
        self._settings = settings
        self._forget_choice()

    def attach(self, processor: SpanProcessor) -> None:
        """Add a processor to every tracer provider that we use, once."""
        if processor not in self._processors:
            self._processors.append(processor)
            self._tracing = None, *self._tracing[1:]

    def tracer(self) -> trace.Tracer:
        """Return the tracer for our spans. With trace files, its spans record even if the app does not sample them."""
        found = self._settings.tracer_provider or trace.get_tracer_provider()
        if found is not self._tracing[0]:
            self._join_traces(found)
        return self._tracing[1]

    def call_starter(self) -> Callable[..., trace.Span]:
        """Return `tracer().start_span` without our hook for following unsampled spans, which a call does not need."""
        tracer = self.tracer()
        if tracer is not self._starter[0]:
            self._starter = tracer, without_our_wrapper(tracer.start_span)
        return self._starter[1]

    def metrics(self) -> Metrics | None:
        """Return the metrics to record in, or None if they have nowhere to go."""
        found = self._settings.meter_provider or get_meter_provider()
        if found is not self._metering[0]:
            self._join_metrics(found)
        return self._metering[1]

    def emit_event(self, name: str, attributes: dict[str, Any], span: trace.Span) -> None:
        """Emit a log event that belongs to the span."""
        provider = importlib.import_module(f"opentelemetry.{LOGS}").get_logger_provider()
        if _is_placeholder(provider):
            provider = self._private.logs
            self._start_flushers()
        if provider is not None:
            context = trace.set_span_in_context(span)
            logger = provider.get_logger(names.SCOPE, schema_url=names.SCHEMA_URL)
            logger.emit(event_name=name, attributes=attributes, context=context)

    def service_name(self) -> str | None:
        """Return the name in the app's resource or in ours, or None if neither has a real one."""
        found = self._settings.tracer_provider or trace.get_tracer_provider()
        for resource in (getattr(found, "resource", None), self._private.resource):
            name = str(resource.attributes.get("service.name", "")) if resource else ""
            if name and not name.startswith("unknown_service"):
                return name
        return None

    def flush(self, timeout: float, *, only_private: bool = False) -> bool:
        """Export what is pending, and return whether all of it was sent in time.

        Exporters retry for longer than they are told to, so they run on other threads.
        """
        used = [] if only_private else [self._tracing[2], self._metering[2]]
        providers = [p for p in dict.fromkeys([*self._private.exporting, *used]) if hasattr(p, "force_flush")]
        if providers and not only_private:
            for flusher in self._flushers:
                flusher.start()
        results: list[bool] = []
        failed = self._private.failed_exports
        in_time = self._in_parallel([partial(_flush, provider, timeout, results) for provider in providers], timeout)
        return in_time and all(results) and self._private.failed_exports == failed

    def close(self) -> None:
        """Send what our own providers still have, and stop them."""
        self._in_parallel([provider.shutdown for provider in self._private.exporting], _SHUTDOWN_SECONDS)
        self._environment, self._private = None, PrivateProviders(None)
        self._forget_choice()

    def _in_parallel(self, jobs: Sequence[Callable[[], object]], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        running = [self._flushers[n % len(self._flushers)].submit(job) for n, job in enumerate(jobs)]
        return all(done.acquire(timeout=max(deadline - time.monotonic(), 0)) for done in running)

    def _start_flushers(self) -> None:
        for flusher in self._flushers[: len(self._private.exporting)]:
            flusher.start()

    def _join_traces(self, found: trace.TracerProvider) -> None:
        with self._lock:
            try:
                provider = self._private.traces if _is_placeholder(found) else found
                if hasattr(provider, "add_span_processor"):
                    attached = self._attached.setdefault(provider, set())
                    for processor in self._processors:
                        if processor not in attached:
                            attached.add(processor)
                            provider.add_span_processor(processor)
                self._tracing = found, self._tracer_of(provider), provider
                self._start_flushers()
            except Exception as fault:
                self._tracing = found, trace.NoOpTracer(), None
                report_fault("setting up traces", fault)

    def _tracer_of(self, provider: trace.TracerProvider) -> trace.Tracer:
        tracer = provider.get_tracer(names.SCOPE, schema_url=names.SCHEMA_URL)
        copiers = [processor for processor in self._processors if isinstance(processor, FileCopier)]
        if not copiers:
            return tracer
        if not hasattr(provider, "add_span_processor") and not isinstance(tracer, trace.NoOpTracer):
            message = "Trace files will lack the spans that %s samples, because it takes no span processor."
            log_once("no processors", message, type(provider).__module__)
        return RecordingTracer(tracer, copiers, lambda: getattr(provider, "resource", None) or self._private.resource)

    def _join_metrics(self, found: MeterProvider) -> None:
        with self._lock:
            try:
                provider = self._private.metrics if _is_placeholder(found) else found
                if provider is not None and provider not in self._metrics_of:
                    self._metrics_of[provider] = Metrics(provider, self._read_quotas)
                self._metering = found, None if provider is None else self._metrics_of[provider], provider
                self._start_flushers()
            except Exception as fault:
                self._metering = found, None, None
                report_fault("setting up metrics", fault)


def _is_placeholder(provider: object) -> bool:
    """Return whether this is the stand-in that the API hands out until the app sets a provider."""
    kind = type(provider)
    return kind.__module__.startswith("opentelemetry.") and "Proxy" in kind.__name__


def _flush(provider: Any, timeout: float, results: list[bool]) -> None:
    try:
        results.append(provider.force_flush(int(timeout * 1000)) is not False)
    except Exception:  # the metrics SDK raises when an export fails
        results.append(False)
