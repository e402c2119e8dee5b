import pytest

from tests.core.conftest import quick_collections
from tests.guards.conftest import no_real_upstream, project
from tests.providers.conftest import no_certificates
from tests.proxy.support import LocalProxy

__all__ = ["no_certificates", "no_real_upstream", "project", "quick_collections"]


@pytest.fixture
def proxy(provider, telemetry):
    with LocalProxy({"openai": provider.url, "anthropic": provider.url, "google": provider.url}) as running:
        yield running
