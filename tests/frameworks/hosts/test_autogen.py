"""AutoGen starts a linked trace for each message of a team, and the team still has one budget."""

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling

import otel_budget


@pytest.mark.parametrize(("telemetry", "calls"), [("sampled", 6), ("unsampled", 6), ("disabled", 3)])
async def test_a_teams_messages_share_one_budget(provider, monkeypatch, telemetry, calls):
    """Each `team.run()` starts a trace. With the SDK disabled there is none, so both count as the script's calls."""
    monkeypatch.setenv("OTEL_SDK_DISABLED", str(telemetry == "disabled"))
    tracing = TracerProvider(sampling.ALWAYS_OFF if telemetry == "unsampled" else None, shutdown_on_exit=False)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", tracing)
    otel_budget.instrument(max_turns=3)
    model = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", base_url=f"{provider.url}/v1")
    for _ in range(2):
        team = RoundRobinGroupChat([AssistantAgent("writer", model), AssistantAgent("critic", model)], max_turns=10)
        with pytest.raises(RuntimeError, match="ErrorMaxTurns"):
            await team.run(task="Improve this for ever.")
    await model.close()
    assert provider.bill.requests == calls
