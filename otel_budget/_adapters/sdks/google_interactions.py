"""The hook for google-genai's Interactions, which has an HTTP client of its own and is imported on first use."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from otel_budget._adapters.sdks import stainless
from otel_budget._adapters.sdks.exchange import exchange
from otel_budget._adapters.sdks.google import GoogleCall, endpoint_of
from otel_budget._adapters.sdks.http import observe_fetch
from otel_budget._calls.deferred.jobs import Deferred, Fetch, ResponseFetch
from otel_budget._calls.scope import watching
from otel_budget._formats.api import Api
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import Json, as_object, parse_json
from otel_budget._formats.interactions import GOOGLE_DECISIONS, INTERACTIONS, STORED_INTERACTION
from otel_budget._formats.jobs import JOB
from otel_budget._util.faults import report_fault
from otel_budget._util.patch import Args, for_both, patch
from otel_budget._util.sync import drive

_ROUTES: dict[str, Api] = {"interactions": INTERACTIONS, "decisions": GOOGLE_DECISIONS, "executions": JOB}
_LOOK = re.compile(r"/interactions/([^/:]+)(?:[/:]cancel)?$")


def install(module_name: str) -> None:
    package, _, module = module_name.rpartition(".")
    if module == "_base_client":  # earlier releases
        stainless.install(package)
        return
    base = sys.modules[module_name]
    patch(base.BaseSDK, "do_request", _REQUEST[False])
    patch(base.AsyncBaseSDK, "do_request_async", _REQUEST[True])


class _Exchange(GoogleCall):
    reply_type = "google.genai.interactions:Interaction"

    def __init__(self, api: Api, request: Any, body: Json, is_async: bool) -> None:
        self.request, self.body, self._content = request, body, request.content
        super().__init__(api, _endpoint(request), body, is_async)

    def apply(self, edits: Json) -> None:
        request = self.request
        content = json.dumps(self.body | edits).encode() if edits else self._content
        if content is not request.content:
            request.stream, request._content = type(request.stream)(content), content
            request.headers["content-length"] = str(len(content))


class _Background(_Exchange, Deferred):
    results_api = STORED_INTERACTION

    def finish(self, error: BaseException | None = None) -> None:
        self.request, self.body, self._content = None, {}, b""  # the work may stay pending for hours
        super().finish(error)


class _Look(ResponseFetch):
    """Polls, resumes or cancels an interaction."""

    def __init__(self, request: Any, interaction: str, is_async: bool) -> None:
        body = {"stream": request.url.params.get("stream") == "true"}
        Fetch.__init__(self, STORED_INTERACTION, _endpoint(request), body, is_async)
        self._id = interaction


def _endpoint(request: Any) -> Endpoint:
    return endpoint_of(str(request.url), "/locations/" in request.url.path)


def _open(request: Any, is_async: bool) -> _Exchange | _Look | None:
    try:
        if not watching():
            return None
        if request.method != "DELETE" and (look := _LOOK.search(request.url.path)):
            return _Look(request, look[1], is_async)
        api = _ROUTES.get(request.url.path.rpartition("/")[2]) if request.method == "POST" else None
        if api is None:
            return None
        body = {"model": "google:trigger"} if api is JOB else as_object(parse_json(request.content))
        return (_Background if body.get("background") is True else _Exchange)(api, request, body, is_async)
    except Exception as fault:
        report_fault("reading a request", fault)
        return None


def _request(is_async: bool, wrapped: Any, _sdk: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    call = _open(args[1] if len(args) > 1 else kwargs.get("request"), is_async)
    if call is None:
        return wrapped(*args, **kwargs)
    if isinstance(call, _Look):
        steps = _look(call, partial(wrapped, *args, **kwargs))
        return drive(steps, is_async)

    def send(edits: Json) -> Any:
        call.apply(edits)
        return wrapped(*args, **kwargs)

    return exchange(call, send)


async def _look(look: _Look, send: Callable[[], Any]) -> Any:
    response = await send() if look.is_async else send()
    if response.is_success and (stop := observe_fetch(look, response)) is not None:
        raise stop
    return response


# Indexed by whether the client is async.
_REQUEST = for_both(_request)
