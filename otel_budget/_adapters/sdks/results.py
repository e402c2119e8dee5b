"""Notices the free requests around work that runs later: a batch's upload, and whatever shows the work's usage."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from otel_budget._adapters.sdks.http import observe, observe_fetch
from otel_budget._calls.deferred.batch_size import PIECE, measure_upload
from otel_budget._calls.deferred.batches import BatchFetch, ResultsTap
from otel_budget._calls.deferred.jobs import Fetch, ResponseFetch
from otel_budget._errors import ErrorAgent
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import as_object, as_text, parse_json
from otel_budget._util.faults import guard

_LOOK = re.compile(r"(?:GET .*|POST .*(?=/\w+/[^/]+/cancel$))/(responses|batches)(?:/([^/]+)(?:/cancel)?)?")
_DOWNLOAD = re.compile(r"GET .*/(?:files|batches)/([^/]+)/(?:content|results)")


async def process_watching(
    process: Callable[[], Any], response: Any, options: Any, endpoint: Callable[[], Endpoint], is_async: bool
) -> Any:
    """`process` is the SDK's own handling of the response."""
    stop = None
    with guard("looking for batches and their results"):
        if getattr(options, "files", None):
            await _watch_upload(response, options, endpoint, is_async)
        else:
            stop = watch_results(response, endpoint, is_async)
    result = await process() if is_async else process()
    if stop is not None:
        stop.response = result
        raise stop
    return result


async def _watch_upload(response: Any, options: Any, endpoint: Callable[[], Endpoint], is_async: bool) -> None:
    if as_object(options.json_data).get("purpose") != "batch" or not response.is_closed:
        return
    if file_id := as_text(as_object(parse_json(response.content)).get("id")):
        measure = partial(measure_upload, endpoint(), file_id, dict(options.files).get("file"))
        if is_async:
            import anyio.to_thread  # the SDKs bring it with them

            await anyio.to_thread.run_sync(measure)
        else:
            measure()


def watch_results(response: Any, endpoint: Callable[[], Endpoint], is_async: bool) -> ErrorAgent | None:
    """Returns the error to raise in place of a background response that our maximum cut short."""
    request = f"{response.request.method} {response.request.url.path}"
    fetch: Fetch
    if download := _DOWNLOAD.fullmatch(request):
        fetch = BatchFetch(endpoint(), download[1], is_async, lines=True)
        fetch.whole = response.status_code == 200  # not a range
        if response.is_closed:
            content = response.content
            pieces = (content[start : start + PIECE] for start in range(0, len(content), PIECE))
            deque(ResultsTap(fetch, response).relay(pieces), maxlen=0)
        else:
            observe(fetch, response, ResultsTap)
    elif look := _LOOK.fullmatch(request):
        if look[1] == "batches":
            fetch = BatchFetch(endpoint(), look[2] or "", is_async, lines=False)
        else:
            whole = "json" in response.headers.get("content-type", "")  # some hosts ignore the wish for a stream
            streams = response.request.url.params.get("stream") == "true" and not whole
            fetch = ResponseFetch(endpoint(), look[2] or "", streams, is_async)
        return observe_fetch(fetch, response)
    return None
