"""The body of a streamed reply as the caller gets it, which a waiting call can read ahead for its owner."""

from __future__ import annotations

import asyncio
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from otel_budget._calls.streams.reader import StreamReader
from otel_budget._util.background import after_fork, garbage
from otel_budget._util.sync import current_worker, running_loop

_END = object()

_unfinished: set[weakref.finalize[Any, Any]] = set()
_tasks: set[asyncio.Task[None]] = set()


class StreamBody:
    """Iterating it gives the items of `source`, through `reader`.

    The call ends exactly once: with the stream, on `close`, on an error, or when this object is dropped. So nothing
    but the client's response may refer to it.
    """

    _reading = False  # the owner is waiting for the next item
    _buffer: Any = None  # a queue of what has been read ahead, once that has begun
    _position = -1

    def __init__(self, reader: StreamReader, source: Any, is_async: bool) -> None:
        self._reader, self._is_async = reader, is_async
        self._items: Any = reader.relay_async(source) if is_async else reader.relay(source)
        self._loop = running_loop() if is_async else None
        self._owner = current_worker()
        self._handover = threading.Lock()
        garbage.start()
        self._finalizer = weakref.finalize(self, _end, reader, ending := list[Any]())
        self._finalizer.atexit = False
        ending.append(self._finalizer)
        _unfinished.add(self._finalizer)
        reader.receiver.follow(_WeakBody(self))

    def __iter__(self) -> Iterator[Any]:
        self._reading = True
        if not self._was_handed_over():
            for item in self._items:
                self._reading = False
                yield item
                self._reading = True
                if self._buffer is not None and self._was_handed_over():
                    break
        while self._buffer is not None and (item := self._unpack(self._buffer.get())) is not _END:
            yield item

    async def __aiter__(self) -> AsyncIterator[Any]:
        self._reading = True
        if self._buffer is None:
            async for item in self._items:
                self._reading = False
                yield item
                self._reading = True
                if self._buffer is not None:
                    break
        while self._buffer is not None and (item := self._unpack(await self._buffer.get())) is not _END:
            yield item

    def close(self) -> None:
        """The owner wants no more. An exception that it is handling is the reason, unless the answer was complete."""
        self._reader.end(None if self._reader.answer.reply.finish_reasons else sys.exception())
        self._finalizer()

    def can_end_without(self, worker: int | None) -> bool:
        return not self._is_async or self._loop is not None or self._owner != worker  # trio cannot be read ahead

    def read_ahead(self, only_if_idle: bool) -> None:
        position, self._position = self._position, self._reader.position
        if self._buffer is not None or self._reading or (only_if_idle and position != self._position):
            return
        with suppress(RuntimeError):  # its event loop is closed, or the process is ending
            if self._loop is not None:
                self._loop.call_soon_threadsafe(self._start_task)
            elif not self._is_async:
                threading.Thread(target=self._fill, name="otel-budget-read-ahead", daemon=True).start()

    def _take_over(self, buffer: Any) -> bool:
        """The owner sets its flag and then looks at ours, and we do the reverse, so at most one of us goes on."""
        with self._handover:
            if self._buffer is not None:
                return False
            self._buffer = buffer
            if self._reading:
                self._buffer = None
            return self._buffer is not None

    def _was_handed_over(self) -> bool:
        with self._handover:
            return self._buffer is not None

    def _fill(self) -> None:
        if self._take_over(SimpleQueue()):
            try:
                for item in self._items:
                    self._buffer.put(item)
            except BaseException as error:
                self._buffer.put(error)
            self._buffer.put(_END)

    def _start_task(self) -> None:
        if self._take_over(asyncio.Queue()):
            _tasks.add(task := asyncio.create_task(self._fill_async()))
            task.add_done_callback(_tasks.discard)

    async def _fill_async(self) -> None:
        try:
            async for item in self._items:
                self._buffer.put_nowait(item)
        except BaseException as error:
            self._buffer.put_nowait(error)
        self._buffer.put_nowait(_END)

    def _unpack(self, item: Any) -> Any:
        if item is _END:
            self._buffer.put_nowait(_END)  # for a second iteration
        elif isinstance(item, BaseException):
            raise item
        return item


class _WeakBody:
    """What the call's hold knows of the body, without keeping it alive."""

    def __init__(self, body: StreamBody) -> None:
        self._body = weakref.ref(body)

    def can_end_without(self, worker: int | None) -> bool:
        return (body := self._body()) is None or body.can_end_without(worker)

    def read_ahead(self, only_if_idle: bool) -> None:
        if (body := self._body()) is not None:
            body.read_ahead(only_if_idle)


def _end(reader: StreamReader, finalizers: list[Any]) -> None:
    _unfinished.difference_update(finalizers)
    reader.end()


def end_open_streams() -> None:
    for finalizer in list(_unfinished):
        finalizer()


def _disown_streams() -> None:
    """In a forked child, they are the parent's to settle."""
    for finalizer in _unfinished:
        if found := finalizer.detach():
            found[2][0].ended = True
    _unfinished.clear()


after_fork(_disown_streams)
