"""The queue of calls that wait for room in a budget."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque

from otel_budget._util.sync import running_loop

_FIRST_LOOKS_EVERY = 0.1  # for what nobody announces: a stream gone idle, or room made by another process
_OTHERS_LOOK_EVERY = 2.0  # in case the first waiter's event loop is stuck


class WaitQueue:
    """Only the first waiter is woken, and it wakes the next as it leaves, so a settle costs the same for any crowd.

    Takes no lock: each step is one atomic deque call.
    """

    __slots__ = ("__weakref__", "waiters")

    def __init__(self) -> None:
        self.waiters: deque[Waiter] = deque()

    def first(self) -> Waiter | None:
        try:
            return self.waiters[0]
        except IndexError:
            return None

    def wake(self) -> None:
        if (waiter := self.first()) is not None:
            waiter.wake()


class Waiter:
    """One call's place in a line."""

    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async
        self._loop = running_loop() if is_async else None
        self._event = asyncio.Event() if self._loop else threading.Event()
        self._line: WaitQueue | None = None

    async def wait_in(self, line: WaitQueue, most: float) -> None:
        """Return when it is worth deciding again."""
        if line is not self._line:
            self.leave()
            self._line = line
            line.waiters.append(self)
            if line.first() is self:
                return  # room may have appeared before there was anyone to wake
        seconds = min(most, _FIRST_LOOKS_EVERY if line.first() is self else _OTHERS_LOOK_EVERY)
        if isinstance(self._event, asyncio.Event):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._event.wait()
        elif self._is_async:
            import anyio  # the SDKs also run on trio, and bring this with them

            await anyio.sleep(min(seconds, _FIRST_LOOKS_EVERY))
        else:
            self._event.wait(seconds)
        self._event.clear()

    def wake(self) -> None:
        if self._loop is None:
            self._event.set()
        else:
            try:
                self._loop.call_soon_threadsafe(self._event.set)
            except RuntimeError:  # its loop was closed under it
                self.leave()

    def leave(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            was_first = line.first() is self
            line.waiters.remove(self)
            if was_first:
                line.wake()
