"""litellm's pass-through routes, which skip its HTTP handler and send with the httpx client inside it."""

from __future__ import annotations

import sys
from typing import Any

from otel_budget._adapters.sdks.exchange import exchange
from otel_budget._adapters.sdks.litellm_wire import Post, Work, open_post
from otel_budget._calls.call import ACTIVE
from otel_budget._calls.scope import watching
from otel_budget._formats.fields import Json
from otel_budget._util.faults import report_fault
from otel_budget._util.patch import Args, for_both, patch
from otel_budget._util.recent import Recent
from otel_budget._util.sync import driven

_expected: Recent[str, Work] = Recent(2_000)  # by URL, since an async request is sent from another context


def expect(url: str, work: Work) -> None:
    """httpx is hooked only now, so that programs which pass nothing through pay nothing."""
    _expected.put(url, work)
    patch(sys.modules["httpx"].Client, "send", _SEND[False])
    patch(sys.modules["httpx"].AsyncClient, "send", _SEND[True])


def _open(request: Any, is_async: bool) -> Post | None:
    try:
        work, outer = _expected.get(str(request.url).partition("?")[0]), ACTIVE.get()
        if work is None or request.method != "POST" or not watching() or (outer is not None and not outer.answered):
            return None
        content = getattr(request, "_content", None)  # an upload has none until it is sent
        return open_post(work, {"url": request.url, "headers": request.headers, "content": content}, is_async)
    except Exception as fault:
        report_fault("reading a request", fault)
        return None


def _send(is_async: bool, wrapped: Any, _client: Any, args: Args, kwargs: Json) -> Any:
    request = kwargs.get("request")
    call = None if request is None else _open(request, is_async)
    if request is None or call is None:
        return wrapped(*args, **kwargs)

    async def send(edits: Json) -> Any:
        sent = request
        if new := call.edited({}, edits):
            sent = type(request)(
                "POST", new["url"], headers=new["headers"], content=new["data"], extensions=request.extensions
            )
        response = wrapped(*args, **kwargs | {"request": sent})
        response = await response if is_async else response
        call.reply_headers = response.headers
        return response

    return exchange(call, driven(send, is_async))


_SEND = for_both(_send)
