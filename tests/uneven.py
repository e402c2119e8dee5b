"""A load of uneven answers, in which shares cut some calls and streams are left unread. Each answer is checked."""

import asyncio
import contextvars
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.provider import FakeProvider, Usage, reply_text, stated_caps

MODEL = "gpt-5"
PRICES = {"gpt-5": (1.25, 10), "claude-sonnet-4-5": (3, 15)}


class UnevenProvider(FakeProvider):
    """The prompt ends with the length of the whole answer. Answering takes `latency`, and `pace` for each token."""

    request_queue_size = 4096
    pace = 0.0
    cut = 0  # answers

    def charge(self, request):
        prompt = request["messages"][-1]["content"]
        whole = int(prompt.rpartition(" ")[2])
        usage, price = Usage(len(prompt) // 4, min([whole, *stated_caps(request)])), PRICES[request["model"]]
        with self._lock:
            self.bill.requests += 1
            self.bill.usd += (usage.input * price[0] + usage.output * price[1]) / 1e6
            self.cut += usage.output < whole
        time.sleep(self.pace * usage.output)
        return usage, usage.output < whole


def question(tokens, **more):
    return {"model": MODEL, "messages": [{"role": "user", "content": f"Tokens in your answer: {tokens}"}], **more}


def plan(seed, workers):
    """For each worker: the lengths of the streams that it opens, and of the call that it makes before it reads them."""
    rng = random.Random(seed)
    lengths = [12_000 if number % 6 == 1 else rng.randint(20, 600) for number in range(workers)]
    return [([rng.randint(20, 600) for _ in range(rng.choice([0, 0, 1, 3]))], length) for length in lengths]


def cost_of(steps):
    return sum(sum(streams) + length for streams, length in steps) * PRICES[MODEL][1] / 1e6


def work(client, streams, length):
    opened = [client.chat.completions.create(**question(tokens, stream=True)) for tokens in streams]
    assert client.chat.completions.create(**question(length)).choices[0].message.content == reply_text(length)
    for tokens, stream in zip(streams, opened, strict=True):
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == reply_text(tokens)


async def work_async(client, streams, length):
    opened = [await client.chat.completions.create(**question(tokens, stream=True)) for tokens in streams]
    assert (await client.chat.completions.create(**question(length))).choices[0].message.content == reply_text(length)
    for tokens, stream in zip(streams, opened, strict=True):
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == reply_text(tokens)


def run_all(url, steps, threads=8):
    """Half of the workers are threads and half are tasks, all at once. It raises unless every answer arrives whole."""
    options = {"base_url": f"{url}/v1", "api_key": "dummy", "max_retries": 0}

    async def tasks():
        async with openai.AsyncOpenAI(**options) as client:
            await asyncio.gather(*(work_async(client, *step) for step in steps[len(steps) // 2 :]))

    with openai.OpenAI(**options) as client, ThreadPoolExecutor(threads) as pool:
        jobs = [pool.submit(contextvars.copy_context().run, work, client, *step) for step in steps[: len(steps) // 2]]
        asyncio.run(tasks())
        for job in jobs:
            job.result()
