"""With `final_answer=True`, an agent that never stops by itself ends with an answer, in each framework and format."""

import asyncio

import pytest
from pydantic import BaseModel

import otel_budget
from tests.frameworks.agents import ENDLESS
from tests.frameworks.support import assert_billed
from tests.frameworks.tool_calling_provider import ANSWER_TOKENS, REPORT, ToolCallingProvider
from tests.provider import reply_text
from tests.support import PROMPT


class Report(BaseModel):
    summary: str


def search(query: str) -> str:
    """Search the orders."""
    return "Nothing was found. " * 10


def langgraph(url, output, strategy="ToolStrategy", **options):
    from langchain.agents import create_agent, structured_output
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", **options)
    graph = create_agent(model, [search], response_format=output and getattr(structured_output, strategy)(output))
    state = graph.invoke({"messages": [PROMPT]}, {"recursion_limit": ENDLESS})
    return state["structured_response"] if output else state["messages"][-1].text


def openai_agents(url, output, kind):
    import agents
    from openai import AsyncOpenAI

    model = getattr(agents, kind)("gpt-4o", AsyncOpenAI(base_url=f"{url}/v1"))
    agent = agents.Agent("support", model=model, tools=[agents.function_tool(search)], output_type=output)
    return asyncio.run(agents.Runner.run(agent, PROMPT, max_turns=ENDLESS)).final_output


def pydantic_ai(url, output, name):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers import infer_provider_class

    def provider(kind):
        if kind == "bedrock":
            keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
            return infer_provider_class(kind)(base_url=url, region_name="us-east-1", **keys)
        return infer_provider_class(kind)(base_url=url + "/v1" * kind.startswith("openai"), api_key="dummy")

    agent = Agent(infer_model(name, provider), tools=[search], output_type=output or str)
    return asyncio.run(agent.run(PROMPT, usage_limits=UsageLimits(request_limit=ENDLESS))).output


AGENTS = {
    "LangGraph, chat": (langgraph, {}),
    "LangGraph, Responses": (langgraph, {"use_responses_api": True}),
    "LangGraph, the provider's JSON mode": (langgraph, {"strategy": "ProviderStrategy"}),
    "Agents SDK, chat": (openai_agents, {"kind": "OpenAIChatCompletionsModel"}),
    "Agents SDK, Responses": (openai_agents, {"kind": "OpenAIResponsesModel"}),
    "Pydantic AI, chat": (pydantic_ai, {"name": "openai-chat:gpt-4o"}),
    "Pydantic AI, Responses": (pydantic_ai, {"name": "openai-responses:gpt-6.1-sol"}),
    "Pydantic AI, Anthropic": (pydantic_ai, {"name": "anthropic:claude-sonnet-4-6"}),
    "Pydantic AI, Gemini": (pydantic_ai, {"name": "google:gemini-3.5-flash"}),
    "Pydantic AI, Claude on Converse": (pydantic_ai, {"name": "bedrock:global.anthropic.claude-sonnet-4-6"}),
    "Pydantic AI, Nova on Converse": (pydantic_ai, {"name": "bedrock:amazon.nova-pro-v1:0"}),
}


@pytest.mark.filterwarnings("ignore:Model .* is deprecated")
@pytest.mark.parametrize("limit", [{"max_turns": 4}, {"max_cost": 0.1}, {"max_total_tokens": 30_000}], ids=str)
@pytest.mark.parametrize("output", [None, Report], ids=["text", "structured"])
@pytest.mark.parametrize("name", AGENTS)
def test_the_agent_uses_most_of_its_budget_and_ends_with_an_answer(name, output, limit):
    agent, options = AGENTS[name]
    with ToolCallingProvider() as provider, otel_budget.budget(final_answer=True, **limit) as run:
        answer = agent(provider.url, output, **options)
    assert answer == (Report(**REPORT) if output else reply_text(ANSWER_TOKENS))
    assert (run.wrapped_up, run.stopped) == (True, None)
    [(setting, most)], bill = limit.items(), provider.bill
    assert (
        0.7 * most
        <= {"max_turns": bill.requests, "max_cost": bill.usd, "max_total_tokens": bill.tokens}[setting]
        <= most
    )
    assert_billed(run, provider)
