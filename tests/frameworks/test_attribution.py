"""Cost by a framework's own agents."""

from pydantic_ai import Agent
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings


async def test_calls_carry_the_name_and_conversation_of_a_pydantic_ai_agent(provider, telemetry, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=telemetry.tracer_provider))
    for name in ("planner", "writer"):
        await Agent("openai-chat:gpt-4o", name=name, capabilities=[tracing]).run("Hello", conversation_id="c1")
    ours = [span.attributes for span in telemetry.calls if span.instrumentation_scope.name == "otel_budget"]
    assert [(call["gen_ai.agent.name"], call["gen_ai.conversation.id"]) for call in ours] == [
        ("planner", "c1"),
        ("writer", "c1"),
    ]
    labels = {point.attributes["gen_ai.agent.name"] for point in telemetry.points("otel_budget.cost")}
    assert labels == {"planner", "writer"}
