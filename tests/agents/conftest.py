"""These packages pin other versions than those in tests/frameworks do, so they have an environment of their own."""

import os
import tempfile

import pytest

from tests.frameworks.support import OFFLINE, LoopingProvider

_HOME = tempfile.TemporaryDirectory()
os.environ.update(
    OFFLINE,
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    CREWAI_TESTING="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    **dict.fromkeys(("XDG_DATA_HOME", "DSPY_CACHEDIR", "HF_HOME"), _HOME.name),
)


def pytest_unconfigure():
    _HOME.cleanup()


@pytest.fixture
def looping(telemetry):
    with LoopingProvider() as server:
        yield server
