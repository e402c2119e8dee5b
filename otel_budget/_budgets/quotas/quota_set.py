"""Turns the configured quotas into the accounts that one call counts against."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from otel_budget._budgets.quotas.active_quota import ActiveQuota, QuotaBudget
from otel_budget._budgets.quotas.reservation import QuotaReservation, bounded
from otel_budget._budgets.stores.client import StoreClient
from otel_budget._budgets.stores.names import is_shared
from otel_budget._budgets.stores.store import Account, Amount, Balance
from otel_budget._config.limits import Limits
from otel_budget._config.quota import Quota
from otel_budget._errors import ErrorAgent
from otel_budget._util.sync import running_loop


class QuotaSet:
    """Quotas that share a store."""

    def __init__(
        self, quotas: Sequence[Quota], store_client: StoreClient, policy: Limits, *, allow_on_error: bool = False
    ) -> None:
        self.store_client = store_client
        self.rules = [
            ActiveQuota(quota, name, policy, store_client) for quota, name in zip(quotas, _names(quotas), strict=True)
        ]
        self.dry_run = policy.dry_run
        self.allow_on_error = allow_on_error or policy.dry_run

    def reservation(self, attributes: Mapping[str, Any], trace_id: int) -> QuotaReservation:
        reservation = QuotaReservation(self.store_client, self.dry_run, self.allow_on_error)
        for rule in self.rules:
            key = rule.key(attributes, trace_id)
            if key is not None:
                reservation.budgets.append(budget := rule.budget(key))
                reservation.accounts.append(budget.account)
            elif not rule.quota.optional:
                reservation.missing = _missing_error(rule)
        return reservation

    def conclude(self, job: str, amount: Amount, then: Callable[[QuotaBudget], None]) -> None:
        """Charge the accounts that hold a job, whoever asks. `then` gets those whose window is still open."""
        loop = running_loop()

        def charged(account: Account, balance: Balance) -> None:
            for budget in (rule.budget(account.key) for rule in self.rules if rule.name == account.quota):
                if budget.account.window == account.window:
                    budget.show_settled(balance, loop)
                    then(budget)

        self.store_client.conclude(job, bounded(*amount), charged, wait=loop is None and not self.dry_run)

    def gauged(self) -> list[QuotaBudget]:
        """Each quota's one account, or the fullest that this process knows of, as the store has it now."""
        budgets = []
        for rule in self.rules:
            if rule.quota.per is None:
                budgets.append(rule.budget(""))
            elif rule.fullest is not None:
                budgets.append(rule.budget(rule.fullest[1].key))
        self.read(budgets)
        for budget in budgets:
            budget.rule.fullest = budget.utilization() or 0.0, budget.account
        return budgets

    def read(self, budgets: Sequence[QuotaBudget]) -> None:
        """Fill in their balances. Raises `StoreFailure`."""
        if budgets:
            balances = self.store_client.ask(
                lambda: self.store_client.store.read([budget.account for budget in budgets])
            )
            for budget, balance in zip(budgets, balances, strict=True):
                budget.show(balance)


def _names(quotas: Sequence[Quota]) -> Iterator[str]:
    """Quotas of the same shape get an account each. Every call charges them alike, so their order does not matter."""
    seen: dict[str, int] = {}
    for quota in quotas:
        name = quota.name or f"{quota.per or 'service'}/{quota.window or 'forever'}"
        if quota.per == "trace" and not is_shared(name):
            name = f"trace/{name}"  # the store shares these between services
        seen[name] = seen.get(name, 0) + 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"


def _missing_error(rule: ActiveQuota) -> ErrorAgent:
    per = rule.quota.per
    fix = "budget()" if per == "trace" else f"budget(attributes={{{per!r}: …}})"
    message = (
        f"Quota {rule.name!r} is kept for each {per!r}, and this call has none."
        f" Make the call inside `with otel_budget.{fix}:`, or declare the quota with optional=True."
    )
    return ErrorAgent(message, budget="quota", quota=rule.name)
