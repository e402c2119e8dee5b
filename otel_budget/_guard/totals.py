"""What a guard's processes used, in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from otel_budget._budgets.budget import Budget
from otel_budget._guard.guard import Guard
from otel_budget._util.money import format_usd, to_usd
from otel_budget._util.text import counted, printable


def figures(used: Budget, most: Mapping[str, Any]) -> str:
    """Return the cost, turns and tokens on one line, each beside its limit in `most`, which is as the user gave it."""
    cost, turns, tokens = format_usd(to_usd(used.cost)), counted(used.turns, "turn"), counted(used.tokens, "token")
    if "max_cost" in most:
        cost += f" of {format_usd(most['max_cost'])}"
    if "max_turns" in most:
        turns = f"{used.turns:,} of {counted(most['max_turns'], 'turn')}"
    if "max_total_tokens" in most:
        tokens = f"{used.tokens:,} of {counted(most['max_total_tokens'], 'token')}"
    return f"{cost}, {turns}, {tokens}"


def totals(guard: Guard) -> list[str]:
    """Return the line of figures, and then a line for each reason to doubt them and for a stop."""
    used = guard.balance()
    lines = [figures(used, guard.limits)]
    if used.held_cost:
        lines.append(f"Calls that never ended may have cost up to {format_usd(to_usd(used.held_cost))} more.")
    if (model := guard.note("unpriced")) is not None:
        lines.append(f"The cost is incomplete or a guess: some calls have no price, first one to {model!r}.")
    lines += filter(None, map(guard.note, ("unguarded", "relayed", "isolated")))
    if (stop := guard.note("stop")) is not None:
        lines.append(f"Stopped. {stop}")
    return [printable(line) for line in lines]
