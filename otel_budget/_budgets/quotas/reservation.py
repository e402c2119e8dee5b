"""One call's dealings with a quota store. The store only keeps the sums: the ledger decides, on copies of them."""

from __future__ import annotations

from collections.abc import Callable

from otel_budget._budgets.hold import Hold
from otel_budget._budgets.quotas.active_quota import QuotaBudget
from otel_budget._budgets.stores.backlog import Settle
from otel_budget._budgets.stores.breaker import NotAsked
from otel_budget._budgets.stores.client import Lease, StoreClient
from otel_budget._budgets.stores.store import Account, Amount, Balance, Job, StoreFailure
from otel_budget._errors import ErrorAgent, ErrorStore
from otel_budget._util.sync import running_loop

Then = Callable[[QuotaBudget, Amount], None]

_NOTHING = Amount()
_MOST = 2**53  # of one step: a sum that overflowed would fail for ever, and hold up every settle behind it
_DRY_RUN_PATIENCE = 0.25
_NEAR = 8  # the lengths of answers start to matter when this many such holds would use a quota up


class QuotaReservation:
    missing: ErrorAgent | None = None  # a quota's attribute was not given
    answered = False  # the budgets show the store's balances
    _hold_id: str | None = None  # while the store has a hold, or may have one
    _is_async = False
    _held = _NOTHING

    def __init__(self, store_client: StoreClient, dry_run: bool, allow_on_error: bool) -> None:
        self.budgets: list[QuotaBudget] = []
        self.accounts: list[Account] = []  # theirs
        self.dry_run = dry_run
        self._store_client = store_client
        self._patience = _DRY_RUN_PATIENCE if dry_run else None
        self._allow_on_error = allow_on_error

    async def reserve(self, hold: Hold, is_async: bool) -> bool:
        """Hold in the store too. The budgets then show the balances without this hold. Raises `ErrorStore`."""
        store_client, self._is_async, self.answered = self._store_client, is_async, False
        accounts = self.accounts
        if self.dry_run:
            accounts = [Account(*account[:4]) for account in accounts]
        elif not hold.turns:  # then turns that are past their limit do not stand in its way
            accounts = [account._replace(max_turns=None) for account in accounts]
        hold_id = self._hold_id = store_client.new_id()
        amount = self._held = bounded(hold.cost, hold.tokens, hold.turns)

        def step(wait: bool) -> tuple[bool, list[Balance]]:
            return store_client.store.reserve(hold_id, accounts, amount, lease=store_client.lease_seconds, wait=wait)

        try:
            held, balances = await store_client.ask_without_blocking(step, is_async, self._patience)
        except StoreFailure as failure:
            if isinstance(failure, NotAsked):
                self._hold_id = None
            if not self._allow_on_error:
                raise store_error(failure) from failure
            if self._hold_id is not None:
                store_client.leases[hold_id] = Lease(hold, accounts)
            return True
        for position, budget in enumerate(self.budgets):
            budget.show(balances[position], hold if held else None)
        self.answered = True
        if held:
            store_client.leases[hold_id] = Lease(hold, accounts)
        else:
            self._hold_id = None
        return held

    async def withdraw(self, is_async: bool) -> None:
        """Give the hold back before the next attempt, which would otherwise wait for it."""
        store_client, hold_id = self._store_client, self._hold_id
        if hold_id is not None:

            def step(wait: bool) -> list[Balance]:
                return store_client.store.settle(hold_id, self.accounts, _NOTHING, wait=wait)

            try:
                await store_client.ask_without_blocking(step, is_async, self._patience)
            except StoreFailure:
                self.cancel()
            self._hold_id = None
            store_client.leases.pop(hold_id, None)

    def cancel(self) -> None:
        """Give back a hold that the store may have taken, though its answer never came."""
        if self._hold_id is not None:
            self.settle(_NOTHING, None)

    def lapse(self) -> None:
        """Stop renewing the hold, so that the store charges it in full."""
        self._store_client.leases.pop(self._hold_id or "", None)

    def settle(self, amount: Amount, then: Then | None, answer: tuple[str, int] | None = None) -> None:
        """Never blocks an event loop or a dry run, so `then` may be called later, in another thread."""
        if answer is not None:
            for budget in self.budgets:
                if budget.is_near(_NEAR * self._held.cost, _NEAR * self._held.tokens):
                    budget.note_answer(*answer)
        self._send(self._hold_id or self._store_client.new_id(), amount, then, None)

    def defer(self, job: str, then: Then) -> None:
        """Spend the turn, and leave the rest held under the provider's id for `QuotaSet.conclude`."""
        store_client, turns, left = (
            self._store_client,
            Amount(turns=self._held.turns),
            Job(job, self._held._replace(turns=0)),
        )
        hold_id = self._hold_id = self._hold_id or store_client.new_id()

        def step(wait: bool) -> list[Balance]:
            return store_client.store.settle(hold_id, self.accounts, turns, job=left, wait=wait)

        store_client.deferring[hold_id] = job, step
        self._send(hold_id, turns, then, step)

    def _send(
        self, hold_id: str, amount: Amount, then: Then | None, step: Callable[[bool], list[Balance]] | None
    ) -> None:
        loop, reserved, self._hold_id = running_loop(), self._hold_id is not None, None

        def settled(balances: list[Balance], amount: Amount) -> None:
            for position, budget in enumerate(self.budgets):
                budget.show_settled(balances[position], loop)
                if then is not None:
                    then(budget, amount)

        wait = loop is None and not self._is_async and not self.dry_run
        self._store_client.settle(Settle(hold_id, self.accounts, amount, settled, step), wait=wait, reserved=reserved)


def bounded(cost: int, tokens: int, turns: int) -> Amount:
    return Amount(cost if cost < _MOST else _MOST, tokens if tokens < _MOST else _MOST, turns)


def store_error(failure: StoreFailure) -> ErrorStore:
    message = (
        f"The quotas cannot be checked. {str(failure).rstrip('.')}."
        " Try again, or set on_store_error='allow' to let calls go while the store is down."
    )
    return ErrorStore(message, budget="quota")
