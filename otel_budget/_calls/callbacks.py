"""Calls a function of the app's that only wants to be told of something."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from otel_budget._util.faults import log
from otel_budget._util.sync import running_loop

_running: set[Future[None]] = set()


def notify(
    setting: str, function: Callable[[Any], object], news: object, loop: asyncio.AbstractEventLoop | None = None
) -> None:
    """Its errors are logged. A coroutine runs on the call's own event loop, to which the app's async clients belong."""
    try:
        result = function(news)
        if inspect.iscoroutine(result):
            loop = running_loop() or loop
            if loop is not None and loop.is_running():
                _running.add(future := asyncio.run_coroutine_threadsafe(_logging_errors(setting, result), loop))
                future.add_done_callback(_running.discard)
            else:
                asyncio.run(result)
    except Exception:
        log.exception("%s failed", setting)


async def _logging_errors(setting: str, callback: Awaitable[object]) -> None:
    try:
        await callback
    except Exception:
        log.exception("%s failed", setting)
