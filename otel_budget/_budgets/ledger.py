"""Reserve and settle. One lock covers all budgets, so a call holds on all of them or on none."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from otel_budget._budgets.budget import Budget, Demand, Hold
from otel_budget._budgets.decision import Measure, Refuse, Send, Wait, decide
from otel_budget._usage import Charge
from otel_budget._util.background import after_fork, fork_safe_lock

LOCK = fork_safe_lock()

_ANSWERS_KEPT = 8
_MOST_MODELS = 1000
_MOST_REPEATS = 100_000
_open_holds: set[Hold] = set()


def reserve(
    budgets: tuple[Budget, ...], enforced: Sequence[Budget], demand: Demand, worker: int | None
) -> Hold | Wait | Refuse | Measure:
    """Decide by the `enforced` budgets, and if the call may go, count its turn and hold its worst case."""
    with LOCK:
        verdict = decide(enforced, demand, worker) if enforced else Send(demand.output)
        if not isinstance(verdict, Send):
            return verdict
        hold = Hold(budgets, demand, verdict.output, verdict.tight)
        _open_holds.add(hold)
        for budget in budgets:
            budget.turns += hold.turns
            if budget.limits.reserves:
                budget.holds.add(hold)
                budget.held_cost += hold.cost
                budget.held_tokens += hold.tokens
        return hold


def settle(hold: Hold, charges: Sequence[Charge], *, sent: bool = True, answer: tuple[str, int] | None = None) -> bool:
    """Replace the hold by the real charges. Returns False if it was settled before.

    `answer` is the requested model and the length of its answer, when that says something about the next one.
    """
    with LOCK:
        if not hold.open:
            return False
        _release(hold)
        for budget in hold.budgets:
            if not sent:
                budget.turns -= hold.turns
            _add(budget, charges, hold.turns)
            if answer is not None and budget.limits.reserves:
                note_answer(budget, *answer)
    for budget in hold.budgets:
        budget.wake()
    return True


def note_answer(budget: Budget, model: str, length: int) -> None:
    if budget.answers is None or len(budget.answers) > _MOST_MODELS:
        budget.answers = {}
    if model not in budget.answers:
        budget.answers[model] = deque(maxlen=_ANSWERS_KEPT)
    budget.answers[model].append(length)


def count_repeats(budget: Budget, asked: Sequence[tuple[str, bytes]]) -> str | None:
    """Count tool calls, given as name and hash. Returns a tool that is now past `max_repeats`."""
    with LOCK:
        if budget.repeats is None or len(budget.repeats) > _MOST_REPEATS:
            budget.repeats = {}
        for tool, digest in asked:
            times = budget.repeats[digest] = budget.repeats.get(digest, 0) + 1
            if budget.limits.max_repeats is not None and times > budget.limits.max_repeats:
                budget.looping_tool = tool
                return tool
        return None


def _release(hold: Hold) -> None:
    hold.open, hold.activity = False, None
    _open_holds.discard(hold)
    for budget in hold.budgets:
        if hold in budget.holds:
            budget.holds.remove(hold)
            budget.held_cost -= hold.cost
            budget.held_tokens -= hold.tokens


def _add(budget: Budget, charges: Sequence[Charge], turns: int) -> None:
    for charge in charges:
        tokens = charge.tokens
        budget.cost += charge.cost
        budget.input_tokens += tokens.input
        budget.output_tokens += tokens.output
        if charge.unpriced:
            budget.unpriced_calls += 1
        if budget.by_model is not None:
            known = charge.model in budget.by_model or len(budget.by_model) < _MOST_MODELS
            totals = budget.by_model.setdefault(charge.model if known else "other", [0, 0, 0, 0])
            totals[0] += tokens.input
            totals[1] += tokens.output
            totals[2] += charge.cost
            totals[3] += turns
            turns = 0


def _forget_parent_holds() -> None:
    """The parent's calls never end in a forked child."""
    for hold in list(_open_holds):
        _release(hold)
        for budget in hold.budgets:
            budget.line.waiters.clear()


after_fork(_forget_parent_holds)
