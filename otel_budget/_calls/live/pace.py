"""Holds a live session's input back, where sending it at once could start a response that nothing is held for."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from otel_budget._calls.state import state

_POLL_SECONDS = 0.01
# The most that audio goes out at, as a multiple of real time. A microphone never reaches either.
_SPEED, _SPEED_DURING_AN_ANSWER = 10, 2
_SHORTEST_STRETCH, _LONGEST_STRETCH = 0.5, 1.0  # seconds of audio between two pauses


class Pace:
    """Recorded audio can have many utterances. It is slowed, so that we see each answer begin before the next can."""

    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async
        self._stretch = 0.0  # the seconds of audio that have been sent since the last pause
        self._stretch_began = time.monotonic()

    async def before_audio(self, seconds: float, is_answering: Callable[[], bool]) -> None:
        def is_ahead() -> bool:
            speed = _SPEED_DURING_AN_ANSWER if is_answering() else _SPEED
            return time.monotonic() < self._stretch_began + min(self._stretch, _LONGEST_STRETCH) / speed

        if self._stretch >= _SHORTEST_STRETCH:
            await self.wait_while(is_ahead)
            self._stretch = 0
        if not self._stretch:
            self._stretch_began = time.monotonic()
        self._stretch += seconds

    async def wait_while(self, condition: Callable[[], bool]) -> None:
        """For `max_wait` at most."""
        deadline = time.monotonic() + state.settings.max_wait
        while condition() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS) if self._is_async else time.sleep(_POLL_SECONDS)
