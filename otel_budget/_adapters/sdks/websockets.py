"""WebSocket sessions are not counted, so opening one under a limit gives a warning."""

from __future__ import annotations

from typing import Any

from otel_budget._calls.scope import here, watching
from otel_budget._calls.state import state
from otel_budget._util.faults import guard, log_once
from otel_budget._util.patch import patch


def warn_if_limited(api: str) -> None:
    with guard("noticing a live session"):
        if watching() and (state.has_limits() or any(budget.limits.binds for budget in here()[0].budgets)):
            message = "%s runs over a WebSocket, which no limit counts. Charge its usage with otel_budget.record()."
            log_once(("websocket", api), message, api)


def warn_when_opened(owner: Any, method: str, api: str) -> None:
    def wrapper(wrapped: Any, _instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        warn_if_limited(api)
        return wrapped(*args, **kwargs)

    if hasattr(owner, method):
        patch(owner, method, wrapper)
