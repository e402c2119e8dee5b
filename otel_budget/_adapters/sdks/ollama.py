"""The hook for the ollama package."""

from __future__ import annotations

import importlib
import weakref
from functools import partial
from typing import Any

from otel_budget._adapters.sdks.exchange import exchange_request
from otel_budget._calls.scope import watching
from otel_budget._formats.api import Api
from otel_budget._formats.responses import Unbounded
from otel_budget._formats.routes import route
from otel_budget._util.patch import patch

_OWN_ROUTES: dict[str, Api] = {"systemone": Unbounded(1_024)}


def install(module_name: str) -> None:
    module = importlib.import_module(module_name)
    patch(module.Client, "_request", _request)
    patch(module.AsyncClient, "_request", _request)


def _request(wrapped: Any, client: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A stream is sent only once it is read, so the check sits on the httpx client, which is the SDK's own."""
    http = client._client
    if "send" not in vars(http):
        http.send = partial(_send, weakref.ref(http))
    return wrapped(*args, **kwargs)


def _send(reference: weakref.ref[Any], request: Any, **options: Any) -> Any:
    http: Any = reference()
    send = partial(type(http).send, http, **options)
    path = request.url.path
    api = _OWN_ROUTES.get(path.rpartition("/")[2]) or route(request.method, path)
    if api is None or not watching():
        return send(request)
    return exchange_request(api, "ollama", request, send, hasattr(http, "aclose"))
