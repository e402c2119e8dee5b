"""The hook for litellm. It sits where each request is posted, below caches, retries, fallbacks and the Router.

Requests that litellm sends through the openai SDK do not come this way, and are that hook's.
"""

from __future__ import annotations

import importlib
import re
import sys
from typing import Any

import wrapt

from otel_budget._adapters.sdks.exchange import exchange, vendor_endpoint
from otel_budget._adapters.sdks.litellm_passthrough import expect
from otel_budget._adapters.sdks.litellm_wire import Post, Work, open_post, remember_signer, work_for
from otel_budget._adapters.sdks.results import watch_results
from otel_budget._adapters.sdks.websockets import warn_if_limited, warn_when_opened
from otel_budget._adapters.unwrap import stop_behind
from otel_budget._calls.call import Call
from otel_budget._calls.scope import watching
from otel_budget._calls.streams.reader import read_document
from otel_budget._calls.streams.sse import EventTap
from otel_budget._errors import ErrorAgent
from otel_budget._formats.fields import Json
from otel_budget._formats.mistral import OCR
from otel_budget._util.faults import guard, report_fault
from otel_budget._util.patch import Args, for_both, patch
from otel_budget._util.recent import Recent
from otel_budget._util.sync import drive, driven

_POSITIONAL = ("url", "data", "json", "params", "headers")
# Other providers' batches are counted as unpriced when they are submitted, so their results are left alone.
_RESULTS = re.compile(r"(?P<responses>.*/responses)/[^/]+(?:/cancel)?|(?P<claude>.*/messages/batches)/[^/]+/results")
_UNANNOUNCED = Work()
_announced: Recent[str, Work] = Recent(2_000)  # by URL, since not every provider passes its logger on to `post`


def install(module_name: str) -> None:
    def module(name: str) -> Any:
        return importlib.import_module(f"{module_name}.{name}")

    handlers = module("llms.custom_httpx.http_handler")
    for handler, is_async in ((handlers.HTTPHandler, False), (handlers.AsyncHTTPHandler, True)):
        patch(handler, "post", _POST[is_async])
        patch(handler, "get", _GET[is_async])
    patch(module("llms.custom_httpx.aiohttp_handler").BaseLLMAIOHTTPHandler, "_make_common_async_call", _aiohttp_post)
    logger = module("litellm_core_utils.litellm_logging").Logging
    patch(logger, "pre_call", _announce)
    patch(logger, "update_environment_variables", _warn_of_realtime)
    # Only the relay to a provider's own socket. For other providers litellm posts each turn, which is counted.
    relay = getattr(module("responses.streaming_iterator"), "ResponsesWebSocketStreaming", None)
    warn_when_opened(relay, "bidirectional_forward", "litellm's live Responses API")
    patch(module("llms.custom_httpx.llm_http_handler").BaseLLMHTTPHandler, "_handle_error", _keep_our_error)
    mapper = module("litellm_core_utils.exception_mapping_utils").exception_type
    for name, user in list(sys.modules.items()):  # each has imported it by name
        if name.partition(".")[0] == module_name:
            for alias in [alias for alias, value in vars(user).items() if value is mapper]:
                patch(user, alias, _keep_our_error)
    if f"{module_name}.rust_bridge.runtime" in sys.modules:
        patch(module("rust_bridge.host.http_transport"), "sends_through_python", _send_through_python)
        patch(module("rust_bridge.runtime"), "run", _NATIVE[False])
        patch(module("rust_bridge.runtime"), "arun", _NATIVE[True])
    wrapt.register_post_import_hook(lambda auth: patch(auth.SigV4Auth, "add_auth", _sign), "botocore.auth")


def _work_of(logger: Any) -> Work:
    details = logger.model_call_details
    call_type = getattr(logger.call_type, "value", logger.call_type)
    return work_for(str(call_type), details.get("custom_llm_provider"), details.get("model"))


def _announce(wrapped: Any, logger: Any, args: Args, kwargs: Json) -> Any:
    result = wrapped(*args, **kwargs)
    with guard("reading a request"):
        if watching() and (url := (kwargs.get("additional_args") or {}).get("api_base")):
            note = expect if "llm_passthrough_route" in str(logger.call_type) else _announced.put
            note(str(url).partition("?")[0], _work_of(logger))
    return result


def _warn_of_realtime(wrapped: Any, logger: Any, args: Args, kwargs: Json) -> Any:
    """Every way to start a session passes here, whichever provider's handler then connects."""
    if (provider := kwargs.get("custom_llm_provider")) and "realtime" in str(getattr(logger, "call_type", "")):
        warn_if_limited(f"litellm's Realtime API for {provider}")
    return wrapped(*args, **kwargs)


def _open(given: Json, is_async: bool) -> Post | None:
    try:
        if not watching():
            return None
        logger, url = given.get("logging_obj"), str(given["url"]).partition("?")[0]
        return open_post(_announced.get(url, _UNANNOUNCED) if logger is None else _work_of(logger), given, is_async)
    except Exception as fault:
        report_fault("reading a request", fault)
        return None


