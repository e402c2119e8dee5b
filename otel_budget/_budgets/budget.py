"""A budget: limits, what has been spent against them, and what calls in flight hold."""

from __future__ import annotations

import asyncio
import sys
import time
from collections import deque
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from otel_budget._budgets.wait_queue import WaitQueue
from otel_budget._config.limits import Limits
from otel_budget._errors import ErrorAgent
from otel_budget._usage import Remaining, Usage
from otel_budget._util.money import to_usd
from otel_budget._util.sync import running_loop

UNLIMITED = sys.maxsize
_IDLE_SECONDS, _STUCK_SECONDS = 1.0, 3.0


@dataclass(slots=True)
class Demand:
    """The most that a call can use."""

    model: str = ""
    turns: int = 1
    input_tokens: int = 0
    input_cost: int = 0  # nanodollars, with fees
    output: int = 0  # tokens in each choice
    output_rate: int = 0  # picodollars for one token in every choice
    choices: int = 1
    least_output: int = 0  # of a useful answer; the same as `output` when the request cannot be lowered
    lowered_at_most: int = UNLIMITED  # what the model is sure to accept
    stated: bool = True  # `output` is the user's maximum, not the model's
    stream: bool = False
    rough: bool = False  # the input is a cheap, high bound
    impatient: bool = False  # it has waited a while

    def cost(self, output: int) -> int:
        return self.input_cost - (-output * self.output_rate // 1000)

    def tokens(self, output: int) -> int:
        return self.input_tokens + output * self.choices


class Activity:
    """Whether anyone is reading a stream. Its reader only sets plain fields, as it does so for every chunk."""

    def __init__(self, reader: int) -> None:
        self.reader = reader
        self.reading = self.watched = False
        self.position = self.ticks = self._position = 0
        self._since = time.monotonic()

    def idle(self) -> bool:
        now = time.monotonic()
        if self.reading or self.position + self.ticks != self._position:
            self._position, self._since = self.position + self.ticks, now
        return now - self._since >= _IDLE_SECONDS


class Hold:
    """What one call in flight has set aside on its budgets."""

    activity: Activity | None = None
    loop: asyncio.AbstractEventLoop | None = None
    _pinged_at: float | None = None
    tight_setting = "max_cost"
    squeezed = False  # other calls held part of the tight budget

    def __init__(self, budgets: tuple[Budget, ...], demand: Demand, output: int, tight: Budget | None) -> None:
        self.budgets = budgets
        self.output = output
        self.cost = demand.cost(output)
        self.tokens = demand.tokens(output)
        self.input_cost, self.input_tokens = demand.input_cost, demand.input_tokens
        self.turns = demand.turns
        self.tight = tight  # the budget that lowered the output, if one did
        if tight is not None:
            self.squeezed = bool(tight.held_cost or tight.held_tokens)
            if tight.room_for_tokens(demand, True) < tight.room_for_cost(demand, True):
                self.tight_setting = "max_total_tokens"
        self.open = True

    def worth_waiting_for(self, worker: int | None) -> bool:
        """False for a stream that nobody reads, or whose reader is `worker`, who would be waiting for itself."""
        activity = self.activity
        if activity is not None:
            activity.watched = True
            if activity.reader == worker or activity.idle():
                return False
        return not self._loop_is_stuck()

    def _loop_is_stuck(self) -> bool:
        """The call's event loop may be blocked on the very thread that would wait for the call."""
        if self.loop is None or self.loop is running_loop():
            return False
        if not self.loop.is_running():
            return True
        now, pinged_at = time.monotonic(), self._pinged_at
        if pinged_at is None:
            self._pinged_at = pinged_at = now
            try:
                self.loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
            except RuntimeError:  # closed
                return True
        return now - pinged_at >= _STUCK_SECONDS


class Budget:
    """Only `ledger` changes one, under its lock."""

    # Most budgets never need these, and there is one budget for every trace.
    quota_key: str | None = None
    resets_at: datetime | None = None
    by_model: dict[str, list[int]] | None = None  # input, output, cost and turns
    answers: dict[str, deque[int]] | None = None  # the latest output lengths of each model
    repeats: dict[bytes, int] | None = None
    looping_tool: str | None = None
    stopped: ErrorAgent | None = None
    would_stop: ErrorAgent | None = None
    announced = 0.0  # the highest threshold that has been announced
    inherited = False  # made before a fork, in the parent
    untraced = False
    has_runs = False
    raised = False  # an error has told the program about `stopped`
    span: Any = None  # an open run's, for events
    unpriced_calls = 0
    _line: WaitQueue | None = None

    def __init__(self, kind: str, name: str | None, limits: Limits) -> None:
        self.kind, self.name, self.limits = kind, name, limits
        self.cost = self.input_tokens = self.output_tokens = self.turns = 0
        self.held_cost = self.held_tokens = 0
        self.holds: set[Hold] = set()

    @property
    def line(self) -> WaitQueue:
        line: WaitQueue = self._line or vars(self).setdefault("_line", WaitQueue())
        return line

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def wake(self) -> None:
        if self._line is not None:
            self._line.wake()

    def usage(self) -> Usage:
        return Usage(self.input_tokens, self.output_tokens, to_usd(self.cost), self.turns)

    def measures(self) -> list[tuple[str, int, int]]:
        """The name, the amount used and the limit, for each limit that is set."""
        limits, found = self.limits, []
        if limits.max_cost is not None:
            found.append(("max_cost", self.cost, limits.max_cost))
        if limits.max_total_tokens is not None:
            found.append(("max_total_tokens", self.tokens, limits.max_total_tokens))
        if limits.max_turns is not None:
            found.append(("max_turns", self.turns, limits.max_turns))
        return found

    def utilization(self) -> float | None:
        """The largest share of a limit that is used."""
        most = None
        for _, used, limit in self.measures():
            share = used / limit if limit else 1.0
            if most is None or share > most:
                most = share
        return most

    def at_threshold(self) -> bool:
        """A quick look, which may say yes just short of the first threshold."""
        cost, tokens, turns = self.limits.first_threshold
        return self.cost >= cost or self.input_tokens + self.output_tokens >= tokens or self.turns >= turns

    def room_for_cost(self, demand: Demand, held: bool) -> int:
        """The longest answer that the cost limit allows, or -1 if even the input is too much."""
        limit = self.limits.max_cost
        if limit is None:
            return UNLIMITED
        spare = limit - self.cost - demand.input_cost - (self.held_cost if held else 0)
        if spare < 0 or not limit:
            return -1
        return spare * 1000 // demand.output_rate if demand.output_rate else UNLIMITED

    def room_for_tokens(self, demand: Demand, held: bool) -> int:
        limit = self.limits.max_total_tokens
        if limit is None:
            return UNLIMITED
        spare = limit - self.tokens - demand.input_tokens - (self.held_tokens if held else 0)
        return -1 if spare < 0 or not limit else spare // demand.choices

    def room(self, demand: Demand, held: bool = True) -> int:
        room = self.room_for_cost(demand, held)
        return room if self.limits.max_total_tokens is None else min(room, self.room_for_tokens(demand, held))

    def is_near(self, cost: int, tokens: int) -> bool:
        """Whether that much more would pass a limit."""
        most_cost, most_tokens = self.limits.max_cost, self.limits.max_total_tokens
        return (most_cost is not None and self.cost + cost > most_cost) or (
            most_tokens is not None and self.tokens + tokens > most_tokens
        )

    def crowded(self) -> bool:
        """Whether calls in flight hold a quarter of what is left."""
        cost, tokens = self.limits.max_cost, self.limits.max_total_tokens
        return (cost is not None and 4 * self.held_cost >= max(cost - self.cost, 1)) or (
            tokens is not None and 4 * self.held_tokens >= max(tokens - self.tokens, 1)
        )

    def busy(self, worker: int | None) -> bool:
        return any(hold.worth_waiting_for(worker) for hold in self.holds)


def remaining(budgets: tuple[Budget, ...]) -> Remaining:
    """What the tightest of the budgets has left, of each kind."""
    left: dict[str, int] = {}
    for budget in budgets:
        for setting, used, limit in budget.measures():
            left[setting] = min(max(limit - used, 0), left.get(setting, limit))
    cost = left.get("max_cost")
    return Remaining(None if cost is None else to_usd(cost), left.get("max_turns"), left.get("max_total_tokens"))
