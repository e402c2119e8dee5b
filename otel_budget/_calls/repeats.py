"""Notices a model that keeps asking for the same thing. Only hashes are kept."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

from otel_budget._budgets import ledger
from otel_budget._budgets.budget import Budget
from otel_budget._formats.api import Part
from otel_budget._formats.content import parsed_arguments


def fingerprints(calls: Sequence[Part]) -> list[tuple[str, bytes]]:
    """The order of keys and the spacing do not matter. Several choices that agree are one request."""
    by_choice: dict[int, Counter[tuple[str, bytes]]] = {}
    for call in calls:
        text = json.dumps([call.name, parsed_arguments(call.text)], sort_keys=True, default=str)
        by_choice.setdefault(call.choice, Counter())[call.name, blake2b(text.encode(), digest_size=12).digest()] += 1
    asked: Counter[tuple[str, bytes]] = Counter()
    for counts in by_choice.values():
        asked |= counts
    return list(asked.elements())


def would_loop(budgets: Sequence[Budget], calls: Sequence[Part]) -> bool:
    asked = Counter(digest for _, digest in fingerprints(calls))
    return any(
        (budget.repeats or {}).get(digest, 0) + times > budget.limits.max_repeats
        for budget in budgets
        if budget.limits.max_repeats is not None and not budget.limits.dry_run
        for digest, times in asked.items()
    )


def count(budgets: Sequence[Budget], calls: Sequence[Part]) -> list[Budget]:
    """Returns the budgets that these calls take past their `max_repeats`."""
    asked = fingerprints(calls)
    return [b for b in budgets if b.limits.max_repeats is not None and ledger.count_repeats(b, asked) is not None]
