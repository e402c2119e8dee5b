"""Model clients that have no adapter of their own, and DSPy's, which has its own sockets."""

import asyncio

import dspy
import huggingface_hub.constants
import openrouter
import pytest
from azure.ai.inference import ChatCompletionsClient, aio
from azure.core.credentials import AzureKeyCredential
from dspy.lm15 import Message, OpenAIChatLM, Request
from langchain_mistralai import ChatMistralAI

import otel_budget
from otel_budget import ErrorBudget
from tests.frameworks.support import assert_billed
from tests.support import ANSWER, PROMPT

MODEL = "gpt-4o"
MESSAGES = [{"role": "user", "content": PROMPT}]


def _text(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def _dspy(url):
    return dspy.LM(f"openai/{MODEL}", api_base=url, api_key="dummy", cache=False)


async def _dspy_streamed(url):
    with dspy.context(lm=_dspy(url)):
        chunks = [chunk async for chunk in dspy.streamify(lambda: dspy.Prediction(text=dspy.settings.lm(PROMPT)))()]
    return _text(chunk for chunk in chunks if hasattr(chunk, "choices"))


def _lm15_streamed(url):
    with OpenAIChatLM(api_key="dummy", base_url=url) as model:
        events = model.stream(Request(model=MODEL, messages=(Message.user(PROMPT),)))
        return "".join(event.delta.text for event in events if event.type == "delta")


def _mistral(url):
    return ChatMistralAI(model=MODEL, base_url=url, api_key="dummy")


def _hugging_face(url, **options):
    with huggingface_hub.InferenceClient(base_url=url, api_key="dummy") as client:
        reply = client.chat_completion(MESSAGES, model=MODEL, **options)
        return _text(reply) if options else reply.choices[0].message.content


def _azure(url, **options):
    with ChatCompletionsClient(url, AzureKeyCredential("dummy")) as client:
        reply = client.complete(messages=MESSAGES, model=MODEL, **options)
        return _text(reply) if options else reply.choices[0].message.content


async def _azure_async(url):
    async with aio.ChatCompletionsClient(url, AzureKeyCredential("dummy")) as client:
        return (await client.complete(messages=MESSAGES, model=MODEL)).choices[0].message.content


def _openrouter(url, **options):
    with openrouter.OpenRouter(api_key="dummy", server_url=url) as client:
        reply = client.chat.send(messages=MESSAGES, model=MODEL, **options)
        return _text(reply) if options else reply.choices[0].message.content


CLIENTS = {
    "dspy": lambda url: _dspy(url)(PROMPT)[0],
    "dspy, async": lambda url: asyncio.run(_dspy(url).acall(PROMPT))[0],
    "dspy, streamed": lambda url: asyncio.run(_dspy_streamed(url)),
    "dspy's lm15, streamed": _lm15_streamed,
    "langchain-mistralai": lambda url: _mistral(url).invoke(PROMPT).content,
    "langchain-mistralai, async": lambda url: asyncio.run(_mistral(url).ainvoke(PROMPT)).content,
    "langchain-mistralai, streamed": lambda url: "".join(chunk.content for chunk in _mistral(url).stream(PROMPT)),
    "huggingface_hub": _hugging_face,
    "huggingface_hub, streamed": lambda url: _hugging_face(url, stream=True),
    "azure-ai-inference": _azure,
    "azure-ai-inference, async": lambda url: asyncio.run(_azure_async(url)),
    "azure-ai-inference, streamed": lambda url: _azure(url, stream=True),
    "openrouter": _openrouter,
    "openrouter, streamed": lambda url: _openrouter(url, stream=True),
}


@pytest.fixture(params=CLIENTS)
def ask(request, provider, telemetry, monkeypatch):
    def answer(path, body):
        reply = type(provider).answer(provider, path, body)
        if isinstance(reply.body, dict):
            reply.body["system_fingerprint"] = "fp"  # which OpenRouter's SDK requires
        return reply

    provider.answer = answer
    # Hugging Face's offline mode refuses loopback too, so the stand-in takes the place of the Hub.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", provider.url)
    return lambda: CLIENTS[request.param](f"{provider.url}/v1")


def test_a_loop_stops_within_the_limit(ask, provider, telemetry):
    with pytest.raises(ErrorBudget), otel_budget.budget(max_cost=0.05) as run:
        for _ in range(20):
            assert ask() == ANSWER
    assert 0.04 <= provider.bill.usd <= 0.05
    assert_billed(run, provider)
    assert len(telemetry.calls) == provider.bill.requests


def test_the_limits_own_error_reaches_the_caller(ask, provider, telemetry):
    telemetry.instrument(max_cost=0.001)
    with pytest.raises(ErrorBudget):
        ask()
    assert provider.bill.requests == 0


def test_an_answer_that_the_limit_cut_raises(ask, provider):
    provider.output_tokens = 5_000
    with pytest.raises(ErrorBudget, match="cut short"), otel_budget.budget(max_cost=0.02) as run:
        ask()
    assert provider.bill.usd <= 0.02
    assert_billed(run, provider)
