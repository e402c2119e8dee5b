"""Each budget library under the same limit, set up as its own documentation shows.

Loop detectors and turn limits are off, since they would stop these calls for another reason.
"""

import asyncio
import contextlib
import os
import sys
from decimal import Decimal

import anthropic
import openai

from tests.support import PROMPT

LIMIT = 0.10
TOKENS_IN_A_DOLLAR = 193_750  # at the usual call's mix, for a library that has no dollars
MAX_TOKENS = 600
GPT, CLAUDE = "gpt-4o", "claude-sonnet-4-5"
RULES = PROMPT * 10
CACHED_RULES = [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}]


def chat_request(prompt=PROMPT, model=GPT, max_tokens=MAX_TOKENS):
    return {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}


def read(stream, chunks):
    # Libraries differ in which of the two ways of reading a stream they keep working.
    with stream if hasattr(stream, "__enter__") else contextlib.nullcontext(stream) as opened:
        for number, _ in enumerate(opened, 1):
            if number == chunks:
                break


class ThroughSdks:
    """The scenarios' calls, made with the providers' SDKs. `stop` is the error that the limit raises."""

    def __init__(self, url, stop, wrap=lambda client: client):
        self.stop = stop
        self.openai = wrap(openai.OpenAI(base_url=f"{url}/v1", max_retries=0))
        self.async_openai = wrap(openai.AsyncOpenAI(base_url=f"{url}/v1", max_retries=0))
        self.anthropic = wrap(anthropic.Anthropic(base_url=url, max_retries=0, timeout=60))

    def ask(self, **request):
        self.openai.chat.completions.create(**chat_request(**request))

    async def ask_async(self):
        await self.async_openai.chat.completions.create(**chat_request())

    def stream(self, chunks=None):
        read(self.openai.chat.completions.create(**chat_request(), stream=True), chunks)

    def respond(self):
        self.openai.responses.create(model=GPT, input=PROMPT, max_output_tokens=MAX_TOKENS)

    def ask_claude(self):
        self.anthropic.messages.create(**chat_request(model=CLAUDE), system=CACHED_RULES)


class ThroughLitellm:
    """The same calls through litellm's own API, which is all that its limit sees."""

    def __init__(self, url):
        import litellm

        litellm.max_budget = LIMIT
        self.stop, self._litellm, self._url = litellm.BudgetExceededError, litellm, url
        self._openai = {"api_base": f"{url}/v1", "custom_llm_provider": "openai", "max_retries": 0}

    def ask(self, **request):
        self._litellm.completion(**chat_request(**request), **self._openai)

    async def ask_async(self):
        await self._litellm.acompletion(**chat_request(), **self._openai)

    def stream(self, chunks=None):
        read(self._litellm.completion(**chat_request(), stream=True, **self._openai), chunks)

    def respond(self):
        self._litellm.responses(model=GPT, input=PROMPT, max_output_tokens=MAX_TOKENS, **self._openai)

    def ask_claude(self):
        request = chat_request(model=f"anthropic/{CLAUDE}")
        request["messages"].insert(0, {"role": "system", "content": CACHED_RULES})
        self._litellm.completion(**request, api_base=self._url)


class ThroughPydanticAi:
    """The same calls as runs of an agent. They share one `RunUsage`, or each would have the limit to itself."""

    def __init__(self, url):
        from pydantic_ai import Agent, RunUsage, UsageLimitExceeded, UsageLimits
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.anthropic import AnthropicProvider
        from pydantic_ai.providers.openai import OpenAIProvider

        self.stop = UsageLimitExceeded
        self._agent = Agent(model_settings={"max_tokens": MAX_TOKENS})
        limits = UsageLimits(cost_limit=Decimal(str(LIMIT)), request_limit=None)
        self._limit = {"usage": RunUsage(), "usage_limits": limits}
        provider = OpenAIProvider(base_url=f"{url}/v1")
        self._chat = lambda model=GPT: OpenAIChatModel(model, provider=provider)
        self._responses = OpenAIResponsesModel(GPT, provider=provider)
        self._claude = AnthropicModel(CLAUDE, provider=AnthropicProvider(base_url=url))

    def ask(self, prompt=PROMPT, model=GPT, max_tokens=MAX_TOKENS):
        self._agent.run_sync(prompt, model=self._chat(model), model_settings={"max_tokens": max_tokens}, **self._limit)

    async def ask_async(self):
        await self._agent.run(PROMPT, model=self._chat(), **self._limit)

    def stream(self, chunks=None):
        async def run():
            async with self._agent.run_stream(PROMPT, model=self._chat(), **self._limit) as result:
                number = 0
                async for _ in result.stream_text(delta=True, debounce_by=None):
                    if (number := number + 1) == chunks:
                        break

        asyncio.run(run())

    def respond(self):
        self._agent.run_sync(PROMPT, model=self._responses, **self._limit)

    def ask_claude(self):
        caching = {"anthropic_cache_instructions": True}
        self._agent.run_sync(PROMPT, model=self._claude, instructions=RULES, model_settings=caching, **self._limit)


