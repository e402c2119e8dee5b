import pytest

from tests.core.conftest import quick_collections

__all__ = ["quick_collections"]


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch, tmp_path):
    """The servers speak plain HTTP, and loading the bundle takes most of the time of making a client."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
