"""Plays the sharing rules through on many mixes of answer lengths, with the real ledger and a simulated clock.

    python -m benchmarks.sharing_simulation

Each job is 40 calls to a model with gpt-5's prices and maximum, 20 at a time, in a process that has seen no answers.
"""

import heapq
import itertools
import math
import random
import statistics

from otel_budget._budgets import ledger
from otel_budget._budgets.budget import Budget
from otel_budget._budgets.decision import Send, Wait
from otel_budget._budgets.hold import UNLIMITED, Demand
from otel_budget._budgets.wait_queue import Waiter
from otel_budget._calls.profiles import ModelProfile
from otel_budget._calls.stops import clearly_more
from otel_budget._config.limits import Limits
from otel_budget._usage import LineItem, Tokens

CALLS, AT_ONCE, SEEDS = 40, 20, 40
PROMPT = Demand("model", 1, 1000, 1_250_000, 128_000, 10_000_000, least_output=256)
MIXES = {
    "all short": lambda draw: draw.randint(200, 900),
    "uneven": lambda draw: round(draw.lognormvariate(6.7, 1)),
    "reasoning": lambda draw: round(draw.lognormvariate(8, 0.7)),
    "one in ten long": lambda draw: 20_000 if draw.random() < 0.1 else 500,
    "half long": lambda draw: 8_000 if draw.random() < 0.5 else 500,
    "all long": lambda draw: draw.randint(9_000, 15_000),
}


def play(lengths, limit, stream):
    """Returns the job's seconds, its cost, and how many answers it lost."""
    budget, profile, order = Budget("run", None, Limits(limit)), ModelProfile(), itertools.count()
    queue, todo, waiting, flying, now, lost = budget.open_queue(), list(lengths), [], [], 0.0, 0

    def arrive(length, cut_at=None):
        waiting.append((Waiter(False), length, cut_at))
        waiting[-1][0].join(queue)

    while todo or waiting or flying:
        while todo and len(waiting) + len(flying) < AT_ONCE:
            arrive(todo.pop())
        while waiting:
            waiter, length, cut_at = waiting[0]
            demand = Demand(*(getattr(PROMPT, field) for field in PROMPT.__slots__))
            demand.floor, demand.cut_risk = profile.floor(stream), 0 if stream else profile.cut_risk()
            if cut_at is not None:
                demand.least_output, demand.floor, demand.cut_risk = clearly_more(cut_at), UNLIMITED, 0
            entry, waiter.due = ledger.Entry((budget,)), math.inf
            verdict = ledger.reserve(entry, [budget], demand, 1, waiter)
            if isinstance(verdict, Wait):
                break
            waiting.pop(0)[0].leave()
            if isinstance(verdict, Send):
                heapq.heappush(flying, (now + 1 + min(length, verdict.output) / 100, next(order), entry, length))
            else:
                lost += 1
        if flying:
            now, _, entry, length = heapq.heappop(flying)
            output = min(length, entry.hold.output)
            ledger.settle(entry, [LineItem("model", Tokens(1000, output), PROMPT.cost(output))])
            profile.answers.append((output, output < length))
            if output < length and entry.hold.may_be_discarded:
                arrive(length, output)
            else:
                lost += output < length
    return now, budget.cost, lost


def main():
    print(
        "| Answers | Limit, in job costs | Streamed | Jobs whole | Slowdown | Extra spend |\n|---|--:|---|--:|--:|--:|"
    )
    for stream, (name, length), headroom in itertools.product((False, True), MIXES.items(), (1.5, 3, 10)):
        whole, slowdowns, extras = 0, [], []
        for seed in range(SEEDS):
            draw = random.Random(seed)
            lengths = [min(length(draw), 100_000) for _ in range(CALLS)]
            free_seconds, free_cost, _ = play(lengths, None, stream)
            seconds, cost, lost = play(lengths, int(headroom * free_cost), stream)
            assert cost <= headroom * free_cost
            whole += not lost
            slowdowns.append(seconds / free_seconds)
            extras.append(cost / free_cost - 1)
        figures = f"{whole / SEEDS:.0%} | {statistics.median(slowdowns):.2f} | {statistics.fmean(extras):+.1%}"
        print(f"| {name} | {headroom} | {'yes' if stream else 'no'} | {figures} |")


if __name__ == "__main__":
    main()
