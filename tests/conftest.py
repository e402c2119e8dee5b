import os

import anthropic
import openai
import pytest

import otel_budget
from otel_budget._util import faults
from tests.provider import FakeProvider
from tests.support import OFFLINE, App, Telemetry, keeping_order

pytest_plugins = ["pytester"]

for name in [name for name in os.environ if name.startswith(("OTEL_", "OPENAI_", "ANTHROPIC_"))]:
    del os.environ[name]
os.environ.update(OFFLINE)


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path_factory):
    """The library's guards re-raise, so that they cannot hide a bug from the suite."""
    monkeypatch.setattr(faults, "reraise", True)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    yield
    otel_budget.uninstrument()


@pytest.fixture
def guards_on(clean_slate, monkeypatch):
    """For tests of the guards themselves: faults are logged, as they are for users."""
    monkeypatch.setattr(faults, "reraise", False)


@pytest.fixture
def provider():
    with FakeProvider() as server:
        yield server


@pytest.fixture
def app(provider):
    return App(
        openai.OpenAI(base_url=f"{provider.url}/v1", max_retries=0),
        keeping_order(openai.AsyncOpenAI(base_url=f"{provider.url}/v1", max_retries=0)),
        anthropic.Anthropic(base_url=provider.url, max_retries=0, timeout=60),
        keeping_order(anthropic.AsyncAnthropic(base_url=provider.url, max_retries=0, timeout=60)),
    )


@pytest.fixture
def telemetry():
    """Already instrumented, with no limits. Call `telemetry.instrument(...)` for other settings."""
    collected = Telemetry()
    collected.instrument()
    return collected
