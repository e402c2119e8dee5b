"""8 processes of 25 concurrent calls spend one set of quotas, and the provider's true bill is the judge.

Each store has a calm round, and a rough one in which workers get SIGKILL and Redis crashes and comes back.
In a third, a job that fits has its long answers cut by their shares, and leaves its streams unread for a while.
Run `python -m benchmarks.quota_stress`. The Redis rounds need valkey-server or redis-server on PATH.
"""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai

import otel_budget
from benchmarks import rig
from otel_budget import ErrorBudget, ErrorStore, Quota
from tests import uneven
from tests.provider import Canned, FakeProvider
from tests.servers.redis_server import RedisServer
from tests.support import PROMPT

PROCESSES, CALLERS = 8, 25
PER_USER, SERVICE = Quota(per="user.id", max_cost=2.5), Quota(max_cost=8)
USERS = ["heavy", "heavy", "heavy", "ann", "bob", "cy"]  # so that the first runs out before the service does
KILLS_AT, CRASH_AT = (0.1, 0.25, 0.4), 0.3  # shares of the service's quota
LEAST_USED = 0.9
ROUNDING = 1e-7  # the provider adds up floats


class Provider(FakeProvider):
    def __init__(self):
        super().__init__(latency=0.3)
        self.by_user = Counter()

    def answer(self, path, request):
        """A worker can be killed between a request's headers and its body."""
        return super().answer(path, request) if request else Canned({}, 400)

    def charge(self, request):
        usage, cut = super().charge(request)
        with self._lock:
            self.by_user[request["user"]] += (2.5 * usage.input + 10 * usage.output) / 1e6
        return usage, cut

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError | ValueError):  # which a killed worker leaves behind
            super().handle_error(request, client_address)


def instrument(store):
    logging.getLogger("otel_budget").setLevel(logging.CRITICAL)
    otel_budget.instrument(quotas=[PER_USER, SERVICE], store=store, service_name="stress")


async def spend(client, number):
    """Call until a quota refuses. Some callers stream, and some state no maximum."""
    is_async, user = isinstance(client, openai.AsyncOpenAI), USERS[number % len(USERS)]
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": PROMPT}], "user": user}
    request |= {"stream": number % 4 == 0} | ({"max_tokens": 600} if number % 23 else {})
    while True:
        try:
            with otel_budget.budget(attributes={"user.id": user}):
                reply = client.chat.completions.create(**request)
                reply = await reply if is_async else reply
                if request["stream"]:
                    _ = [chunk async for chunk in reply] if is_async else list(reply)
        except ErrorStore:
            await asyncio.sleep(0.1) if is_async else time.sleep(0.1)
        except ErrorBudget:
            return


def work(index, store, provider_url, start):
    """Even workers run coroutines, and odd ones threads."""
    instrument(store)
    kind = openai.OpenAI if index % 2 else openai.AsyncOpenAI
    client = kind(base_url=f"{provider_url}/v1", api_key="dummy", max_retries=0)
    callers = [spend(client, index * CALLERS + n) for n in range(CALLERS)]
    if start is not None:
        start.wait()
    if index % 2:
        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(run_without_a_loop, callers))
    else:
        asyncio.run(run_together(callers))


def run_without_a_loop(caller):
    with contextlib.suppress(StopIteration):
        caller.send(None)


async def run_together(callers):
    await asyncio.gather(*callers)