@contextlib.contextmanager
def otel_budget(url, shared=False, limit=LIMIT):
    import otel_budget

    if shared:
        otel_budget.instrument(quotas=[otel_budget.Quota(max_cost=limit)], store="sqlite:///quotas.db")
    else:
        otel_budget.instrument(max_cost=limit)
    yield ThroughSdks(url, otel_budget.ErrorAgent)


@contextlib.contextmanager
def shekel(url, shared=False, limit=LIMIT):
    import shekel
    from shekel.backends.redis import RedisBackend

    class ToldClaudesPrice(ThroughSdks):
        def ask_claude(self):
            """It lacks this model, and its warning asks for the price, which would then apply to every model."""
            budget.price_per_1k_tokens = {"input": 0.003, "output": 0.015}
            super().ask_claude()

    store = {"tenant_id": "all", "name": "all", "backend": RedisBackend(os.environ["REDIS_URL"])} if shared else {}
    with shekel.budget(max_usd=limit, **store) as budget:
        yield ToldClaudesPrice(url, shekel.BudgetExceededError)


@contextlib.contextmanager
def agentbudget(url, limit=LIMIT):
    import agentbudget

    agentbudget.init(limit, max_repeated_calls=10**6)
    yield ThroughSdks(url, agentbudget.BudgetExhausted)


@contextlib.contextmanager
def tokencap(url, shared=False, limit=LIMIT):
    # Without tiktoken, which litellm brings, it counts a prompt as this provider bills it, and downloads nothing.
    sys.modules["tiktoken"] = None
    import tokencap

    block = tokencap.Threshold(at_pct=1.0, actions=[tokencap.Action(kind=tokencap.ActionKind.BLOCK)])
    policy = tokencap.Policy(
        dimensions={"session": tokencap.DimensionPolicy(round(limit * TOKENS_IN_A_DOLLAR), [block])}
    )
    # Its sums are always in a SQLite file in the working folder, by default under a name for each process.
    tokencap.init(policy, identifiers={"session": "all"} if shared else None, quiet=True)
    yield ThroughSdks(url, tokencap.BudgetExceededError, tokencap.wrap)  # patch() breaks this openai's constructor


@contextlib.contextmanager
def agentguard47(url, shared=False, limit=LIMIT):
    import agentguard

    store = {"store": agentguard.JsonFileStateStore("budget.json"), "key": "all"} if shared else {}
    guard = agentguard.BudgetGuard(max_cost_usd=limit, **store)
    tracer = agentguard.Tracer(sink=agentguard.JsonlFileSink("traces.jsonl"))
    for patch in (agentguard.patch_openai, agentguard.patch_openai_async, agentguard.patch_anthropic):
        patch(tracer, budget_guard=guard)
    yield ThroughSdks(url, agentguard.BudgetExceeded)


def agentguard47_store(url, limit=LIMIT):
    """Only with a store does it reserve, so that mode gets a column of its own."""
    return agentguard47(url, shared=True, limit=limit)


LIBRARIES = {
    "otel-budget": otel_budget,
    "shekel": shekel,
    "agentbudget": agentbudget,
    "tokencap": tokencap,
    "agentguard47": agentguard47,
    "agentguard47, file store": agentguard47_store,
    "litellm SDK": lambda url: contextlib.nullcontext(ThroughLitellm(url)),
    "pydantic-ai": lambda url: contextlib.nullcontext(ThroughPydanticAi(url)),
}
# Those that can keep one limit for several processes.
SHARED = {
    "otel-budget": lambda url: otel_budget(url, shared=True),
    "shekel": lambda url: shekel(url, shared=True),
    "tokencap": lambda url: tokencap(url, shared=True),
    "agentguard47, file store": agentguard47_store,
}
NEED_REDIS = {"shekel"}  # to share a limit
