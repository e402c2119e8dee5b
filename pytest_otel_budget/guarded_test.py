"""Puts one test under a guard of its own, which covers its threads and child processes too."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from otel_budget._budgets.decision import used_up
from otel_budget._budgets.refusals import limit_error
from otel_budget._guard.guard import Guard
from otel_budget._testing.session import AmbientSession, Session, session
from otel_budget._util.money import to_usd

from .baseline import Used
from .markers import our_markers


class GuardedTest(ExitStack):
    """One test's guard, with the limits of its `budget` marker, and its session.

    A test that asks for no session gets none, since a run around it would change the spans and budgets inside.
    """

    reported = False  # the test has failed, so its teardown need not say why again

    def __init__(self, item: pytest.Item, folder: Path) -> None:
        super().__init__()
        self._ambient: AmbientSession | None = None
        options = _marker_options(item)
        try:
            self._block = session(item.nodeid, **options)
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"@pytest.mark.budget: {error}", pytrace=False) from None
        is_dry_run = str(options.get("on_limit")).lower() == "warn"
        self.guard = Guard(folder, "@pytest.mark.budget", {} if is_dry_run else options)
        self.enter_context(self.guard.in_force())

    def session(self) -> Session:
        if self._ambient is None:
            self._ambient = AmbientSession(self._block)
            self.guard.session_budget = self._ambient.budget
            self.callback(self._ambient.close)
        return self._ambient.session

    def table(self) -> str:
        return "" if self._ambient is None else self._ambient.table()

    def used(self) -> Used:
        balance = self.guard.balance()
        return Used(balance.tokens, balance.turns, to_usd(balance.cost))

    def stop(self) -> str | None:
        """Why the test's limits or the suite's stopped it, whether or not the error reached the test."""
        if (stop := self.guard.note("stop")) is not None or not self.guard.limits:
            return stop
        balance = self.guard.balance()
        if (setting := used_up(balance, passed=True)) is not None:
            return str(limit_error(balance, setting, "Usage that was only known afterwards went over the limit"))
        return self.guard.note("unguarded")


def _marker_options(item: pytest.Item) -> dict[str, Any]:
    """Of the markers on a test, its class and its module, the closest that gives an option wins."""
    options: dict[str, Any] = {}
    for marker in our_markers(item):
        if marker.args:
            pytest.fail("@pytest.mark.budget takes its limits by name, such as max_cost=0.05", pytrace=False)
        options = {**marker.kwargs, **options}
    return options
