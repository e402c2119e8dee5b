"""The SQLite store's tables, and their rows in memory."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import NamedTuple

from otel_budget._budgets.stores.names import NEVER
from otel_budget._budgets.stores.store import Account, Amount, Balance

APPLICATION_ID = int.from_bytes(b"OTBQ")
VERSION = 1
SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    "CREATE TABLE meta (version INTEGER, paused_at REAL, opened_at REAL)",
    f"INSERT INTO meta VALUES ({VERSION}, 0, 0)",
    "CREATE TABLE accounts (name TEXT UNIQUE, keep_until INTEGER, sums BLOB)",
    "CREATE INDEX accounts_by_age ON accounts (keep_until)",
    """CREATE TABLE holds (name TEXT PRIMARY KEY, state TEXT, deadline REAL,
        cost INTEGER, tokens INTEGER, turns INTEGER, accounts TEXT) WITHOUT ROWID""",
    "CREATE TABLE settled (number INTEGER PRIMARY KEY, name TEXT UNIQUE, at REAL)",
)
# In columns, numbers take as many bytes as they need. A row that grew would split its page, and so write several.
SUMS = struct.Struct("<6q2id4q")
NOTHING_SPENT = "CAST(zeroblob(24) || substr(sums, 25) AS BLOB)"
HAS_NO_HOLDS = "substr(sums, 49, 4) = zeroblob(4)"
_NO_LIMIT = -1
_LARGEST = 2**63 - 1


class Held(NamedTuple):
    name: str
    state: str  # busy, idle or expired
    deadline: float
    cost: int
    tokens: int
    turns: int
    accounts: str  # their names, one a line


@dataclass(slots=True)
class Row:
    """An account. It carries the totals of its holds, so that a step costs the same however many there are."""

    cost: int = 0
    tokens: int = 0
    turns: int = 0
    held_cost: int = 0
    held_tokens: int = 0
    held_turns: int = 0
    holds: int = 0
    busy_holds: int = 0
    check_at: float = NEVER  # none of its holds expires before this
    keep_until: int = 0
    max_cost: int = _NO_LIMIT
    max_tokens: int = _NO_LIMIT
    max_turns: int = _NO_LIMIT
    rowid: int | None = None  # None until it is stored
    kept_longer: bool = False
    changed: bool = False

    def packed(self) -> bytes:
        return SUMS.pack(
            self.cost,
            self.tokens,
            self.turns,
            self.held_cost,
            self.held_tokens,
            self.held_turns,
            self.holds,
            self.busy_holds,
            self.check_at,
            self.keep_until,
            self.max_cost,
            self.max_tokens,
            self.max_turns,
        )

    def limits(self) -> list[int | None]:
        return [None if limit == _NO_LIMIT else limit for limit in (self.max_cost, self.max_tokens, self.max_turns)]

    def balance(self) -> Balance:
        turns = self.turns + self.held_turns
        return Balance(
            self.cost, self.tokens, turns, self.held_cost, self.held_tokens, self.busy_holds, self.held_turns
        )

    def admits(self, account: Account, amount: Amount) -> bool:
        return (
            (account.max_cost is None or self.cost + self.held_cost + amount.cost <= account.max_cost)
            and (account.max_tokens is None or self.tokens + self.held_tokens + amount.tokens <= account.max_tokens)
            and (account.max_turns is None or self.turns + self.held_turns + amount.turns <= account.max_turns)
        )

    def adopt(self, account: Account) -> None:
        _, _, _, keep_until, cost, tokens, turns = account
        if (keep_until := NEVER if keep_until is None else keep_until) > self.keep_until:
            self.keep_until, self.kept_longer = keep_until, True
        limits = (
            _NO_LIMIT if cost is None else cost,
            _NO_LIMIT if tokens is None else tokens,
            _NO_LIMIT if turns is None else turns,
        )
        if self.kept_longer or limits != (self.max_cost, self.max_tokens, self.max_turns):
            self.max_cost, self.max_tokens, self.max_turns = (min(limit, _LARGEST) for limit in limits)
            self.changed = self.changed or self.rowid is not None  # a refusal opens no account

    def spend(self, cost: int, tokens: int, turns: int) -> None:
        self.cost += cost
        self.tokens += tokens
        self.turns += turns
        self.changed = True

    def quota_set(self, hold: Held, sign: int) -> None:
        """Put a hold on the account (+1) or take it off (-1)."""
        _, state, deadline, cost, tokens, turns, _ = hold
        if state == "expired":
            # Never below zero: the account may have been forgotten and opened again since the charge.
            self.spend(max(sign * cost, -self.cost), max(sign * tokens, -self.tokens), max(sign * turns, -self.turns))
            return
        self.held_cost += sign * cost
        self.held_tokens += sign * tokens
        self.held_turns += sign * turns
        self.holds += sign
        self.busy_holds += sign * (state == "busy")
        if not self.holds or deadline < self.check_at:
            self.check_at = deadline if self.holds else NEVER
        self.changed = True
