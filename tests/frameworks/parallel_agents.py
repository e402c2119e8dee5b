"""An agent that hands its work to four sub-agents at once. All use gpt-5, with no maximum on their answers."""

import asyncio
import json

from tests.provider import FakeProvider, new_id
from tests.support import PROMPT

MODEL, SUB_AGENTS, SUB_AGENT_TURNS = "gpt-5", 4, 3


class DelegatingProvider(FakeProvider):
    """The lead asks for all its tools at once and then answers. A sub-agent searches twice and then answers."""

    def answer(self, path, request):
        reply = super().answer(path, request)
        names = [tool.get("function", tool)["name"] for tool in request.get("tools", ())]
        items = request.get("messages") or request["input"]
        results = sum(item.get("role") == "tool" or item.get("type") == "function_call_output" for item in items)
        if "search" in names:
            self.sub_agent_calls(turn=results)
        if not names or results >= (SUB_AGENT_TURNS - 1 if "search" in names else 1):
            return reply
        calls = [{"name": name, "arguments": json.dumps({"input": PROMPT})} for name in names]
        if "choices" in reply.body:
            [choice] = reply.body["choices"]
            choice["message"]["tool_calls"] = [{"id": new_id("c"), "type": "function", "function": f} for f in calls]
            choice["finish_reason"] = "tool_calls"
        else:
            reply.body["output"] = [{"type": "function_call", "call_id": new_id("c"), **call} for call in calls]
        return reply

    def sub_agent_calls(self, turn):
        """A sub-agent's request has arrived. The reply goes out when this returns."""


def search_tool(work=lambda: None):
    def search(input: str) -> str:
        """Search the orders."""
        work()
        return "Nothing was found. " * 50

    return search


def langgraph(url, search, is_async=False):
    """Returns a function that runs the agent."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph

    model = ChatOpenAI(model=MODEL, base_url=f"{url}/v1")
    graph, names = StateGraph(MessagesState), [f"researcher_{number}" for number in range(SUB_AGENTS)]
    for step in ("plan", "sum_up"):
        graph.add_node(step, create_agent(model))
    for name in names:
        graph.add_node(name, create_agent(model, [search])).add_edge("plan", name)
    compiled, state = graph.add_edge(START, "plan").add_edge(names, "sum_up").compile(), {"messages": [PROMPT]}
    return lambda: asyncio.run(compiled.ainvoke(state)) if is_async else compiled.invoke(state)


def async_langgraph(url, search):
    return langgraph(url, search, is_async=True)


def openai_agents(url, search):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=f"{url}/v1"))
    researcher = Agent("researcher", model=model, tools=[function_tool(search)])
    tools = [researcher.as_tool(f"researcher_{number}", "Look into one part.") for number in range(SUB_AGENTS)]
    return lambda: asyncio.run(Runner.run(Agent("lead", model=model, tools=tools), PROMPT))


FRAMEWORKS = {"LangGraph, threads": langgraph, "LangGraph, async": async_langgraph, "Agents SDK": openai_agents}
