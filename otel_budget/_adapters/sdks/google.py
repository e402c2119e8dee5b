"""The hook for google-genai. It sits below automatic function calling, so each request of that is a turn."""

from __future__ import annotations

import copy
import importlib
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from otel_budget._adapters.sdks.websockets import warn_when_opened
from otel_budget._calls import profiles
from otel_budget._calls.call import ACTIVE, Call
from otel_budget._calls.scope import watching
from otel_budget._calls.streams.items import ItemTap
from otel_budget._calls.streams.reader import read_document
from otel_budget._errors import ErrorAgent
from otel_budget._formats.api import Api
from otel_budget._formats.endpoint import Endpoint, endpoint_at
from otel_budget._formats.fields import Json, as_objects
from otel_budget._formats.gemini import CACHE_CREATION, GEMINI, GEMINI_EMBEDDINGS
from otel_budget._formats.jobs import IMAGEN, JOB
from otel_budget._util.faults import guard, report_fault
from otel_budget._util.patch import Args, for_both, patch
from otel_budget._util.sync import drive, driven

_MODEL_METHODS = {
    "generateContent": GEMINI,
    "streamGenerateContent": GEMINI,
    "embedContent": GEMINI_EMBEDDINGS,
    "batchEmbedContents": GEMINI_EMBEDDINGS,
    "predict": IMAGEN,
    "predictLongRunning": JOB,
}
_JOBS = {  # named so that no model's price can match
    "batchGenerateContent": "google:batch",
    "asyncBatchEmbedContent": "google:batch",
    "batchPredictionJobs": "google:batch",
    "tuningJobs": "google:tuning",
    "tunedModels": "google:tuning",
}
_VERTEX_TIER = "x-vertex-ai-llm-shared-request-type"


def install(module_name: str) -> None:
    client = importlib.import_module(f"{module_name}._api_client").BaseApiClient
    patch(client, "_build_request", _note_path)
    patch(client, "_request", _REQUEST[False])
    patch(client, "_async_request", _REQUEST[True])
    patch(client, "_request_once", _ATTEMPT[False])
    patch(client, "_async_request_once", _ATTEMPT[True])
    if hasattr(client, "_get_aiohttp_session"):
        patch(client, "_get_aiohttp_session", _notice_silent_retry)
    warn_when_opened(importlib.import_module(f"{module_name}.live").AsyncLive, "connect", "Gemini Live")
    if find_spec(sockets := f"{module_name}._interactions_websocket"):
        opener = importlib.import_module(sockets).InteractionWebSocketConnectionContext
        warn_when_opened(opener, "_open", "Gemini's live Interactions API")
    # Interactions is imported on first use and hooked then, which needs it to be where we watch for it.
    has_interactions = hasattr(sys.modules[module_name].Client, "interactions")
    if has_interactions and not any(find_spec(f"{module_name}.{name}") for name in ("_gaos", "_interactions")):
        raise AttributeError("its Interactions client is not where it used to be")


class GoogleCall(Call):
    reply_type: str  # the SDK's class for a reply, as module:name

    async def run(self, send: Callable[[Json], Any], raw: bool = False) -> Any:
        try:
            return await super().run(send, raw)
        except ErrorAgent as stop:
            if stop is self.stop:  # the SDK has not yet made its own object of the reply
                stop.response = self.document = _typed(self.document, self.reply_type)
            raise


