"""Quotas in a SQLite file, shared by the processes of one machine. docs/quota-stores.md has the format."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from otel_budget._budgets.stores.names import SETTLED_COUNT, Names
from otel_budget._budgets.stores.sqlite_file import File
from otel_budget._budgets.stores.sqlite_rows import Held
from otel_budget._budgets.stores.sqlite_steps import Step
from otel_budget._budgets.stores.store import Account, Amount, Balance, Job
from otel_budget._util.recent import Recent


class SqliteStore:
    def __init__(self, path: str | os.PathLike[str], namespace: str) -> None:
        self.path = Path(path).absolute()
        self._names = Names(namespace)
        self._file = File(self.path)
        # Only the process that made a hold settles it, so memory can spare the file a read and two writes.
        self._granted: Recent[str, tuple[Held, Sequence[Account]]] = Recent()
        self._settled: Recent[str, None] = Recent(SETTLED_COUNT)

    def reserve(
        self, hold: str, accounts: Sequence[Account], amount: Amount, *, lease: float, wait: bool = True
    ) -> tuple[bool, list[Balance]]:
        name, names = self._names.hold(hold), list(map(self._names.account, accounts))

        def work(step: Step) -> tuple[bool, list[Balance]]:
            if hold in self._settled:
                return False, step.read(names)
            granted, balances = step.reserve(name, names, accounts, amount, lease)
            if granted is not None and granted.state == "busy" and len(set(names)) == len(names):
                self._granted.put(hold, (granted, accounts))
            return granted is not None, balances

        return self._file.run(wait, work)

    def settle(
        self, hold: str, accounts: Sequence[Account], amount: Amount, *, job: Job | None = None, wait: bool = True
    ) -> list[Balance]:
        def work(step: Step) -> list[Balance]:
            step.on_commit = lambda: self._settled.put(hold, None)
            granted, held_on = self._granted.pop(hold, (None, None))
            as_granted = granted if held_on == accounts and job is None else None
            if as_granted and (balances := step.settle_granted(as_granted, amount)):
                return balances
            names = list(map(self._names.account, accounts))
            if hold in self._settled:
                return step.read(names)
            left = job and job._replace(id=self._names.job(job.id))
            return step.settle(self._names.hold(hold), names, accounts, amount, left)

        return self._file.run(wait, work)

    def conclude(self, job: str, amount: Amount, *, wait: bool = True) -> list[tuple[Account, Balance]]:
        return self._file.run(wait, lambda step: step.conclude(self._names.job(job), amount))

    def renew(self, idle_by_hold: Mapping[str, bool], *, lease: float) -> None:
        states = {self._names.hold(hold): "idle" if idle else "busy" for hold, idle in idle_by_hold.items()}
        if states:
            self._file.run(True, lambda step: step.renew(states, lease))

    def tidy(self) -> None:
        self._file.tidy()

    def read(self, accounts: Sequence[Account], *, wait: bool = True) -> list[Balance]:
        return self._file.run(wait, lambda step: step.read(list(map(self._names.account, accounts))))

    def balances(self, quota: str | None = None) -> list[tuple[Account, Balance]]:
        found: list[tuple[Account, Balance]] = []
        for prefix in self._names.prefixes(quota):
            after = prefix
            while page := self._file.run(True, partial(Step.page, prefix=prefix, after=after)):
                found += page.values()
                after = next(reversed(page))
        return found

    def reset(self, quota: str, key: str | None = None) -> int:
        return self._file.run(True, lambda step: step.reset(self._names.prefix(quota, key)))

    def close(self) -> None:
        self._file.close()
