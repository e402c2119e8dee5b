"""Calls the app's `on_charge` and `on_threshold` functions, which cannot change what happens to a call."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from otel_budget._util.faults import log
from otel_budget._util.sync import running_loop

_GRACE_SECONDS = 5.0

_running: set[asyncio.Task[object]] = set()


def notify(
    setting: str, function: Callable[[Any], object], news: object, loop: asyncio.AbstractEventLoop | None = None
) -> None:
    """Call one of the app's functions, and log what it raises.

    A coroutine runs on the call's own event loop, to which the app's async clients belong.
    """
    try:
        result = function(news)
        if not inspect.iscoroutine(result):
            return
        if running_loop() is not None:
            _start(setting, result)
        elif loop is not None and loop.is_running():
            loop.call_soon_threadsafe(_start, setting, result)
        else:
            asyncio.run(result)
    except Exception:
        log.exception("%s failed", setting)


class _CallbackTask(asyncio.Task[object]):
    """A task that gets time to finish when `asyncio.run()` ends. Otherwise a program's last charge would be lost."""

    def cancel(self, msg: object = None) -> bool:
        if self.done() or self.get_loop().is_running():
            return super().cancel(msg)
        self.get_loop().call_later(_GRACE_SECONDS, super().cancel, msg)
        return True


def _start(setting: str, callback: Coroutine[Any, Any, object]) -> None:
    if getattr(running_loop(), "_asyncgens_shutdown_called", False):
        # A store has answered in the last steps of `asyncio.run()`, which would close the loop on a new task.
        thread = threading.Thread(target=notify, args=(setting, lambda _: callback, None), daemon=True)
        thread.start()
        thread.join(_GRACE_SECONDS)
        return
    _running.add(task := _CallbackTask(callback))
    task.add_done_callback(partial(_ended, setting))


def _ended(setting: str, task: asyncio.Task[object]) -> None:
    _running.discard(task)
    if task.cancelled():
        log.error("%s was cancelled before it had finished", setting)
    elif (error := task.exception()) is not None:
        log.error("%s failed", setting, exc_info=error)
