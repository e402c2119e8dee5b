"""Reads a dropped stream to its end, for a host that goes on generating and billing whether or not anyone listens."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from otel_budget._calls.streams.reader import StreamReader
from otel_budget._util.sync import run_sync

_tasks: set[asyncio.Task[None]] = set()


def in_background(steps: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop | None) -> bool:
    """Run a coroutine on that event loop, or else in a thread. Returns False if the loop or the process is ending."""

    def start_task() -> None:
        _tasks.add(task := asyncio.create_task(steps))
        task.add_done_callback(_tasks.discard)

    try:
        if loop is None:
            threading.Thread(target=run_sync, args=(steps,), name="otel-budget-stream", daemon=True).start()
        else:
            loop.call_soon_threadsafe(start_task)
    except RuntimeError:
        steps.close()
        return False
    return True


async def read_to_end(reader: StreamReader, source: Any, release: Callable[[], Any], is_async: bool) -> None:
    """Give the reader the rest of the stream. If that fails, the call has no usage and is charged its hold."""
    try:
        while (item := await anext(source, None) if is_async else next(source, None)) is not None:
            deque(reader.feed(item), maxlen=0)
        deque(reader.finish(), maxlen=0)
    except Exception:  # nobody is left to tell
        pass
    finally:
        reader.end()
        if inspect.isawaitable(released := release()):
            await released
