"""The hook for SDKs that share openai's base client: openai, anthropic and their kin."""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from opentelemetry.trace import INVALID_SPAN, NonRecordingSpan

from otel_budget._adapters.sdks.exchange import exchange, vendor_endpoint
from otel_budget._adapters.sdks.http import observe
from otel_budget._adapters.sdks.results import process_watching
from otel_budget._adapters.sdks.sessions import warn_of_sessions
from otel_budget._calls.call import ACTIVE, Call
from otel_budget._calls.deferred.batches import Submission
from otel_budget._calls.deferred.jobs import Deferred
from otel_budget._calls.scope import watching
from otel_budget._calls.state import state
from otel_budget._calls.streams.sse import EventTap
from otel_budget._formats.api import Api
from otel_budget._formats.audio import SPEECH, TRANSCRIPTION, with_length
from otel_budget._formats.batches import BATCHES
from otel_budget._formats.endpoint import Endpoint
from otel_budget._formats.fields import Json
from otel_budget._formats.responses import RESPONSES
from otel_budget._formats.routes import route
from otel_budget._util.faults import guard, report_fault
from otel_budget._util.patch import Args, Wrapper, for_both, patch
from otel_budget._util.sync import drive, driven, run_sync

_PLAIN_CLIENTS = "OpenAI", "AsyncOpenAI"
_endpoints: dict[int, tuple[object, Endpoint]] = {}


def install(sdk: str) -> None:
    module = importlib.import_module(f"{sdk}._base_client")
    for client, is_async in ((module.SyncAPIClient, False), (module.AsyncAPIClient, True)):
        if hasattr(client, "_attempt_request") and hasattr(client, "_copy_and_prepare") and hasattr(client, "_request"):
            # Newer anthropic makes the body plain JSON inside `request`, and its middleware may send several.
            patch(client, "_request", _REQUEST[is_async])
            patch(client, "_attempt_request", _ATTEMPT[is_async])
            patch(client, "_copy_and_prepare", _silence_own_span)
        else:
            patch(client, "request", _REQUEST[is_async])
        patch(client, "_process_response", _RESPONSE[is_async])
        patch(client, "_sleep_for_retry", _RETRY[is_async])
    warn_of_sessions(sdk)


def _endpoint(client: Any, path: str) -> Endpoint:
    # openai's property is slow, and only in subclasses does it read anything but this field.
    url = (type(client).__name__ in _PLAIN_CLIENTS and getattr(client, "_configured_base_url", None)) or client.base_url
    known = _endpoints.get(id(url))  # turning a URL object into text is slow
    if known is None or "://" in path:
        provider = "azure.ai.openai" if hasattr(client, "_azure_deployment") else _sdk_of(client)
        if "://" in path:
            return vendor_endpoint(path, provider)
        if len(_endpoints) > 1000:
            _endpoints.clear()
        known = _endpoints[id(url)] = url, vendor_endpoint(str(url), provider)
    return known[1]


def _sdk_of(client: Any) -> str:
    base = next(kind for kind in type(client).__mro__ if kind.__name__ == "BaseClient")
    return base.__module__.partition(".")[0]


def _body(options: Any) -> Json:
    """As it will be sent: `extra_body` wins."""
    body, extra = options.json_data, options.extra_json
    if extra is None and type(body) is dict:
        return body
    raw = body if isinstance(body, bytes) else getattr(options, "content", None)
    if isinstance(raw, bytes) and raw.lstrip().startswith(b"{"):
        body = json.loads(raw)
    merged = {**(body if isinstance(body, Mapping) else {}), **(extra or {})}
    return {key: value for key, value in merged.items() if type(value).__name__ not in ("Omit", "NotGiven")}


def _edited(options: Any, body: Json) -> dict[str, Any]:
    return {"json_data": body, "extra_json": None} | ({"content": None} if hasattr(options, "content") else {})


class _Exchange(Call):
    """A call, with what the deeper hooks need of it."""

    response: Any = None

    def __init__(self, api: Api, client: Any, options: Any, is_async: bool) -> None:
        self.body = _body(options)
        editable = not options.files and bool(self.body)
        if not editable and api is TRANSCRIPTION:
            self.body = with_length(self.body, dict(options.files or ()).get("file"))
        super().__init__(api, _endpoint(client, options.url), self.body, is_async, editable=editable)
        self.client, self.options = client, options

    def options_with(self, edits: Json) -> Any:
        return self.options.model_copy(update=_edited(self.options, self.body | edits)) if edits else self.options

    def finish(self, error: BaseException | None = None) -> None:
        if self.response is not None:
            del self.response.json
            self.response = None
        super().finish(error)


