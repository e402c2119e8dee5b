"""The hook for mistralai, whose Azure and Google Cloud clients each have a copy of the base class."""

from __future__ import annotations

import importlib
import re
import sys
from typing import Any

from otel_budget._adapters.sdks.exchange import exchange_request
from otel_budget._adapters.sdks.sessions import warn_of_sessions
from otel_budget._calls.call import ACTIVE
from otel_budget._calls.scope import watching
from otel_budget._errors import ErrorAgent
from otel_budget._formats.api import Api
from otel_budget._formats.chat import CHAT
from otel_budget._formats.routes import route
from otel_budget._formats.unpriced import Unpriced
from otel_budget._util.patch import for_both, patch
from otel_budget._util.sync import driven

_OWN_ROUTES: dict[re.Pattern[str], Api] = {
    re.compile(r"(raw|streamRaw)Predict$"): CHAT,
    re.compile(r"/v1/conversations(/[^/]+(/restart)?)?$"): Unpriced("hosted-agent"),
    re.compile(r"/v1/libraries/[^/]+/documents(/[^/]+/reprocess)?$"): Unpriced("document-indexing", turns=0),
}


def install(module_name: str) -> None:
    package = module_name.removesuffix(".basesdk")
    base, retries = importlib.import_module(module_name).BaseSDK, importlib.import_module(f"{package}.utils.retries")
    patch(base, "do_request", _REQUEST[False])
    patch(base, "do_request_async", _REQUEST[True])
    patch(retries, "retry_with_backoff", _RETRY[False])
    patch(retries, "retry_with_backoff_async", _RETRY[True])
    warn_of_sessions("mistralai")


def _route(method: str, path: str) -> Api | None:
    own = (api for pattern, api in _OWN_ROUTES.items() if method == "POST" and pattern.search(path))
    return route(method, path) or next(own, None)


def _request(is_async: bool, wrapped: Any, _client: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request = kwargs.get("request")
    api = _route(request.method, request.url.path) if request is not None and watching() else None
    if api is None:
        return wrapped(*args, **kwargs)
    return exchange_request(
        api, "mistral_ai", request, lambda sent: wrapped(*args, **kwargs | {"request": sent}), is_async
    )


def _retry(is_async: bool, wrapped: Any, _module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With a `retry_config` it can try again after a timeout, which may have been billed."""
    call, failures = ACTIVE.get(), list[Exception]()
    if call is None or call.answered:
        return wrapped(*args, **kwargs)

    async def attempt() -> Any:
        if failures:
            call.admission.editable = False  # the request is already built
            try:
                await call.before_retry(failures.pop())
            except ErrorAgent as stop:
                raise sys.modules[wrapped.__module__].PermanentError(stop) from None
            call.sending()
        try:
            return await args[0]() if is_async else args[0]()
        except Exception as error:
            failures.append(error)
            raise

    return wrapped(driven(attempt, is_async), *args[1:], **kwargs)


_REQUEST = for_both(_request)
_RETRY = for_both(_retry)
