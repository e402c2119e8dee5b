"""For hooks that sit where an SDK gets an httpx response, before it has looked at the status."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from otel_budget._adapters.sdks.http import TapKind, observe
from otel_budget._calls.call import Call
from otel_budget._calls.streams.lines import LineTap
from otel_budget._calls.streams.sse import EventTap
from otel_budget._formats.api import Api
from otel_budget._formats.audio import TRANSCRIPTION, with_length
from otel_budget._formats.cohere import FirstVersion
from otel_budget._formats.endpoint import Endpoint, endpoint_at
from otel_budget._formats.fields import Json, as_object
from otel_budget._formats.ollama import Ollama
from otel_budget._util.faults import report_fault
from otel_budget._util.sync import drive, driven

# The price catalog's name for each vendor whose SDK speaks to no one else.
_SELLERS = {name: name for name in ("groq", "cerebras", "together", "cohere", "ollama")} | {"mistral_ai": "mistral"}


class _Rejection(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__(response.text)
        self.status_code = response.status_code


@lru_cache(maxsize=1024)
def vendor_endpoint(url: str, provider: str) -> Endpoint:
    """Behind a proxy, a vendor's own SDK still pays that vendor's prices."""
    endpoint = endpoint_at(url, provider)
    if endpoint.known or provider not in _SELLERS or endpoint.attributes.get("server.address") == "ollama.com":
        return endpoint
    return replace(endpoint, url=_SELLERS[provider])


def tap_for(api: Api) -> TapKind:
    return LineTap if isinstance(api, (Ollama, FirstVersion)) else EventTap


def exchange(call: Call, send: Callable[[Json], Any]) -> Any:
    """Run the call. `send` takes our edits and returns the response, or a tuple that starts with it.

    For an async call, both are awaitable.
    """

    async def attempt(edits: Json) -> Any:
        result = await send(edits) if call.is_async else send(edits)
        response = result[0] if type(result) is tuple else result
        if response.is_success:
            observe(call, response, tap_for(call.api))
            return result
        if edits and response.status_code in (400, 422):
            await response.aread() if call.is_async else response.read()
            if call.edits.withdraw(_Rejection(response)):
                return await attempt(call.edits.current())
        call.reply.error = str(response.status_code)
        return result

    return drive(call.run(driven(attempt, call.is_async), raw=True), call.is_async)


def exchange_request(api: Api, provider: str, request: Any, send: Callable[[Any], Any], is_async: bool) -> Any:
    """The same, for an httpx request that is already built."""
    try:
        fields = getattr(request.stream, "fields", None)
        body = as_object(json.loads(request.content or b"{}")) if fields is None else _form(api, fields)
        endpoint = vendor_endpoint(f"{request.url.scheme}://{request.url.netloc.decode()}/", provider)
        call = Call(api, endpoint, body, is_async, editable=fields is None)
    except Exception as fault:
        report_fault("reading a request", fault)
        return send(request)

    def edited(edits: Json) -> Any:
        headers = request.headers.copy()
        headers.pop("content-length", None)
        content = json.dumps(body | edits).encode()
        return type(request)(
            request.method, request.url, headers=headers, content=content, extensions=request.extensions
        )

    return exchange(call, lambda edits: send(edited(edits) if edits else request))


def _form(api: Api, fields: list[Any]) -> Json:
    body = {field.name: field.value == "true" or field.value for field in fields if hasattr(field, "value")}
    files = [field.file for field in fields if hasattr(field, "file")]
    return with_length(body, files[0]) if api is TRANSCRIPTION and files else body
