"""A run for each request of an ASGI app."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any, Unpack

from opentelemetry.trace import INVALID_SPAN

from otel_budget._api.block import RunBlock, check_attributes
from otel_budget._calls.scope import LINK, Link, Scope, surroundings
from otel_budget._config import values
from otel_budget._config.limits import LIMIT_CHECKS, LimitOptions

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Attributes = Mapping[str, Any] | None


class BudgetMiddleware:
    """Gives each HTTP request and WebSocket connection its own run, which lasts until its body has been sent.

    `attributes` is a mapping, or a function (sync or async) from the ASGI scope to one.
    """

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        *,
        name: str = "request",
        attributes: Attributes | Callable[[Any], Attributes | Awaitable[Attributes]] = None,
        **limits: Unpack[LimitOptions],
    ) -> None:
        values.check_all(LIMIT_CHECKS, limits)
        self.app = app
        self._name = values.text("name", name)
        self._attributes = attributes if callable(attributes) else check_attributes(attributes)
        self._limits = limits

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            await self.app(scope, receive, send)
            return
        attributes: Any = self._attributes(scope) if callable(self._attributes) else self._attributes
        block = RunBlock(self._name, await attributes if inspect.isawaitable(attributes) else attributes, self._limits)
        token = LINK.set(_outside_earlier_requests())
        try:
            with block as run:
                await self._serve(run._scope, scope, receive, send)
        finally:
            LINK.reset(token)

    async def _serve(self, request: Scope, scope: Message, receive: Receive, send: Send) -> None:
        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                request.answered = True
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            request.answered = True


def _outside_earlier_requests() -> Link | None:
    """asyncio can start a connection's next request in the context of its last one, which may be another user's."""
    scope, span = surroundings()
    link = LINK.get()
    while scope is not None:
        if scope.answered:
            link = Link(scope.parent, INVALID_SPAN)
            link.stale_span = span if span.get_span_context().trace_id == scope.trace_id else None
        scope = scope.parent
    return link