def drive(store, provider, server, rough, deadline):
    """Run the workers to their end. Returns the kills, the crashes, and what went wrong."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["openai.resources.chat", "otel_budget", "redis", "tests.support"])

    def launch(index, start=None):
        worker = context.Process(target=work, args=(index, store, provider.url, start))
        worker.start()
        return worker

    start = context.Barrier(PROCESSES)
    workers = [launch(index, start) for index in range(PROCESSES)]
    kills = crashes = 0
    try:
        while any(worker.is_alive() for worker in workers) and time.monotonic() < deadline:
            used = provider.bill.usd / SERVICE.max_cost
            if rough and kills < len(KILLS_AT) and used > KILLS_AT[kills]:
                workers[kills].kill()
                workers[kills].join()
                workers[kills] = launch(kills)
                kills += 1
            if rough and server and not crashes and used > CRASH_AT:
                server.stop()
                time.sleep(0.5)
                server.start()
                crashes += 1
            time.sleep(0.01)
        endings = [worker.exitcode for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    faults = [
        f"worker {n} " + ("ran out of time" if end is None else "failed") for n, end in enumerate(endings) if end != 0
    ]
    if rough and (kills < len(KILLS_AT) or (server and not crashes)):
        faults.append("it ended before every fault had happened")
    return kills, crashes, faults


def accounts(provider):
    """The name, the true bill, the limit and the stored state of each."""
    yield "the service", provider.bill.usd, SERVICE.max_cost, otel_budget.quota_status(SERVICE)
    for user in dict.fromkeys(USERS):
        yield user, provider.by_user[user], PER_USER.max_cost, otel_budget.quota_status(PER_USER, user)


def judge(provider, rough):
    expired_by = time.monotonic() + 15 * rough
    while otel_budget.quota_status(SERVICE).reserved and time.monotonic() < expired_by:
        time.sleep(0.2)
    for name, bill, limit, status in accounts(provider):
        if bill > limit + ROUNDING:
            yield f"{name} was billed ${bill:.4f}, past ${limit}"
        if status.reserved:
            yield f"{name} still holds ${status.reserved}"
        if bill - status.spent > ROUNDING or (not rough and status.spent - bill > ROUNDING):
            yield f"{name} was billed ${bill:.4f}, and the store says ${status.spent:.4f}"
    if not rough and provider.bill.usd < LEAST_USED * SERVICE.max_cost:
        yield f"less than {LEAST_USED:.0%} was used"


def play(kind, rough, seconds):
    """One round. Returns its row of the table, and what went wrong."""
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        provider = stack.enter_context(Provider())
        server = stack.enter_context(RedisServer(folder, persistent=True)) if kind == "redis" else None
        store = server.url if server else f"sqlite:///{folder}/quotas.db"
        kills, crashes, faults = drive(store, provider, server, rough, began + seconds)
        instrument(store)
        faults += judge(provider, rough)
        status = otel_budget.quota_status(SERVICE)
        otel_budget.uninstrument()
    dollars = (SERVICE.max_cost, provider.bill.usd, status.spent, status.reserved)
    row = [kind, kills, crashes, provider.bill.requests, *(f"${usd:.4f}" for usd in dollars)]
    return [*row, f"{time.monotonic() - began:.0f}", "FAILED" if faults else "ok"], faults


def work_unevenly(store, limit, url, steps):
    logging.getLogger("otel_budget").setLevel(logging.CRITICAL)
    otel_budget.instrument(quotas=[Quota(max_cost=limit)], store=store, service_name="stress", max_wait=60)
    uneven.run_all(url, steps)


def play_uneven(kind):
    """A worker fails unless each of its answers arrives whole, once."""
    began, plans = time.monotonic(), [uneven.plan(seed, workers=12) for seed in range(PROCESSES // 2)]
    limit = round(1.8 * sum(map(uneven.cost_of, plans)), 2)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        provider = stack.enter_context(uneven.UnevenProvider(latency=0.3))
        store = stack.enter_context(RedisServer(folder)).url if kind == "redis" else f"sqlite:///{folder}/quotas.db"
        process = multiprocessing.get_context("forkserver").Process
        workers = [process(target=work_unevenly, args=(store, limit, provider.url, steps)) for steps in plans]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        otel_budget.instrument(quotas=[quota := Quota(max_cost=limit)], store=store, service_name="stress")
        status = otel_budget.quota_status(quota)
        otel_budget.uninstrument()
    checks = {
        "a worker failed": any(worker.exitcode for worker in workers),
        "no share cut an answer": not provider.cut,
        "the bill passed the quota": provider.bill.usd > limit,
        "the store disagrees with the bill": status.reserved or abs(status.spent - provider.bill.usd) > ROUNDING,
    }
    faults = [fault for fault, happened in checks.items() if happened]
    dollars = (limit, provider.bill.usd, status.spent, status.reserved)
    row = [f"{kind}, uneven", 0, 0, provider.bill.requests, *(f"${usd:.4f}" for usd in dollars)]
    return [*row, f"{time.monotonic() - began:.0f}", "FAILED" if faults else "ok"], faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "redis"], help="default: both")
    parser.add_argument("--seconds", type=float, default=90, help="after which a round fails (default: %(default)s)")
    options = parser.parse_args()
    kinds = [options.store] if options.store else ["sqlite", "redis"]
    rounds = [play(kind, rough, options.seconds) for kind in kinds for rough in (False, True)]
    rounds += map(play_uneven, kinds)
    header = [
        "Store",
        "Kills",
        "Restarts",
        "Calls",
        "Quota",
        "True bill",
        "Charged",
        "Still held",
        "Seconds",
        "Verdict",
    ]
    print(rig.table(header, [row for row, _ in rounds]))
    sys.exit("\n".join(f"{row[0]}, {row[1]} kills: {fault}" for row, faults in rounds for fault in faults) or None)


if __name__ == "__main__":
    main()
