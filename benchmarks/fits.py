"""Does a job that fits its limit run as it would with none? Each library does each job in a fresh process.

A cell has the job's time as a multiple of its time with no library, and how much more it was billed, if any.
The provider takes half a second, and 0.1 ms more for each token. Only Claude's requests state a maximum, of 64,000.
"""

import argparse
import asyncio
import contextlib
import contextvars
import logging
import multiprocessing
import os
import random
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from benchmarks import rig
from benchmarks.enforcement import NO_DOWNLOADS
from benchmarks.enforcement_libraries import LIBRARIES, ThroughSdks
from tests.provider import reply_text
from tests.support import PROMPT
from tests.uneven import UnevenProvider

COMPARED = ["otel-budget", "shekel", "agentbudget", "tokencap", "agentguard47", "agentguard47, file store"]


def request(tokens, **more):
    return {"model": "gpt-5", "messages": [{"role": "user", "content": f"{PROMPT} Tokens: {tokens}"}], **more}


def ask(calls, tokens):
    assert calls.openai.chat.completions.create(**request(tokens)).choices[0].message.content == reply_text(tokens)


def ask_claude(calls, tokens):
    reply = calls.anthropic.messages.create(**request(tokens, model="claude-sonnet-4-5", max_tokens=64_000))
    assert reply.content[0].text == reply_text(tokens)


def stream(calls, tokens):
    chunks = calls.openai.chat.completions.create(**request(tokens, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == reply_text(tokens)


def tasks(lengths):
    async def one(calls, tokens):
        reply = await calls.async_openai.chat.completions.create(**request(tokens))
        assert reply.choices[0].message.content == reply_text(tokens)

    async def together(calls):
        await asyncio.gather(*(one(calls, tokens) for tokens in lengths))

    return lambda calls: asyncio.run(together(calls))


def threads(call, lengths):
    def job(calls):
        with ThreadPoolExecutor(20) as pool:
            for future in [pool.submit(contextvars.copy_context().run, call, calls, tokens) for tokens in lengths]:
                future.result()

    return job


def uneven(count):
    draw = random.Random(1)
    return [round(draw.lognormvariate(6.7, 1)) for _ in range(count)]


TWENTY = [550] * 20
JOBS = {  # the limit, the job, and whether the process has made a few such calls before
    "20 tasks, the first calls": (1, tasks(TWENTY), None),
    "20 tasks": (1, tasks(TWENTY), ask),
    "20 threads, Claude": (1, threads(ask_claude, TWENTY), ask_claude),
    "20 streams": (1, threads(stream, TWENTY), stream),
    "20 streams, with more room": (5, threads(stream, TWENTY), stream),
    "100 uneven answers": (3, threads(ask, uneven(100)), None),
    "one long answer among 19 short": (1, tasks([550] * 9 + [20_000] + [550] * 10), None),
    "three long answers": (5, tasks([36_000] * 3), None),
}


def attempt(library, name, url, pipe):
    os.environ.update(NO_DOWNLOADS)
    logging.disable()
    warnings.simplefilter("ignore")
    limit, job, earlier = JOBS[name]
    set_up = LIBRARIES[library](url, limit=limit) if library else contextlib.nullcontext(ThroughSdks(url, ()))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            with set_up as calls:
                for _ in range(3 * bool(earlier)):
                    earlier(calls, 550)
                began = time.monotonic()
                job(calls)
                pipe.send(time.monotonic() - began)
        except Exception as error:
            pipe.send(type(error).__name__)


def measure(library, name):
    """The job's seconds, or the name of its error; and the true bill."""
    provider, fork = UnevenProvider(latency=0.5), multiprocessing.get_context("fork")
    provider.pace, (ours, theirs) = 1e-4, fork.Pipe()
    child = fork.Process(target=attempt, args=(library, name, provider.url, theirs))
    child.start()  # before the server's thread exists
    with provider:
        outcome = ours.recv()
    child.join()
    return outcome, provider.bill.usd


def cell(library, name, free_seconds, free_bill):
    seconds, bill = measure(library, name)
    if isinstance(seconds, str):
        return "fails"
    extra = bill / free_bill - 1
    return f"{seconds / free_seconds:.1f}" + f", {extra:+.0%}" * (extra > 0.005)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=COMPARED, default=COMPARED)
    libraries, rows = parser.parse_args(arguments).libraries, []
    for name, (limit, *_) in JOBS.items():
        seconds, bill = measure(None, name)
        rows.append([name, f"${bill:.2f} of ${limit}", *(cell(library, name, seconds, bill) for library in libraries)])
    print(rig.table(["Time, and extra spend", "Its cost", *libraries], rows))


if __name__ == "__main__":
    main()
