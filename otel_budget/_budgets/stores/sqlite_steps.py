"""What each transaction does to the SQLite store's tables."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Sequence
from zlib import crc32

from otel_budget._budgets.stores.names import (
    EXPIRED_HOLD_SECONDS,
    NEVER,
    SETTLED_COUNT,
    SETTLED_SECONDS,
    stored_account,
)
from otel_budget._budgets.stores.sqlite_rows import HAS_NO_HOLDS, NOTHING_SPENT, SUMS, Held, Row
from otel_budget._budgets.stores.store import Account, Amount, Balance, Job

_BATCH = 500
# A new account's row id is the checksum of its name, if that is free. It is then found without the index of names,
# whose lower pages are in no CPU cache when there are many users.
_STORE = (
    "REPLACE INTO accounts (rowid, name, keep_until, sums) "
    "VALUES (coalesce(?1, (SELECT ?2 WHERE NOT EXISTS (SELECT 1 FROM accounts WHERE rowid = ?2))), ?3, ?4, ?5)"
)


class Step:
    """What a connection's transactions do, one after another."""

    __slots__ = ("known", "now", "on_commit", "rows", "sql")

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self.sql = cursor.execute
        self.now = 0.0
        self.rows: dict[str, Row] = {}  # those that this transaction has read
        self.known: dict[str, Row] = {}  # those with holds, as last saved, so that their settles need no read
        self.on_commit: Callable[[], None] | None = None  # runs before the next step can start

    def forget(self) -> None:
        """The file may differ from what is in memory: another connection has written, or a transaction has failed."""
        self.rows, self.known, self.on_commit = {}, {}, None

    def reserve(
        self, hold: str, names: list[str], accounts: Sequence[Account], amount: Amount, lease: float
    ) -> tuple[Held | None, list[Balance]]:
        rows = self._current(names)
        granted = True
        for position, row in enumerate(rows):
            row.adopt(accounts[position])
            granted = granted and row.admits(accounts[position], amount)
        cost, tokens, turns = amount
        held_on = names[0] if len(names) == 1 else "\n".join(dict.fromkeys(names))
        new = Held(hold, "busy", self.now + lease, cost, tokens, turns, held_on)
        if granted and self.sql("INSERT OR IGNORE INTO holds VALUES (?, ?, ?, ?, ?, ?, ?)", new).rowcount:
            self._book(new, +1)
            return new, list(map(Row.balance, rows))
        return self._hold(hold), list(map(Row.balance, rows))

    def settle_granted(self, granted: Held, amount: Amount) -> list[Balance] | None:
        """For a hold as this process got it, so that no record is needed. Does nothing if the hold has changed."""
        rows = self._current(granted.accounts.splitlines())
        unchanged = "DELETE FROM holds WHERE name = ? AND state = 'busy' AND accounts = ?"  # a reset can take some off
        if not self.sql(unchanged, (granted.name, granted.accounts)).rowcount:
            return None
        balances = []
        for row in rows:
            row.quota_set(granted, -1)
            row.spend(amount.cost, amount.tokens, amount.turns)
            balances.append(row.balance())
        return balances

    def settle(
        self, hold: str, names: list[str], accounts: Sequence[Account], amount: Amount, job: Job | None
    ) -> list[Balance]:
        rows = self._current(names)
        if self.sql("INSERT OR IGNORE INTO settled (name, at) VALUES (?, ?)", (hold, self.now)).rowcount:
            self._release(hold)
            for row, account in zip(rows, accounts, strict=True):
                row.adopt(account)
            if any(amount):
                for name in set(names):
                    self.rows[name].spend(*amount)
            if job is not None:
                held_on = dict.fromkeys(self._release(job.id) + names)
                new = Held(job.id, "idle", self.now + job.lease, *job.worst_case, "\n".join(held_on))
                self.sql("INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?, ?)", new)
                self._book(new, +1)
        return list(map(Row.balance, rows))

    def conclude(self, job: str, amount: Amount) -> list[tuple[Account, Balance]]:
        names, charged = self._release(job), []
        for name, row in zip(names, self._current(names), strict=True):
            row.spend(*amount)
            charged.append(_entry(name, row))
        return charged

    def renew(self, states: dict[str, str], lease: float) -> None:
        for name, state in states.items():
            if hold := self._hold(name):
                self._change(hold, state, self.now + lease)

    def read(self, names: list[str]) -> list[Balance]:
        return [row.balance() for row in self._current(names)]

    def page(self, prefix: str, after: str) -> dict[str, tuple[Account, Balance]]:
        self._expire()
        self.save()
        select = "SELECT name, sums FROM accounts WHERE name > ? AND name < ? ORDER BY name LIMIT ?"
        found = self.sql(select, (after, prefix + "\x7f", _BATCH))
        return {name: _entry(name, Row(*SUMS.unpack(sums))) for name, sums in found}

    def reset(self, prefix: str) -> int:
        self._expire()
        self.save()
        # These charges are wiped, so a late settle must not take them back from later spending.
        for hold, names in self.sql("SELECT name, accounts FROM holds WHERE state = 'expired'").fetchall():
            others = "\n".join(name for name in names.splitlines() if not name.startswith(prefix))
            self.sql("UPDATE holds SET accounts = ? WHERE name = ?", (others, hold))
        self.known.clear()
        update = f"UPDATE accounts SET sums = {NOTHING_SPENT} WHERE name > ? AND name < ?"
        return self.sql(update, (prefix, prefix + "\x7f")).rowcount

    def sweep(self) -> bool:
        """Forget a batch of what is too old. True if there may be more."""
        self._expire()
        self.save()
        self.sql("DELETE FROM holds WHERE state = 'expired' AND deadline < ?", (self.now - EXPIRED_HOLD_SECONDS,))
        accounts = self.sql(
            "DELETE FROM accounts WHERE rowid IN "
            f"(SELECT rowid FROM accounts WHERE keep_until < ? AND {HAS_NO_HOLDS} LIMIT ?)",
            (self.now, _BATCH),
        ).rowcount
        settled = self.sql(
            "DELETE FROM settled WHERE at < ? AND number <= "
            "min((SELECT min(number) FROM settled) + ?, (SELECT max(number) FROM settled) - ?)",
            (self.now - SETTLED_SECONDS, _BATCH, SETTLED_COUNT),
        ).rowcount
        return max(accounts, settled) >= _BATCH

    def pause(self) -> None:
        self.sql("UPDATE meta SET paused_at = ?", (self.now,))

    def save(self) -> None:
        for name, row in self.rows.items():
            if not row.changed:
                continue
            sums = bytearray(row.packed())  # sqlite3 binds this type at once, but looks for an adapter for bytes
            if not row.kept_longer and row.rowid is not None:
                self.sql("UPDATE accounts SET sums = ? WHERE rowid = ?", (sums, row.rowid))
                if row.holds:
                    row.changed, self.known[name] = False, row
            else:
                self.sql(_STORE, (row.rowid, crc32(name.encode()), name, row.keep_until, sums))
        self.rows.clear()

    def _load(self, name: str) -> Row:
        if (row := self.known.pop(name, None)) is not None:
            self.rows[name] = row
            return row
        hint = crc32(name.encode())
        found = (
            self.sql("SELECT sums, rowid FROM accounts WHERE rowid = ? AND name = ?", (hint, name)).fetchone()
            or self.sql("SELECT sums, rowid FROM accounts WHERE name = ?", (name,)).fetchone()
        )
        row = self.rows[name] = Row(*SUMS.unpack(found[0]) + found[1:]) if found else Row()
        return row

    def _current(self, names: list[str]) -> list[Row]:
        """These accounts, with their expired holds charged."""
        rows = []
        for name in names:
            rows.append(row := self.rows.get(name) or self._load(name))
            if row.check_at <= self.now:
                self._expire()
                (first,) = self.sql("SELECT min(deadline) FROM holds WHERE state != 'expired'").fetchone()
                row.check_at = first if row.holds and first is not None else NEVER
                row.changed = True
        return rows

    def _expire(self) -> None:
        for found in self.sql("SELECT * FROM holds WHERE deadline <= ? AND state != 'expired'", (self.now,)).fetchall():
            self._change(Held(*found), "expired", self.now)

    def _hold(self, name: str) -> Held | None:
        found = self.sql("SELECT * FROM holds WHERE name = ?", (name,)).fetchone()
        return Held(*found) if found else None

    def _release(self, name: str) -> list[str]:
        """Delete a hold, if there is one. Returns the names of its accounts."""
        if (hold := self._hold(name)) is None:
            return []
        self._book(hold, -1)
        self.sql("DELETE FROM holds WHERE name = ?", (name,))
        return hold.accounts.splitlines()

    def _change(self, hold: Held, state: str, deadline: float) -> None:
        self._book(hold, -1)
        self._book(hold._replace(state=state, deadline=deadline), +1)
        self.sql("UPDATE holds SET state = ?, deadline = ? WHERE name = ?", (state, deadline, hold.name))

    def _book(self, hold: Held, sign: int) -> None:
        for name in hold.accounts.splitlines():
            (self.rows.get(name) or self._load(name)).quota_set(hold, sign)


def _entry(name: str, row: Row) -> tuple[Account, Balance]:
    return stored_account(name, row.keep_until, row.limits()), row.balance()
