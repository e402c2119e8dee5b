"""The settles that a process still owes its store."""

from __future__ import annotations

import itertools
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from otel_budget._budgets.stores.store import Account, Amount, Balance

Then = Callable[[list[Balance], Amount], None]


@dataclass(slots=True)
class Settle:
    hold_id: str
    accounts: Sequence[Account]
    amount: Amount
    then: Then | None = None  # gets the balances afterwards, and what was added to them
    step: Callable[[bool], list[Balance]] | None = None  # in place of a plain settle; takes `wait`
    number: int = 0
    taken: bool = False  # a thread is sending it


class Backlog:
    def __init__(self) -> None:
        self.owed: OrderedDict[int, Settle] = OrderedDict()
        self.newest = 0
        self._joinable: dict[tuple[Account, ...], Settle] = {}
        self._following_up: dict[int, int] = {}  # thread: the settle whose `then` it runs
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()

    def add(self, settle: Settle, *, unknown_to_store: bool = False) -> None:
        """Calls that the store never heard of are added up, so that an outage needs memory by account, not by call."""
        with self._changed:
            if unknown_to_store:
                earlier = self._joinable.setdefault(tuple(settle.accounts), settle)
                if earlier is not settle:
                    earlier.amount = Amount(*map(operator.add, earlier.amount, settle.amount))
                    return
            self.newest = settle.number = next(self._numbers)
            self.owed[settle.number] = settle

    def oldest_free(self) -> Settle | None:
        with self._changed:
            return next((settle for settle in self.owed.values() if not settle.taken), None)

    def send(self, settle: Settle, step: Callable[[Settle], list[Balance]]) -> None:
        """Does nothing if another thread has taken it. It stays owed if `step` raises."""
        with self._changed:
            if settle.taken:
                return
            settle.taken = True
            if self._joinable and self._joinable.get(tuple(settle.accounts)) is settle:
                del self._joinable[tuple(settle.accounts)]  # once sent, it may have been applied
        try:
            balances = step(settle)
            with self._changed:
                del self.owed[settle.number]
                self._following_up[threading.get_ident()] = settle.number
                self._changed.notify_all()
            if settle.then is not None:
                settle.then(balances, settle.amount)
        finally:
            with self._changed:
                settle.taken = settle.number not in self.owed
                self._following_up.pop(threading.get_ident(), None)
                self._changed.notify_all()

    def wait_until_sent(self, number: int, timeout: float, give_up: Callable[[], bool] = bool) -> bool:
        """Wait for the settles up to `number`. Returns whether the store has them."""
        with self._changed:
            self._changed.wait_for(lambda: self._sent(number) or give_up(), timeout)
            return self._sent(number)

    def wait_for_follow_ups(self, number: int, timeout: float) -> None:
        with self._changed:
            if threading.get_ident() not in self._following_up:  # else it would wait for itself
                self._changed.wait_for(lambda: all(n > number for n in self._following_up.values()), timeout)

    def _sent(self, number: int) -> bool:
        return next(iter(self.owed), number + 1) > number
