"""Which runs a live session counts against."""

from __future__ import annotations

from dataclasses import replace

from opentelemetry.trace import Span

from otel_budget._calls.scope import Scope, here, surroundings


class Opening:
    """Where a session was opened. It keeps that run, and a run around whoever sends a message binds as well.

    A connection with no conversation may be pooled, so it keeps a run only while that is open.
    """

    def __init__(self, has_conversation: bool) -> None:
        self._scope, self._parent = here()
        self._runs, self._has_conversation = surroundings()[0], has_conversation

    def place_of_sender(self) -> tuple[Scope, Span]:
        """The scope and the parent span for a response that the running code causes."""
        own, runs = self._scope, surroundings()[0]
        if not self._has_conversation and (self._runs is None or self._runs.ended):
            return here()
        if runs is None or all(budget in own.budgets for budget in runs.budgets if budget.kind == "run"):
            return own, self._parent
        senders, parent = here()
        kept = tuple(budget for budget in own.budgets if budget not in senders.budgets)
        attributes = {**senders.attributes, **own.attributes}
        return replace(senders, budgets=kept + senders.budgets, attributes=attributes), parent