class _Background(_Exchange, Deferred):
    def finish(self, error: BaseException | None = None) -> None:
        self.body, self.options = {}, None  # the work may run for a day
        super().finish(error)


class _Batch(_Background, Submission):
    pass


def _open(client: Any, options: Any, is_async: bool) -> _Exchange | None:
    try:
        api = route(options.method, options.url) if watching() else None
        if api is RESPONSES and _body(options).get("background"):
            return _Background(RESPONSES, client, options, is_async)
        return None if api is None else (_Batch if api is BATCHES else _Exchange)(api, client, options, is_async)
    except Exception as fault:
        report_fault("reading a request", fault)
        return None


def _request(is_async: bool, wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    options = args[1] if len(args) > 1 else kwargs.get("options")
    call = None if getattr(client, "_middleware", None) else _open(client, options, is_async)
    if call is None:
        return wrapped(*args, **kwargs)

    def send(edits: Json) -> Any:
        if not edits:
            return wrapped(*args, **kwargs)
        if len(args) > 1:
            return wrapped(args[0], call.options_with(edits), *args[2:], **kwargs)
        return wrapped(*args, **{**kwargs, "options": call.options_with(edits)})

    return call.run(send) if is_async else run_sync(call.run(send))


def _attempt(is_async: bool, wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """With middleware, each request that it sends is a call of its own."""
    call = _open(client, args[0], is_async) if client._middleware and args else None
    if call is None:
        return wrapped(*args, **_with_trace_headers(client, kwargs))
    if kwargs.get("retries_taken"):
        call.turns = 0
    return exchange(
        call, lambda edits: wrapped(call.options_with(edits), *args[1:], **_with_trace_headers(client, kwargs))
    )


def _with_trace_headers(client: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """anthropic sends the trace context of its own span. Where ours takes that one's place, it sends ours."""
    with guard("passing on the trace context"):
        call = _active(client)
        if call is None or call.span is INVALID_SPAN or kwargs.get("call", False) is not None:
            return kwargs
        if client._tracer is not None and client._open_telemetry["propagation"]:
            span = NonRecordingSpan(call.span.get_span_context())  # which the SDK cannot write on
            return {**kwargs, "call": sys.modules["anthropic._base_client"].APICall(span, 0)}
    return kwargs


def _active(client: Any) -> _Exchange | None:
    call = ACTIVE.get()
    return call if isinstance(call, _Exchange) and call.client is client and not call.answered else None


def _process_response(is_async: bool, wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    call, response = _active(client), kwargs.get("response")
    if call is not None and response is not None:
        if call.api is SPEECH and call.asked.stream and response.is_closed:
            list(EventTap(call, response).relay([response.content]))  # the SDK took its events for a file
        else:
            observe(call, response)
        if call.document is not None and "json" not in vars(response):
            document, call.response = call.document, response
            response.json = lambda: document  # lent to the SDK, which would parse the body again
    elif response is not None and watching():
        process, endpoint = partial(wrapped, *args, **kwargs), partial(_endpoint, client, "")
        steps = process_watching(process, response, kwargs.get("options"), endpoint, is_async)
        return drive(steps, is_async)
    return wrapped(*args, **kwargs)


async def _retry(is_async: bool, wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    call = _active(client)
    # The SDKs sleep inside the `except` block of a transport error. After an error status they pass the response.
    error = sys.exception() if kwargs.get("response") is None else None
    if call is not None and await call.before_retry(error):
        options = kwargs["options"]
        for field, value in _edited(options, call.body | call.edits.current()).items():
            if call.admission.editable:
                setattr(options, field, value)
    result = wrapped(*args, **kwargs)
    result = await result if is_async else result
    if call is not None:
        call.sending()
    return result


def _silence_own_span(wrapped: Any, _client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """anthropic traces its own calls, and one request gets one span."""
    options = args[0] if args else None
    if getattr(options, "span_name", None) and watching() and state.settings.call_spans:
        assert options is not None
        if route(options.method, options.url) is not None:
            options.span_name = None
    return wrapped(*args, **kwargs)


_REQUEST = for_both(_request)
_ATTEMPT = for_both(_attempt)
_RESPONSE = for_both(_process_response)
_RETRY: tuple[Wrapper, ...] = driven(partial(_retry, False), False), partial(_retry, True)
