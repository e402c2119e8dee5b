"""Talks to a store for one process: keeps event loops free, live holds alive, and failed settles for another try."""

from __future__ import annotations

import asyncio
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from otel_budget._budgets.hold import Hold
from otel_budget._budgets.stores.backlog import Backlog, Settle
from otel_budget._budgets.stores.breaker import Breaker, NotAsked
from otel_budget._budgets.stores.pool import Pool
from otel_budget._budgets.stores.store import Account, Amount, Balance, Store, StoreFailure, WouldBlock
from otel_budget._budgets.wait_queue import WaitQueue
from otel_budget._util.background import after_fork, fork_safe_lock
from otel_budget._util.faults import report_fault
from otel_budget._util.sync import running_loop

T = TypeVar("T")

_BEAT_SECONDS = 0.5
_YOUNG_SECONDS = 1.0  # most calls end before their lease needs a thought
_PROBE_SECONDS = 0.2
_TIDY_SECONDS = 5.0
_CATCH_UP_SECONDS = 0.25
_starting = fork_safe_lock()


class Lease:
    __slots__ = ("accounts", "hold", "marked_idle", "started")

    def __init__(self, hold: Hold, accounts: Sequence[Account]) -> None:
        self.hold, self.accounts = hold, accounts
        self.started = time.monotonic()
        self.marked_idle = False


