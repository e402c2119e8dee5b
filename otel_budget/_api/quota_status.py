"""Reading and resetting quotas from code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from otel_budget._budgets.budget import remaining
from otel_budget._budgets.quotas.active_quota import ActiveQuota
from otel_budget._budgets.quotas.quota_set import QuotaSet
from otel_budget._budgets.quotas.reservation import store_error
from otel_budget._budgets.stores.store import StoreFailure
from otel_budget._calls.state import state
from otel_budget._config.quota import Quota
from otel_budget._config.values import SettingError, wrong
from otel_budget._usage import Remaining
from otel_budget._util.money import to_usd


@dataclass(frozen=True, slots=True)
class QuotaStatus:
    """One key of a quota, in the current window. `spent` and `reserved` are in USD."""

    spent: float
    reserved: float
    tokens: int
    turns: int
    remaining: Remaining
    resets_at: datetime | None


def quota_status(quota: Quota | str, key: object = None) -> QuotaStatus:
    """What `key` has used of a quota, given as the `Quota` or its name. Blocks, and may raise `ErrorStore`."""
    quota_set, rule = _find(quota)
    if key is None and rule.quota.per is not None:
        raise SettingError(f"key: quota {rule.name!r} is kept for each {rule.quota.per!r}, so name one")
    budget = rule.budget(_stored_key(rule, key) or "")
    try:
        quota_set.read([budget])
    except StoreFailure as failure:
        raise store_error(failure) from failure
    spent, reserved = to_usd(budget.cost), to_usd(budget.held_cost)
    return QuotaStatus(spent, reserved, budget.tokens, budget.turns, remaining((budget,)), budget.resets_at)


def reset_quota(quota: Quota | str, key: object = None) -> None:
    """Zero what `key`, or every key, has spent. Holds stay. Blocks, and may raise `ErrorStore`."""
    quota_set, rule = _find(quota)
    stored = _stored_key(rule, key)
    try:
        quota_set.store_client.ask(lambda: quota_set.store_client.store.reset(rule.name, stored))
    except StoreFailure as failure:
        raise store_error(failure) from failure


def _stored_key(rule: ActiveQuota, key: object) -> str | None:
    """A trace is named by its id, as a number or in hex."""
    if key is None:
        return None
    if rule.quota.per is None:
        raise SettingError(f"key: quota {rule.name!r} has no keys")
    if isinstance(key, Mapping):  # as text it would be a key that has spent nothing
        raise wrong("key", f"the value of {rule.quota.per!r}, such as 'ann'", key)
    if rule.quota.per == "trace":
        return f"{key:032x}" if isinstance(key, int) else str(key).lower()
    return str(key)


def _find(quota: Quota | str) -> tuple[QuotaSet, ActiveQuota]:
    state.ensure_configured()
    quota_set = state.quotas
    rules = quota_set.rules if quota_set else []
    found = [rule for rule in rules if quota in (rule.quota, rule.name, rule.quota.name or rule.name)]
    if not found and isinstance(quota, Quota):  # the same one, written out again
        found = [rule for rule in rules if vars(rule.quota) == vars(quota)]
    if quota_set and found:
        return quota_set, found[0]
    known = ", ".join(repr(rule.name) for rule in rules) or "none"
    raise SettingError(f"quota must be one that was given to instrument() ({known}), not {quota!r}")
