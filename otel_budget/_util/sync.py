"""Logic is written once, as coroutines. For a sync caller they never suspend, so they run without a loop."""

from __future__ import annotations

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


def run_sync(steps: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, and return its result."""
    [result] = _yield_result(steps)  # quicker than to catch the StopIteration of `steps.send(None)`
    return result


@types.coroutine
def _yield_result(steps: Coroutine[Any, Any, T]) -> Generator[T, None, None]:
    yield (yield from steps)


running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop


def current_worker() -> int:
    """Identifies the running task, or else the thread, which is a greenlet once gevent or eventlet has patched it."""
    loop = running_loop()
    return threading.get_ident() if loop is None else id(asyncio.current_task(loop))


def drive(steps: Coroutine[Any, Any, Any], is_async: bool) -> Any:
    """What a hook returns: the coroutine for an async caller, and its result for a sync one."""
    return steps if is_async else run_sync(steps)


def driven(function: Callable[..., Coroutine[Any, Any, Any]], is_async: bool) -> Callable[..., Any]:
    """The function as an SDK of that kind would call it."""
    return function if is_async else lambda *args: run_sync(function(*args))
