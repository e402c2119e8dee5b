"""Long and chaotic loads. Exits with an error if memory grows, the bill passes a limit, a hold leaks or it hangs."""

import argparse
import asyncio
import contextlib
import faulthandler
import gc
import logging
import multiprocessing
import os
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
from opentelemetry.context import Context
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from opentelemetry.trace import use_span

import otel_budget
from benchmarks import rig
from otel_budget._budgets import ledger
from otel_budget._util import faults
from tests import uneven
from tests.provider import Canned, FakeProvider
from tests.support import PROMPT

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_COST = (20 * 2.5 + 8 * 10) / 1e6
MOST_GROWTH_MB = 5


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(traces, calls_each=10):
    """Half of the traces are unsampled and a third never end, while one long trace lives through them all."""
    pipeline = rig.Pipeline(sampler=TraceIdRatioBased(0.5))
    otel_budget.instrument(max_cost=100, **pipeline.providers)
    tracer = pipeline.providers["tracer_provider"].get_tracer("app")
    client = openai.OpenAI(api_key="dummy", http_client=rig.http_client(rig.chat_reply()))
    long_lived, long_calls, peaks = tracer.start_span("long"), 0, []
    for number in range(1, traces + 1):
        with use_span(tracer.start_span("request", Context()), end_on_exit=bool(number % 3)):
            for _ in range(calls_each):
                client.chat.completions.create(model="gpt-4o", messages=HELLO)
        if number % (traces // 10) == 0:
            with use_span(long_lived), tracer.start_as_current_span("step"):
                client.chat.completions.create(model="gpt-4o", messages=HELLO)
            long_calls += 1
            pipeline.reader.get_metrics_data()
            peaks.append(peak_megabytes())
    with use_span(long_lived), otel_budget.budget() as run:
        kept = 100 - run.remaining.cost
    print(f"{traces * calls_each:,} calls in {traces:,} traces. Peak MB at each tenth:", *map(round, peaks))
    print(f"The long trace kept ${kept:.6f} of the ${long_calls * HELLO_COST:.6f} that it spent.")
    assert abs(kept - long_calls * HELLO_COST) < 1e-9
    assert peaks[-1] - peaks[4] < MOST_GROWTH_MB, "memory grew in the second half"


class Unreliable(FakeProvider):
    request_queue_size = 4096

    def answer(self, path, request):
        chance = random.random()
        if chance < 0.05:
            return Canned({"error": {"message": "overloaded"}}, 500, {"retry-after-ms": "1"})
        reply = super().answer(path, request)
        reply.delay = random.choice([0, 0, 0.01, 0.05, 0.3])
        if request.get("stream") and chance < 0.2:
            reply.body = [*list(reply.body)[:3], b'data: {"choices": [{"del']
        return reply


def provide(pipe):
    with Unreliable(output_tokens=550, chunks=30) as provider:
        pipe.send(provider.url)
        pipe.recv()
        time.sleep(1)  # for requests that were abandoned on their way here
        pipe.send(provider.bill)


def choose(rng):
    """A request, and what to do with it if it streams."""
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": PROMPT}], "stream": rng.random() < 0.5}
    request |= rng.choice([{"max_tokens": 600}] * 9 + [{}]) | rng.choice([{}] * 5 + [{"timeout": 0.1}])
    return request, rng.choice(["read", "read", "close", "drop", "cycle"])


def abandon(stream, fate):
    if fate == "cycle":
        cycle = [stream]
        cycle.append(cycle)


def call(client, rng):
    request, fate = choose(rng)
    with contextlib.suppress(otel_budget.ErrorAgent, openai.APIError, ValueError), otel_budget.budget(max_cost=1):
        reply = client.chat.completions.create(**request)
        for _ in reply if request["stream"] else ():
            if fate != "read":
                return reply.close() if fate == "close" else abandon(reply, fate)


async def call_async(client, rng):
    request, fate = choose(rng)
    await asyncio.sleep(rng.random() * 5)
    with contextlib.suppress(otel_budget.ErrorAgent, openai.APIError, ValueError, TimeoutError):
        async with asyncio.timeout(rng.choice([None, None, rng.random(), 10 * rng.random()])):
            reply = await client.chat.completions.create(**request)
            if request["stream"]:
                async for _ in reply:
                    if fate != "read":
                        return await reply.close() if fate == "close" else abandon(reply, fate)


def disturb(client, done, forks):
    """Collects garbage and forks while the calls run. A child must be refused, not hang or spend."""
    while not done.wait(0.5):
        gc.collect()
        pid = os.fork()
        if pid == 0:
            try:
                client.chat.completions.create(model="gpt-4o", messages=HELLO)
            except otel_budget.ErrorAgent:
                os._exit(0)
            finally:
                os._exit(1)
        forks.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def chaos(threads, tasks, seed):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=provide, args=(theirs,), daemon=True).start()
    options = {"base_url": f"{ours.recv()}/v1", "api_key": "dummy", "max_retries": 1}
    client, rng = openai.OpenAI(**options), random.Random(seed)
    limit = 0.008 * (10 * threads + tasks) / 4
    otel_budget.instrument(**rig.Pipeline().providers)
    done, forks = threading.Event(), []

    async def all_tasks():
        async with openai.AsyncOpenAI(**options) as awaited:
            await asyncio.gather(*(call_async(awaited, rng) for _ in range(tasks)))

    with otel_budget.budget(max_cost=limit) as run, ThreadPoolExecutor(threads + 1) as pool:
        disturbing = pool.submit(disturb, client, done, forks)
        jobs = [pool.submit(call, client, rng) for _ in range(10 * threads)]
        try:
            asyncio.run(all_tasks())
            for job in jobs:
                job.result()
        finally:
            done.set()
        disturbing.result()
    gc.collect()
    ours.send("done")
    bill = ours.recv()
    print(
        f"{threads} threads, {tasks:,} tasks, {len(forks)} forks: {bill.requests:,} requests were billed"
        f" ${bill.usd:.2f}, and we counted ${run.usage.total_cost_usd:.2f} of ${limit:.2f}."
        f" Holds left: {len(ledger._open_entries)}."
    )
    assert run.stopped is not None, "the load never reached the limit"
    assert bill.usd <= run.usage.total_cost_usd + 1e-6 <= limit + 2e-6
    assert not ledger._open_entries
    assert not any(forks)


