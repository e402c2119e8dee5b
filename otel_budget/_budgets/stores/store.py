"""What a quota store must do. Costs are whole nanodollars."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

JOB_SECONDS = 48 * 3600  # a batch has a day to finish


class Amount(NamedTuple):
    cost: int = 0
    tokens: int = 0
    turns: int = 0


class Job(NamedTuple):
    """Work that goes on at the provider after its request has ended, such as a batch."""

    id: str  # the provider's, which every process that sees the work knows
    worst_case: Amount
    lease: float = JOB_SECONDS


class Account(NamedTuple):
    """One key of one quota in one window. A limit of None is no limit."""

    quota: str
    key: str
    window: int  # its start in Unix seconds, or 0 if it never turns over
    keep_until: int | None = None  # Unix seconds after which the store may forget it
    max_cost: int | None = None
    max_tokens: int | None = None
    max_turns: int | None = None


class Balance(NamedTuple):
    """An account's state. Turns count from the moment they are reserved."""

    cost: int = 0
    tokens: int = 0
    turns: int = 0
    held_cost: int = 0
    held_tokens: int = 0
    busy_holds: int = 0  # holds worth waiting for: those not marked idle
    held_turns: int = 0  # the part of `turns` that is not settled yet


class StoreFailure(Exception):
    """The store gave no answer in bounded time. The step may or may not have been applied."""


class WouldBlock(Exception):
    """A step with `wait=False` would have had to wait. Nothing was applied."""


class Store(Protocol):
    """Each method is one atomic step, safe in any thread and in a forked child, and safe to repeat."""

    def reserve(
        self, hold: str, accounts: Sequence[Account], amount: Amount, *, lease: float, wait: bool = True
    ) -> tuple[bool, list[Balance]]:
        """Hold `amount` on every account, or on none if it would pass a limit. Returns the balances afterwards.

        A hold that is not renewed within `lease` seconds is charged in full: its call may have been billed.
        """

    def settle(
        self, hold: str, accounts: Sequence[Account], amount: Amount, *, job: Job | None = None, wait: bool = True
    ) -> list[Balance]:
        """Replace the hold by `amount`, once. It may have expired, or never have been reserved.

        A `job` gets an idle hold of its own on the same accounts, and on any that its id already has.
        """

    def conclude(self, job: str, amount: Amount, *, wait: bool = True) -> list[tuple[Account, Balance]]:
        """Replace a job's hold, live or expired, by `amount`. Returns its accounts, or none if it has no hold."""

    def renew(self, idle_by_hold: Mapping[str, bool], *, lease: float) -> None:
        """Extend these holds' leases, and mark each as idle or busy."""

    def tidy(self) -> None:
        """Do the slow upkeep that the other steps leave out. Called every few seconds from a background thread."""

    def read(self, accounts: Sequence[Account]) -> list[Balance]:
        """The balances, with expired holds charged."""

    def balances(self, quota: str | None = None) -> list[tuple[Account, Balance]]:
        """Every stored account, of one quota or all, with the limits that were last used for it."""

    def reset(self, quota: str, key: str | None = None) -> int:
        """Zero what one key or all keys have spent, keeping live holds. Returns the number of accounts."""

    def close(self) -> None: ...
