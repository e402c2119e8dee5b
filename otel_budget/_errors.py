"""The errors that a limit raises."""

from __future__ import annotations

from datetime import datetime
from typing import Any, ClassVar

from otel_budget._usage import Usage


class ErrorAgent(RuntimeError):
    """A limit stopped a call. Asking again is refused again, except after `ErrorBusy` and `ErrorStore`."""

    reason: ClassVar[str] = "unenforceable"  # the value of `otel_budget.stopped_by`

    usage: Usage = Usage()
    """What the budget had used."""
    budget: str | None = None
    """The kind of budget: `run`, `trace`, `process` or `quota`."""
    response: Any = None
    """The reply or result that was already paid for, if there is one."""
    quota: str | None = None
    key: str | None = None
    resets_at: datetime | None = None

    def __init__(self, message: str = "", **fields: Any) -> None:
        super().__init__(message)
        vars(self).update(fields)

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        fields = dict(vars(self))
        try:
            pickle.dumps(self.response)
        except Exception:  # an open stream or a local class must not keep the stop from crossing processes
            fields["response"] = None
        return type(self), self.args, fields


class ErrorMaxTurns(ErrorAgent):
    """Turn number `turn` would pass `limit`."""

    reason = "max_turns"
    turn: int
    limit: int


class ErrorBudget(ErrorAgent):
    """The call needs `needed` USD, and `spent` plus `reserved` leave less than that of `limit`."""

    reason = "max_cost"
    spent: float
    reserved: float
    limit: float
    needed: float


class ErrorMaxTokens(ErrorAgent):
    """The call needs `needed` tokens, and `used` plus `reserved` leave fewer than that of `limit`."""

    reason = "max_total_tokens"
    used: int
    reserved: int
    limit: int
    needed: int


class ErrorLoop(ErrorAgent):
    """The model asked for `tool` with the same arguments more than `limit` times."""

    reason = "max_repeats"
    tool: str
    limit: int


class ErrorUnpriced(ErrorAgent):
    """A cost limit cannot bind, because `model` has no price."""

    reason = "unpriced"
    model: str


class ErrorBusy(ErrorAgent):
    """Calls in flight held the budget for `max_wait` seconds with no progress. Worth a retry."""

    reason = "busy"


class ErrorStore(ErrorAgent):
    """The quota store gave no answer. Worth a retry."""

    reason = "store"
