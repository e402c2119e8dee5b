"""The one place where it is decided whether a call may go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from otel_budget._budgets.budget import UNLIMITED, Budget, Demand

CROWDED_OUTPUT = 32_768
_USUAL_ANSWER, _LONG_ANSWER = 1_024, 8_192


@dataclass(slots=True)
class Send:
    output: int
    tight: Budget | None = None  # the budget that lowered it


@dataclass(slots=True)
class Wait:
    budget: Budget


@dataclass(slots=True)
class Refuse:
    budget: Budget
    setting: str
    output: int = 0  # the shortest answer that would have been worth sending for


class Measure:
    """The rough bound on the input does not fit. Decide again with a careful estimate."""


def decide(budgets: Sequence[Budget], demand: Demand, worker: int | None) -> Send | Wait | Refuse | Measure:
    """`worker` is the task or thread that would wait, or None if it must not."""
    send = Send(demand.output)
    may_thin_out = not demand.stated and demand.least_output <= CROWDED_OUTPUT < demand.output
    for budget in budgets:
        limits = budget.limits
        if limits.max_turns is not None and demand.turns and budget.turns + demand.turns > limits.max_turns:
            return Refuse(budget, "max_turns")
        if budget.looping_tool is not None and limits.max_repeats is not None:
            return Refuse(budget, "max_repeats")
        if may_thin_out and budget.crowded():
            send = Send(CROWDED_OUTPUT, budget)
    for budget in budgets:
        if budget.room(demand) < send.output:
            break
    else:
        return _leave_room(budgets, demand, send) if demand.stream and budgets else send
    tight = [budget for budget in budgets if budget.room(demand) < send.output]
    return Measure() if demand.rough else _make_room(tight, demand, send.output, worker)


def _leave_room(budgets: Sequence[Budget], demand: Demand, send: Send) -> Send | Measure:
    """A long stream that only just fits would leave nothing for calls made while it is open."""
    tightest, room = None, UNLIMITED
    for budget in budgets:
        if demand.rough and budget.is_near(4 * demand.input_cost, 4 * demand.input_tokens):
            return Measure()
        if (its_room := budget.room(demand)) < room:
            tightest, room = budget, its_room
    most = room * 7 // 8
    if most >= send.output or most < max(demand.least_output, _LONG_ANSWER):
        return send
    return Measure() if demand.rough else Send(min(most, max(demand.lowered_at_most, _LONG_ANSWER)), tightest)


def _make_room(tight: list[Budget], demand: Demand, wanted: int, worker: int | None) -> Send | Wait | Refuse:
    answers = max(((budget.answers or {}).get(demand.model, ()) for budget in tight), key=len)
    # One long answer proves little about the next, but several do.
    needed = min(wanted, max(demand.least_output, min(answers) if len(answers) > 1 else 0))
    for budget in tight:
        if budget.room(demand, held=False) < needed:
            return _refuse(budget, demand, needed, held=False)
    tightest = min(tight, key=lambda budget: budget.room(demand))
    room = tightest.room(demand)
    if worker is not None:
        # Rather than refuse, wait even for the caller's own stream: another thread may be about to read it.
        for budget in tight:
            # Under steady traffic the holds never all end, so in time a call makes do with most of what it could get.
            if demand.impatient and room >= needed and 4 * room >= 3 * min(wanted, budget.room(demand, held=False)):
                continue
            if budget.busy(worker if room >= needed else None):
                return Wait(budget)
    if room < needed:
        return _refuse(tightest, demand, needed, held=True)
    if demand.stream:  # leave room for calls made while it is open, unless that would cut the usual answer
        room = min(room, max(room // 2, needed, _USUAL_ANSWER, max(answers, default=0) * 5 // 4))
    return Send(min(room, max(demand.lowered_at_most, needed)), tightest)


def _refuse(budget: Budget, demand: Demand, output: int, held: bool) -> Refuse:
    return Refuse(budget, "max_cost" if budget.room_for_cost(demand, held) < output else "max_total_tokens", output)


def would_refuse(budget: Budget, demand: Demand) -> Refuse | Measure | None:
    """For a dry run, where calls in flight hold nothing back."""
    verdict = decide([budget], demand, None)
    if isinstance(verdict, Refuse) and verdict.setting in ("max_turns", "max_repeats"):
        return verdict
    if budget.room(demand, held=False) >= demand.least_output:
        return None
    return Measure() if demand.rough else _refuse(budget, demand, demand.least_output, held=False)


def used_up(budget: Budget, *, passed: bool) -> str | None:
    """The limit that has been reached or, with `passed`, exceeded."""
    if budget.looping_tool is not None and budget.limits.max_repeats is not None:
        return "max_repeats"
    for setting, used, limit in budget.measures():
        if used >= limit + passed:
            return setting
    return None