class StoreClient:
    lease_seconds = 10.0

    def __init__(self, store: Store, on_failure: Callable[[], None]) -> None:
        self.store = store
        self._on_failure = on_failure
        self._start_afresh()
        after_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        self.leases: dict[str, Lease] = {}
        self.deferring: dict[str, tuple[str, Callable[[bool], object]]] = {}  # by hold, until sent: job and step
        self.lines: weakref.WeakValueDictionary[tuple[str, str, int], WaitQueue] = weakref.WeakValueDictionary()
        self._breaker, self._backlog, self._pool = Breaker(self._on_failure), Backlog(), Pool()
        self._id_prefix, self._numbers = os.urandom(8).hex(), itertools.count()
        self._attention = threading.Event()
        self._resending = threading.Lock()
        self._started = self._used = False
        self._pid = os.getpid()

    def new_id(self) -> str:
        if not self._started or self._pid != os.getpid():
            self._start()
        self._used = True
        return f"{self._id_prefix}-{next(self._numbers)}"

    def ask(self, step: Callable[[], T]) -> T:
        """Run one store step, after this process's earlier settles. Blocks. Raises `StoreFailure`."""
        return self._ask_after(self._backlog.newest, time.monotonic() + _CATCH_UP_SECONDS, lambda _: step())

    async def ask_without_blocking(self, step: Callable[[bool], T], is_async: bool, patience: float | None = None) -> T:
        """`step` takes `wait`. It goes to a thread if it would block an event loop, or might outlast `patience`."""
        may_wait = not is_async and patience is None
        if not self._backlog.owed:
            try:
                return self._breaker.ask(step, may_wait)
            except WouldBlock:
                pass
        job = partial(self._ask_after, self._backlog.newest, time.monotonic() + _CATCH_UP_SECONDS, step)
        if may_wait:
            return job()
        self._breaker.check()
        future: Future[T] = Future()
        self._pool.submit(partial(_resolve, future, job))
        try:
            if not is_async:
                return future.result(patience)
            if running_loop() is None:
                import anyio.to_thread  # the SDKs also run on trio, and bring this with them

                return await anyio.to_thread.run_sync(future.result, patience, abandon_on_cancel=True)
            async with asyncio.timeout(patience):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            raise StoreFailure("The quota store is slow to answer") from None

    def settle(self, settle: Settle, *, wait: bool, reserved: bool) -> None:
        """Never raises for the store. What cannot be done now is done in the background."""
        try:
            balances = self._send(settle, wait)
        except WouldBlock:
            self._backlog.add(settle)
            self._pool.submit(partial(self._send_owed, settle))
        except StoreFailure as failure:
            self._backlog.add(settle, unknown_to_store=not reserved and isinstance(failure, NotAsked))
        else:
            if settle.then is not None:
                settle.then(balances, settle.amount)

    def conclude(self, job: str, amount: Amount, then: Callable[[Account, Balance], None], *, wait: bool) -> None:
        """Like `settle`. `then` gets each account that was charged."""
        accounts: list[Account] = []

        def step(wait: bool) -> list[Balance]:
            for deferred, earlier in self.deferring.copy().values():  # owed steps go out in any order
                if deferred == job:
                    earlier(wait)
            charged = self.store.conclude(job, amount, wait=wait)
            accounts[:] = [account for account, _ in charged]
            return [balance for _, balance in charged]

        def concluded(balances: list[Balance], _amount: Amount) -> None:
            for account, balance in zip(accounts, balances, strict=True):
                then(account, balance)

        self.settle(Settle(self.new_id(), (), amount, concluded, step), wait=wait, reserved=True)

    def flush(self, timeout: float) -> bool:
        """Wait for the settles that are owed now, and for their thresholds. Returns whether the store has them all."""
        backlog, deadline = self._backlog, time.monotonic() + timeout
        newest = backlog.newest
        if backlog.owed:
            self._attention.set()
        sent = backlog.wait_until_sent(newest, timeout)
        backlog.wait_for_follow_ups(newest, deadline - time.monotonic())
        return sent

    def _start(self) -> None:
        with _starting:
            if self._pid != os.getpid():  # forked in C, past Python's hooks: the workers must not share ids
                self._start_afresh()
            if not self._started:
                self._started = True
                self._pool.grow()
                with suppress(RuntimeError):  # at exit, where a call is better checked without renewals than not at all
                    threading.Thread(target=self._keep, name="otel-budget-quotas", daemon=True).start()

    def _ask_after(self, number: int, deadline: float, step: Callable[[bool], T]) -> T:
        if self._backlog.owed:
            self._backlog.wait_until_sent(number, deadline - time.monotonic(), lambda: self._breaker.tripped)
        return self._breaker.ask(step)

    def _send(self, settle: Settle, wait: bool = True) -> list[Balance]:
        def plain(wait: bool) -> list[Balance]:
            return self.store.settle(settle.hold_id, settle.accounts, settle.amount, wait=wait)

        balances = self._breaker.ask(settle.step or plain, wait)
        if settle.step is not None:
            self.deferring.pop(settle.hold_id, None)
        self.leases.pop(settle.hold_id, None)
        return balances

    def _send_owed(self, settle: Settle) -> None:
        with suppress(StoreFailure):
            self._backlog.send(settle, self._send)

    def _resend(self) -> None:
        try:
            while not self._breaker.tripped and (settle := self._backlog.oldest_free()) is not None:
                self._send_owed(settle)
        finally:
            self._resending.release()

    def _keep(self) -> None:
        """Settles are left to the pool: they may run a user's callback, and renewals cannot wait for that."""
        beat_at, tidy_at = 0.0, time.monotonic() + _TIDY_SECONDS
        while True:
            self._attention.wait(_PROBE_SECONDS if self._breaker.tripped else _BEAT_SECONDS)
            self._attention.clear()
            try:
                now = time.monotonic()
                if self._breaker.wanted or self.leases or self._backlog.owed:
                    self._breaker.probe(self.store)
                if self._breaker.tripped:
                    continue
                if now >= beat_at:
                    beat_at = now + _BEAT_SECONDS
                    self._renew()
                if self._backlog.owed and self._resending.acquire(blocking=False):
                    self._pool.submit(self._resend)
                if self._used and now >= tidy_at:
                    self._used, tidy_at = False, now + _TIDY_SECONDS
                    self._breaker.ask(lambda _: self.store.tidy())
            except StoreFailure:
                continue
            except Exception as fault:
                report_fault("keeping the quota store", fault)

    def _renew(self) -> None:
        old = time.monotonic() - _YOUNG_SECONDS
        leases = {name: lease for name, lease in self.leases.copy().items() if lease.started < old}
        for lease in leases.values():  # another process may be waiting for it
            lease.hold.read_ahead(only_if_idle=True)
        idle = {name: not lease.hold.worth_waiting_for(None) for name, lease in leases.items()}
        if idle:
            self._breaker.ask(lambda _: self.store.renew(idle, lease=self.lease_seconds))
            for name, lease in leases.items():
                lease.marked_idle = idle[name]


def _resolve(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