def _post(is_async: bool, wrapped: Any, handler: Any, args: Args, kwargs: Json) -> Any:
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    call = _open(given, is_async)
    if call is None:  # it may cancel a background response
        return _free_request(is_async, wrapped, handler, args, kwargs)
    status_error = sys.modules["httpx"].HTTPStatusError
    failures: list[Exception] = []

    async def send(edits: Json) -> Any:
        try:
            response = wrapped(**call.edited(given, edits))
            response = await response if is_async else response
        except status_error as error:
            failures.append(error)
            return error.response
        call.reply_headers = response.headers
        return response

    async def steps() -> Any:
        response = await exchange(call, send) if is_async else exchange(call, driven(send, False))
        if not response.is_success:
            raise failures.pop()
        return response

    return drive(steps(), is_async)


def _free_request(is_async: bool, wrapped: Any, _handler: Any, args: Args, kwargs: Json) -> Any:
    """It is never refused, but may show the usage of work that was submitted earlier."""
    url = str(args[0] if args else kwargs.get("url")).partition("?")[0]
    if not watching() or (found := _RESULTS.fullmatch(url)) is None:
        return wrapped(*args, **kwargs)

    async def steps() -> Any:
        response = await wrapped(*args, **kwargs) if is_async else wrapped(*args, **kwargs)
        if (stop := _read_results(found, response, is_async)) is not None:
            raise stop
        return response

    return drive(steps(), is_async)


def _read_results(url: re.Match[str], response: Any, is_async: bool) -> ErrorAgent | None:
    with guard("looking for batches and their results"):
        if response.is_success:
            base = url["responses"] or url["claude"]
            work = _announced.get(url[0]) or _announced.get(base, _UNANNOUNCED)  # a poll is announced without its id
            provider = "anthropic" if url["claude"] else work.provider
            return watch_results(response, lambda: vendor_endpoint(base, provider), is_async)
    return None


async def _aiohttp_post(wrapped: Any, _handler: Any, args: Args, kwargs: Json) -> Any:
    """`aiohttp_openai/` models have a transport of their own."""
    call = _open({"url": kwargs.get("api_base"), "json": kwargs.get("data")}, is_async=True)
    if call is None:
        return await wrapped(*args, **kwargs)

    async def send(edits: Json) -> Any:
        response = await wrapped(*args, **kwargs | ({"data": kwargs["data"] | edits} if edits else {}))
        call.answered = True
        if kwargs.get("stream"):
            response.content = _TappedBody(response.content, EventTap(call, response))
        else:
            read_document(call, await response.read())
        return response

    return await call.run(send)


class _TappedBody:
    def __init__(self, body: Any, tap: EventTap) -> None:
        self._body, self._tap = body, tap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._body, name)

    def iter_any(self) -> Any:
        return self._tap.relay_async(self._body.iter_any())


def _send_through_python(wrapped: Any, _owner: Any, args: Args, kwargs: Json) -> Any:
    """litellm's native Messages route then posts through its HTTP handler, as it does for a caller's own client."""
    return watching() or wrapped(*args, **kwargs)


def _native(is_async: bool, wrapped: Any, _owner: Any, args: Args, kwargs: Json) -> Any:
    """OCR and Bedrock's transcription never leave native code."""
    call = None
    with guard("reading a request"):
        route, provider = args[0].route.value, args[0].provider
        if route in ("ocr", "transcription") and watching():
            work = work_for(route, provider, args[0].model)
            api = OCR if (route, provider) == ("ocr", "mistral") else work.fallback
            assert api is not None
            call = Call(api, vendor_endpoint("", work.provider), {"model": work.model}, is_async, editable=False)
    if call is None:
        return wrapped(*args, **kwargs)

    async def send(_edits: Json) -> Any:
        result = await wrapped(*args, **kwargs) if is_async else wrapped(*args, **kwargs)
        call.read({"usage_info": dict(getattr(result, "usage_info", None) or ())})
        return result

    return drive(call.run(driven(send, is_async)), is_async)


def _keep_our_error(wrapped: Any, _owner: Any, args: Args, kwargs: Json) -> Any:
    """litellm would report a stop as the provider's failure, which is retried and cools the deployment down."""
    stop = stop_behind(next((value for value in (*args, *kwargs.values()) if isinstance(value, Exception)), None))
    catcher = stop and stop.__traceback__ and stop.__traceback__.tb_frame.f_globals.get("__package__")
    if stop is None or str(catcher).partition(".")[0] != "litellm":  # else the app is handling an earlier one
        return wrapped(*args, **kwargs)
    vars(stop)["status_code"] = 400  # the request's fault
    raise stop


def _sign(wrapped: Any, signer: Any, args: Args, kwargs: Json) -> Any:
    result = wrapped(*args, **kwargs)
    if args and signer._service_name.startswith(("bedrock", "sagemaker")):
        remember_signer(signer, args[0])
    return result


# Each is indexed by whether the call is async.
_POST = for_both(_post)
_GET = for_both(_free_request)
_NATIVE = for_both(_native)
