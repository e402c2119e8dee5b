"""Sub-agents and tools inside a task, on a real worker."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery, signals
from celery.contrib.testing.worker import start_worker

import otel_budget
from otel_budget import ErrorMaxTurns
from tests.serving import calls_until_stopped


@signals.setup_logging.connect
def leave_logging_alone(**_):
    """Else the worker raises the root logger's level, and later tests see no warnings."""


def test_a_tasks_sub_agents_and_tools_count_toward_it(app, provider):
    queue = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    queue.conf.update(broker_transport_options={"polling_interval": 0.01}, worker_hijack_root_logger=False)
    runs = []

    @queue.task(name="lead", throws=(ErrorMaxTurns,))
    @otel_budget.agent("lead", max_turns=5)
    def lead():
        runs.append(otel_budget.current())
        with ThreadPoolExecutor() as tools:
            for _ in range(10):
                app.chat()
                tools.submit(app.chat).result()
                otel_budget.agent("helper", max_turns=50)(app.chat)()

    with start_worker(queue, pool="threads", concurrency=2, perform_ping_check=False):
        for result in [lead.delay() for _ in range(3)]:
            with pytest.raises(ErrorMaxTurns):
                result.get(timeout=60, interval=0.01)
    assert [run.usage.model_calls for run in runs] == [5] * 3
    assert provider.bill.requests == 15
    assert sum(run.usage.total_cost_usd for run in runs) == pytest.approx(provider.bill.usd)


def test_with_the_one_line_each_task_has_its_own_budget_and_shares_it_with_eager_ones(app):
    queue = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    queue.conf.update(broker_transport_options={"polling_interval": 0.01}, worker_hijack_root_logger=False)
    otel_budget.instrument(max_turns=3)

    @queue.task(name="step")
    def step():
        return calls_until_stopped(app, 2)

    @queue.task(name="job")
    def job():
        return [step.apply().result for _ in range(3)]

    with start_worker(queue, pool="solo", perform_ping_check=False):
        assert [job.delay().get(timeout=60, interval=0.01) for _ in range(2)] == [[2, 1, 0]] * 2
