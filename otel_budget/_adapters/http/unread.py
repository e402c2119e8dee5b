"""HTTP libraries whose traffic we do not read. Under a limit they cannot send a model request."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from otel_budget._adapters.http.bodies import as_bytes
from otel_budget._adapters.http.exchange import may_be_model_request
from otel_budget._adapters.http.layers import upper_layer
from otel_budget._adapters.http.recognition import Destination, destination_of, looks_like_model_request
from otel_budget._calls.uncounted import refuse_uncounted
from otel_budget._formats.fields import Json, as_object, parse_json
from otel_budget._util.patch import Args, patch


def install(module_name: str) -> None:
    """Hook the sessions of curl_cffi or niquests, which both have the interface of requests."""
    module = sys.modules[module_name]
    for session in (module.Session, module.AsyncSession):
        patch(session, "request", partial(_request, module_name.partition(".")[0]))


def _request(library: str, wrapped: Any, _session: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("method", "url"), args, strict=False)) | kwargs
    method, url = str(given.get("method")).upper(), str(given.get("url"))
    if may_be_model_request(method, url) and upper_layer() is None:  # as a hooked client's transport, it is counted
        parts = urlsplit(url)
        destination = destination_of(method, f"{parts.scheme}://{parts.netloc}", parts.path, None)
        if destination is not None and destination.is_billed and _is_for_a_model(destination, given):
            refuse_uncounted(f"a model request through {library}", library, "httpx, requests and aiohttp are counted.")
    return wrapped(*args, **kwargs)


def _is_for_a_model(destination: Destination, given: Json) -> bool:
    body = as_object(given.get("json") or parse_json(as_bytes(given.get("data")) or b""))
    return destination.is_model_host or looks_like_model_request(destination, body)
