"""Counts what limits do to the calls that they do not stop: waits, lower maxima and resends."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from otel_budget._util.background import after_fork, fork_safe_lock

_Labels = tuple[tuple[str, Any], ...]

WAIT_TIME = "otel_budget.wait.time"
WAITS = "otel_budget.waits"
LOWERED_CALLS = "otel_budget.lowered_calls"
RESENDS = "otel_budget.resends"
RESEND_COST = "otel_budget.resend.cost"
_COUNTERS = {
    WAIT_TIME: ("s", "Time that calls waited for room in a budget."),
    WAITS: ("{wait}", "Times that a call waited for room in a budget."),
    LOWERED_CALLS: ("{call}", "Calls whose maximum output a limit lowered."),
    RESENDS: ("{request}", "Requests sent again because a lowered maximum cut the answer."),
    RESEND_COST: ("{USD}", "What the answers that were cut and discarded cost."),
}
_MOST_SERIES = 400

_lock = fork_safe_lock()


class LimitMetrics:
    """Plain sums that the SDK reads when it exports. A forked child stops reporting its parent's."""

    def __init__(self, meter: Meter) -> None:
        self._clear()
        after_fork(self._clear)
        for name, (unit, description) in _COUNTERS.items():
            meter.create_observable_counter(name, [partial(self._observe, name)], unit, description)

    def add(self, labels: _Labels, amounts: dict[str, float]) -> None:
        """Add to the counters with these names."""
        with _lock:
            if labels not in self._sums and len(self._sums) >= _MOST_SERIES:
                labels = ()
            sums = self._sums.setdefault(labels, {})
            for name, amount in amounts.items():
                sums[name] = sums.get(name, 0) + amount

    def _clear(self) -> None:
        self._sums: dict[_Labels, dict[str, float]] = {}

    def _observe(self, name: str, _options: CallbackOptions) -> Iterable[Observation]:
        return [Observation(sums[name], dict(labels)) for labels, sums in self._sums.copy().items() if sums.get(name)]
