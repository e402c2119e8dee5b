"""The adapter for SDKs that share openai's base client: openai, anthropic and their kin."""

from __future__ import annotations

import importlib
import sys
from functools import lru_cache
from typing import Any

from opentelemetry.trace import INVALID_SPAN, NonRecordingSpan

from otel_budget._adapters.http.sdk_call import Hint, SdkCall, inside_sdk
from otel_budget._calls.call import Call
from otel_budget._calls.scope import watching
from otel_budget._calls.state import state
from otel_budget._formats.routes import api_for
from otel_budget._util.faults import guard
from otel_budget._util.patch import Args, for_both, patch
from otel_budget._util.sync import run_sync

_CONVERSATION_ID = "gen_ai.conversation.id"


def install(sdk: str) -> None:
    module = importlib.import_module(f"{sdk}._base_client")
    patch(module.SyncAPIClient, "request", _REQUEST[False])
    patch(module.AsyncAPIClient, "request", _REQUEST[True])
    patch(module.BaseClient, "_build_request", _note_body)


@lru_cache(maxsize=64)
def _hint(client_type: type) -> Hint:
    names = [kind.__name__ for kind in client_type.__mro__]
    if "BaseAzureClient" in names:
        return Hint("azure.ai.openai")
    package = client_type.__mro__[names.index("BaseClient")].__module__.partition(".")[0]
    return Hint("gcp.gemini" if package == "google" else package)


def _request(is_async: bool, wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if not watching():
        return wrapped(*args, **kwargs)
    call = SdkCall(_hint(client.__class__))
    call.lends_reply = True
    if getattr(client, "_tracer", None) is not None:
        with guard("taking the place of the SDK's span"):
            args = _replace_own_span(call, client, args)
    steps = call.run(wrapped, args, kwargs, is_async)
    return steps if is_async else run_sync(steps)


def _note_body(wrapped: Any, _client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """The SDK has the body as Python objects, so a long prompt need not be parsed again."""
    request = wrapped(*args, **kwargs)
    if args and (call := inside_sdk()) is not None:
        body = getattr(args[0], "json_data", None)
        is_all = type(body) is dict and not (getattr(args[0], "extra_json", 1) or getattr(args[0], "files", 1))
        call.parsed = (request, body) if is_all and body and "model" in body else None
    return request


def _replace_own_span(call: SdkCall, client: Any, args: Args) -> Args:
    """anthropic traces its own calls, and one request gets one span. Ours takes over what that one would carry."""
    options = args[1]
    if not (state.settings.call_spans and options.span_name and options.method == "post" and api_for(options.url)):
        return args
    settings = client.open_telemetry
    if conversation := settings.get("conversation_id"):
        call.attributes = {_CONVERSATION_ID: conversation}
    if settings["propagation"]:
        call.on_send = _pass_on_trace_context
    return args[0], options.model_copy(update={"span_name": None}), *args[2:]


def _pass_on_trace_context(call: Call, request: Any) -> None:
    with guard("passing on the trace context"):
        if call.span.span is not INVALID_SPAN:
            span = NonRecordingSpan(call.span.span.get_span_context())  # which the SDK cannot write on
            sys.modules["anthropic._base_client"].inject_trace_headers(span, request.headers)


_REQUEST = for_both(_request)
