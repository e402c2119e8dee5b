"""The hook for the cohere package."""

from __future__ import annotations

import importlib
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from otel_budget._adapters.sdks.exchange import exchange, vendor_endpoint
from otel_budget._calls.call import Call
from otel_budget._calls.scope import watching
from otel_budget._formats.audio import TRANSCRIPTION, with_length
from otel_budget._formats.fields import Json, as_object
from otel_budget._formats.routes import route
from otel_budget._util.faults import report_fault
from otel_budget._util.patch import Wrapper, for_both, patch

Send = Callable[[Json], Any]

_MODULE = "cohere.core.http_client"


def install(_module_name: str) -> None:
    module = importlib.import_module(_MODULE)
    for client, is_async in ((module.HttpClient, False), (module.AsyncHttpClient, True)):
        patch(client, "request", _REQUEST[is_async])
        patch(client, "stream", _STREAM[is_async])


def _hook(
    run: Callable[[Call, Send], Any], is_async: bool, wrapped: Any, client: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    api = route(kwargs.get("method", ""), (args[0] if args else kwargs.get("path")) or "")
    if api is None or kwargs.get("retries") or not watching():  # a retry calls `request` from inside the first try
        return wrapped(*args, **kwargs)
    try:
        options = kwargs.get("request_options") or {}
        body, form = sys.modules[_MODULE].get_request_body(
            json=kwargs.get("json"), data=kwargs.get("data"), request_options=options, omit=kwargs.get("omit")
        )
        if body:  # making it plain has used up the caller's generators, so it is the one to send
            kwargs = kwargs | {"json": body, "request_options": {**options, "additional_body_parameters": {}}}
        fields = as_object(body or form)
        if api is TRANSCRIPTION:
            fields = with_length(fields, as_object(kwargs.get("files")).get("file"))
        endpoint = vendor_endpoint(client.get_base_url(kwargs.get("base_url")), "cohere")
        call = Call(api, endpoint, fields, is_async, editable=bool(body))
    except Exception as fault:
        report_fault("reading a request", fault)
        return wrapped(*args, **kwargs)
    return run(call, lambda edits: wrapped(*args, **kwargs | ({"json": body | edits} if edits else {})))


@contextmanager
def _stream(call: Call, send: Send) -> Iterator[Any]:
    with ExitStack() as stack:
        yield exchange(call, lambda edits: stack.enter_context(send(edits)))


@asynccontextmanager
async def _stream_async(call: Call, send: Send) -> AsyncIterator[Any]:
    async with AsyncExitStack() as stack:
        yield await exchange(call, lambda edits: stack.enter_async_context(send(edits)))


_REQUEST = for_both(partial(_hook, exchange))
_STREAM: tuple[Wrapper, ...] = partial(_hook, _stream, False), partial(_hook, _stream_async, True)
