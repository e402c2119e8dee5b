"""A quota made ready for use, and one of its accounts as a budget."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from otel_budget._budgets.budget import Budget
from otel_budget._budgets.hold import Hold
from otel_budget._budgets.ledger import LOCK, note_answer
from otel_budget._budgets.quotas.windows import window_bounds
from otel_budget._budgets.stores.client import Lease, StoreClient
from otel_budget._budgets.stores.store import Account, Balance
from otel_budget._budgets.wait_queue import WaitQueue
from otel_budget._config.limits import Limits
from otel_budget._config.quota import Quota
from otel_budget._util.faults import guard
from otel_budget._util.recent import Recent

_DAY = 86_400
KEPT_AFTER_WINDOW = 2 * _DAY  # so that a call that began in it can still settle
_TRACE_KEPT_DAYS = 8  # counted from midnight, so seven at least


class ActiveQuota:
    has_waited = False

    def __init__(self, quota: Quota, name: str, policy: Limits, store_client: StoreClient) -> None:
        self.quota, self.name, self.store_client = quota, name, store_client
        self.limits = policy.for_child(**quota.ceilings())
        self.fullest: tuple[float, Account] | None = None  # of the accounts that this process has charged
        self.answers: Recent[tuple[str, int], dict[str, deque[int]]] = Recent(2_000)
        self._zone = quota.zone()
        self._window: tuple[int, int, datetime | None] = 0, 0, None

    def key(self, attributes: Mapping[str, Any], trace_id: int) -> str | None:
        per = self.quota.per
        if per is None:
            return ""
        value = (f"{trace_id:032x}" if trace_id else None) if per == "trace" else attributes.get(per)
        return None if value is None or value == "" else str(value)

    def budget(self, key: str) -> QuotaBudget:
        """The key's account in the current window, with nothing in it until the store is asked."""
        quota, limits, now = self.quota, self.limits, time.time()
        if quota.overrides:
            with guard(f"asking for the overrides of quota {self.name!r}, so its usual limits apply"):
                if ceilings := quota.override(key):
                    limits = replace(limits, **ceilings)
        start, end, resets_at = self._window
        if quota.window is None:
            keep_until = (int(now) // _DAY + _TRACE_KEPT_DAYS) * _DAY if quota.per == "trace" else None
        else:
            if not start <= now < end:
                start, end = window_bounds(quota.window, self._zone, now)
                resets_at = datetime.fromtimestamp(end, UTC)
                self._window = start, end, resets_at
            keep_until = end + KEPT_AFTER_WINDOW
        account = Account(self.name, key, start, keep_until, limits.max_cost, limits.max_total_tokens, limits.max_turns)
        return QuotaBudget(self, account, limits, resets_at)


class QuotaBudget(Budget):
    """An account as the store last reported it. Tokens are not kept by side, so they all show as input."""

    busy_holds = 0
    loop: asyncio.AbstractEventLoop | None = None  # where the call was settled

    def __init__(self, rule: ActiveQuota, account: Account, limits: Limits, resets_at: datetime | None) -> None:
        Budget.__init__(self, "quota", account.quota, limits)
        self.rule, self.account, self.quota_key, self.resets_at = rule, account, account.key or None, resets_at
        if rule.has_waited:
            self.queue = rule.store_client.lines.get(account[:3])
        if rule.answers:
            self.answers = rule.answers.get(account[1:3])

    def show(self, balance: Balance, without: Hold | None = None) -> None:
        self.cost, self.input_tokens, self.turns, self.held_cost, self.held_tokens, self.busy_holds, _ = balance
        if without is not None:
            self.turns -= without.turns
            self.held_cost -= without.cost
            self.held_tokens -= without.tokens
            self.busy_holds -= 1

    def show_settled(self, balance: Balance, loop: asyncio.AbstractEventLoop | None) -> None:
        """Without the turns of calls in flight, so that each settle moves every sum by its own amount."""
        self.show(balance)
        self.turns, self.loop = self.turns - balance.held_turns, loop
        used, fullest = self.utilization() or 0.0, self.rule.fullest
        if fullest is None or used >= fullest[0] or fullest[1].window < self.account.window:
            self.rule.fullest = used, self.account
        self.wake()

    def note_answer(self, model: str, length: int) -> None:
        """Kept by key, since one user's long answers say nothing of another's."""
        with LOCK:
            note_answer(self, model, length)
        if self.answers is not None:
            self.rule.answers.put(self.account[1:3], self.answers)

    def wake(self) -> None:
        if self.rule.has_waited and (queue := self.rule.store_client.lines.get(self.account[:3])) is not None:
            queue.wake()

    def open_queue(self) -> WaitQueue:
        self.rule.has_waited = True
        return self.rule.store_client.lines.setdefault(self.account[:3], WaitQueue())

    def local_holds(self) -> list[Hold]:
        return [lease.hold for lease in self._leases()]

    def worth_waiting_for(self, worker: int | None) -> bool:
        """The store hears late of holds that will not end soon, so this process's own are taken off its count."""
        ignored = sum(not lease.marked_idle and not lease.hold.worth_waiting_for(worker) for lease in self._leases())
        return self.busy_holds > ignored

    def _leases(self) -> list[Lease]:
        return [
            lease
            for lease in self.rule.store_client.leases.copy().values()
            if lease.hold.open and any(account[:3] == self.account[:3] for account in lease.accounts)
        ]
