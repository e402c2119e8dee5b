"""Runs the proxy on a socket."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from otel_budget._prices import catalog
from otel_budget._proxy.relay import ProxyHandler
from otel_budget._proxy.request import open_session

BACKLOG = 1024
_LONGEST_HEADER = 64 * 1024  # some tokens and baggage are longer than aiohttp's default allows
_SILENT = logging.Logger("otel_budget.proxy", logging.CRITICAL + 1)  # aiohttp quotes bad requests, keys and all


def serve(listener: socket.socket, until: Callable[[], Awaitable[object]], grace: float, **relay_options: Any) -> None:
    """Serve until `until()` returns. Calls in flight then get `grace` seconds, and the rest are dropped and settled."""
    catalog.snapshot()  # slow, so better now than in the first call
    asyncio.run(_serve(listener, until, grace, relay_options))


async def _serve(
    listener: socket.socket, until: Callable[[], Awaitable[object]], grace: float, relay_options: dict[str, Any]
) -> None:
    async with open_session() as session:
        server = web.Server(
            ProxyHandler(session, **relay_options).handle,
            handler_cancellation=True,  # a caller that leaves the queue is not sent
            access_log=None,
            logger=_SILENT,
            max_field_size=_LONGEST_HEADER,
        )
        runner = web.ServerRunner(server, shutdown_timeout=grace / 2)  # it waits this long twice
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
            await until()
        finally:
            await runner.cleanup()
