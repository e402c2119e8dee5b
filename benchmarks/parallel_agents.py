"""How much longer an agent with four parallel sub-agents takes under a $1 limit than with none.

Every call is to gpt-5 with no maximum, so one call's worst case is more than the whole limit. A loopback provider
answers each in about a second. Each run starts with nothing known about the model, and the median of the rounds counts.
Run `python -m benchmarks.parallel_agents` with the `frameworks` dependency group installed.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import time
from functools import partial

import otel_budget
from benchmarks import rig
from tests.frameworks.parallel_agents import FRAMEWORKS, DelegatingProvider, search_tool
from tests.frameworks.support import OFFLINE

MOST_SLOWDOWN = 1.5


class SlowProvider(DelegatingProvider):
    """Its replies come at different times, so that the sub-agents fall out of step."""

    def __init__(self, seed):
        super().__init__()
        self._random = random.Random(seed)

    def answer(self, path, request):
        reply = super().answer(path, request)
        reply.delay = self._random.uniform(0.7, 1.3)
        return reply


def measure(framework, tool_seconds, max_cost, seed):
    """The seconds that the agent takes, and the requests that it makes."""
    otel_budget.uninstrument()
    draw = random.Random(seed).uniform
    search = search_tool(lambda: time.sleep(draw(0, tool_seconds)))
    with SlowProvider(seed) as provider, otel_budget.budget(max_cost=max_cost):
        run_agent = framework(provider.url, search)
        began = time.monotonic()
        run_agent()
        return time.monotonic() - began, provider.bill.requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ.update(OFFLINE, OPENAI_API_KEY="dummy")
    rows, slowdowns = [], []
    for (name, framework), tool_seconds in itertools.product(FRAMEWORKS.items(), (0, 1)):
        with DelegatingProvider() as provider, otel_budget.budget():
            framework(provider.url, search_tool())()  # for the imports
        run = partial(measure, framework, tool_seconds)
        pairs = [(*run(None, seed), *run(1, seed)) for seed in range(rounds)]
        free, free_calls, limited, calls = map(statistics.median, zip(*pairs, strict=True))
        slowdowns.append(limited / free)
        times = f"{free:.1f} s", f"{limited:.1f} s", f"{limited / free:.2f}"
        rows.append(
            [name, f"up to {tool_seconds} s" if tool_seconds else "instant", *times, f"{free_calls:g}, {calls:g}"]
        )
    print(rig.table(["Agent", "Tools", "No limit", "Under $1", "Slowdown", "Requests"], rows))
    if max(slowdowns) > MOST_SLOWDOWN:
        sys.exit(f"An agent took more than {MOST_SLOWDOWN} times as long")


if __name__ == "__main__":
    main()
