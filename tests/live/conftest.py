import openai
import pytest

from otel_budget._calls.live import session
from tests.live.server import LiveServer


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(session, "QUIET_SECONDS", 0.6)
    with LiveServer() as live:
        yield live


@pytest.fixture
def client(server, telemetry):
    return openai.OpenAI(base_url=f"http://{server.address}/v1", websocket_base_url=f"ws://{server.address}/v1")