def sharing(jobs, workers=24):
    """Jobs that fit, in which shares cut the long answers and streams lie unread while their owners make calls."""
    otel_budget.instrument(max_wait=60)
    requests = resent = 0
    for seed in range(jobs):
        steps = uneven.plan(seed, workers)
        limit = 2 * uneven.cost_of(steps)
        with uneven.UnevenProvider(latency=0.05) as provider, otel_budget.budget(max_cost=limit) as run:
            uneven.run_all(provider.url, steps, threads=workers)
        assert abs(provider.bill.usd - run.usage.total_cost_usd) < 1e-6 and provider.bill.usd <= limit
        assert not ledger._open_entries
        requests, resent = requests + provider.bill.requests, resent + provider.cut
    print(f"{jobs} uneven jobs: {requests:,} requests, {resent} of them sent again. Every answer arrived whole, once.")
    assert resent, "no share cut an answer"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=int, default=100_000, help="of ten calls each; 0 skips the memory load")
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--tasks", type=int, default=5_000, help="0 skips the chaos load")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(arguments)
    faults.reraise = True
    logging.getLogger("otel_budget").setLevel(logging.ERROR)
    if options.traces:
        memory(options.traces)
        otel_budget.uninstrument()
    if options.tasks:
        faulthandler.dump_traceback_later(300, exit=True)
        chaos(options.threads, options.tasks, options.seed)
        sharing(max(options.tasks // 200, 5))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