class _Exchange(GoogleCall):
    reply_type = "google.genai.types:GenerateContentResponse"
    request_in_use: Any = None
    sessions = 0  # how often this attempt has asked for an aiohttp session
    _tried = False
    _failure: BaseException | None = None

    def __init__(self, api: Api, model: str, client: Any, request: Any, stream: bool, is_async: bool) -> None:
        self.client, self.request, self.model = client, request, model
        body = {"model": model, **request.data, "stream": stream}
        if api is IMAGEN and any("content" in item for item in as_objects(body.get("instances"))):
            api = GEMINI_EMBEDDINGS
        if api is not CACHE_CREATION:
            body["model"] = model
        for name, tier in request.headers.items() if client.vertexai else ():
            if name.lower() == _VERTEX_TIER:
                body["serviceTier"] = tier
        super().__init__(api, endpoint_of(request.url, bool(client.vertexai)), body, is_async)
        if self.scope.policy.fallback and (api is not GEMINI or f"/{model}:" not in request.url):
            self.admission.editable = False  # the model is not in a place where we can change it
        cache = self.asked.continues
        if cache is not None and cache not in profiles.reply_tokens:
            self.reply.conversation = cache  # made elsewhere, so this reply is what tells its size

    def edited(self, edits: Json) -> Any:
        if not edits:
            return self.request
        request = copy.copy(self.request)
        request.data = request.data | {name: value for name, value in edits.items() if name != "model"}
        request.url = request.url.replace(f"/{self.model}:", f"/{edits.get('model', self.model)}:")
        return request

    async def attempt(self, send: Callable[[Any], Any]) -> Any:
        """One try of the SDK's retry loop."""
        if self._tried:
            failure, self._failure = self._failure, None
            if await self.before_retry(failure):
                self.request_in_use = self.edited(self.edits.current())
            self.sending()
        self._tried, self.sessions = True, 0
        try:
            return await send(self.request_in_use) if self.is_async else send(self.request_in_use)
        except Exception as error:
            self._failure = error
            raise

    def observe(self, response: Any) -> None:
        with guard("reading a reply"):
            if not self.asked.stream:
                read_document(self, response.response_stream[0])
                return
            # The twin does the reading, so that nothing refers back to a response that the caller has dropped.
            tap, twin = ItemTap(self, response), copy.copy(response)
            if self.is_async:
                response.async_segments = lambda: tap.relay_async(twin.async_segments())
            else:
                response.segments = lambda: tap.relay(twin.segments())


def endpoint_of(url: str, vertex: bool) -> Endpoint:
    return endpoint_at("/".join(url.split("/", 3)[:3]), "gcp.vertex_ai" if vertex else "gcp.gemini")


@lru_cache(maxsize=256)
def _route(path: str) -> tuple[Api, str] | None:
    resource, _, method = path.partition("?")[0].rpartition(":")
    last = method.rpartition("/")[2]
    if last in _JOBS:
        return JOB, _JOBS[last]
    if last == "cachedContents":
        return CACHE_CREATION, ""
    if method not in _MODEL_METHODS:
        return None
    return _MODEL_METHODS[method], resource.rpartition("/")[2]


def _note_path(wrapped: Any, _client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Behind a gateway, the URL may not have the path in it."""
    request = wrapped(*args, **kwargs)
    request.otel_budget_path = args[1] if len(args) > 1 else kwargs.get("path")
    return request


def _open(client: Any, request: Any, stream: bool, is_async: bool) -> _Exchange | None:
    try:
        if not watching() or request.method.lower() != "post" or type(request.data) is not dict:
            return None
        route = _route(getattr(request, "otel_budget_path", None) or request.url)
        return None if route is None else _Exchange(*route, client, request, stream, is_async)
    except Exception as fault:
        report_fault("reading a request", fault)
        return None


def _request(is_async: bool, wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    others = dict(kwargs)
    request = args[0] if args else others.pop("http_request", None)
    call = _open(client, request, bool(kwargs.get("stream")), is_async)
    if call is None:
        return wrapped(*args, **kwargs)

    async def send(edits: Json) -> Any:
        call.request_in_use = call.edited(edits)
        response = wrapped(call.request_in_use, *args[1:], **others)
        response = await response if is_async else response
        call.observe(response)
        return response

    return drive(call.run(driven(send, is_async)), is_async)


def _typed(document: Any, reply_type: str) -> Any:
    with suppress(ValueError, TypeError, AttributeError, ImportError):
        kind = pkgutil.resolve_name(reply_type)
        if hasattr(kind, "_from_response"):  # drops the fields that it does not know
            return kind._from_response(response=document, kwargs={})
        return kind.model_validate(document)
    return document


def _active(client: Any) -> _Exchange | None:
    call = ACTIVE.get()
    return call if isinstance(call, _Exchange) and call.client is client and not call.answered else None


def _attempt(is_async: bool, wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    call = _active(client)
    if call is None or not args:
        return wrapped(*args, **kwargs)
    steps = call.attempt(lambda request: wrapped(request, *args[1:], **kwargs))
    return drive(steps, is_async)


async def _notice_silent_retry(wrapped: Any, client: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """After a lost connection the SDK asks for a session again, and sends the same bytes, which we cannot edit."""
    if (call := _active(client)) is not None:
        call.sessions += 1
        if call.sessions > 1:
            call.admission.editable = False
            await call.before_retry(sys.exception())
            call.sending()
    return await wrapped(*args, **kwargs)


_REQUEST = for_both(_request)
_ATTEMPT = for_both(_attempt)
