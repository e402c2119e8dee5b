"""When several hooked libraries carry one request, the first opens the call and the others report attempts to it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from otel_budget._adapters.http.client import HttpRequest
from otel_budget._adapters.http.sdk_call import SdkCall
from otel_budget._calls.call import Call, Phase
from otel_budget._util.context import reset

_ATTEMPT: ContextVar[object] = ContextVar("otel_budget_attempt", default=None)


class UpperLayer:
    """A hook that has opened a call, and whose client is now handing the request down to another."""

    call: Call
    sdk: SdkCall | None = None  # the SDK method that made the request
    _attempt: object = None  # stands for the attempt that a lower layer has in flight

    def has_admitted(self, native: object) -> bool:
        """Whether this object of the HTTP client's is the attempt that now holds, so that it can go as it is."""
        return False

    async def send_admitted(self, send: Any, native: object) -> Any:
        """Return `send(native)`, for a request that `has_admitted` has recognised."""
        raise NotImplementedError

    def is_sending(self, request: HttpRequest) -> bool:
        """Whether this is our request on its way down, and not another one made from a transport or a callback."""
        raise NotImplementedError

    async def send_below(self, request: HttpRequest) -> Any:
        """Send a request that `is_sending` has recognised, and return its response."""
        return await request.deliver(await request.send(None))

    def has_parallel_attempt(self) -> bool:
        """A call holds for one attempt at a time, so a copy that is sent beside it must be a call of its own."""
        return self._attempt is not None and self._attempt is not _ATTEMPT.get()

    async def send_attempt(self, send: Any, request: Any, is_async: bool, status: Callable[[Any], int]) -> Any:
        """Return `send(request)`, and tell the call whether that may have been billed."""
        enclosing, self._attempt = self._attempt, object()
        token = _ATTEMPT.set(self._attempt)
        try:
            response = await send(request) if is_async else send(request)
        except BaseException as error:
            self.call.attempt_failed(error)
            raise
        finally:
            self._attempt = enclosing
            reset(_ATTEMPT, token)
        self.call.attempt_answered(status(response))
        return response


SENDING: ContextVar[UpperLayer | None] = ContextVar("otel_budget_sending", default=None)


def upper_layer() -> UpperLayer | None:
    """The hook whose request is being sent right now, if any."""
    upper = SENDING.get()
    return upper if upper is not None and upper.call.phase in (Phase.SENT, Phase.LOST) else None
