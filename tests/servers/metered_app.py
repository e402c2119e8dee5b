"""Spends money and exits with no flush: `metered_app.py SERVICE PROVIDER_KIND JOB [ARGUMENT...]`."""

import contextlib
import multiprocessing
import os
import sys

from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

import otel_budget

service, kind, job, *arguments = sys.argv[1:]


def spend(usd):
    with otel_budget.budget("job"):
        otel_budget.record(model="gpt-4o", input_tokens=10, output_tokens=10, cost_usd=float(usd))


def refuse():
    with contextlib.suppress(otel_budget.ErrorBudget), otel_budget.budget("job", max_cost=1):
        otel_budget.record(model="gpt-4o", cost_usd=2)
        otel_budget.check()


def use_store(url):
    otel_budget.instrument(service_name=service, store=url, quotas=[otel_budget.Quota(max_cost=10)])


def lose_store(url):
    use_store(url)
    with contextlib.suppress(otel_budget.ErrorStore):
        otel_budget.check()


def fork(url):
    """The parent spends $1 and exports it, then four workers spend $2 each."""
    use_store(url)
    spend(1)
    otel_budget.flush(30)
    context = multiprocessing.get_context("fork")
    all_spent = context.Barrier(4)

    def work():
        spend(2)
        all_spent.wait(60)

    workers = [context.Process(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0


def crowd(url):
    """Inside a framework's agent: a paid tool, and more calls at once than the budget can hold in full."""
    from tests.crowd import crowd

    trace.set_tracer_provider(TracerProvider())
    with otel_budget.budget("crowd", max_cost=1), trace.get_tracer("app").start_as_current_span("invoke_agent planner"):
        with otel_budget.tool("search", cost_usd=0.01):
            pass
        crowd(url)


def flush_and_die():
    spend(1)
    os._exit(0 if otel_budget.flush(30) else 1)


if kind != "private":
    resource = {
        "own": Resource.create({"service.name": service}),
        "bare-resource": Resource({"service.name": service}),
        "fixed-instance": Resource.create({"service.name": service, "service.instance.id": "pod-0"}),
    }[kind]
    exporter = OTLPMetricExporter(headers={"Connection": "close"})  # else forked workers share the parent's socket
    metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(exporter)], resource))
otel_budget.instrument(service_name=service)
globals()[job](*arguments)
