"""The body of a streamed reply, as the code that made the call reads it."""

from __future__ import annotations

import asyncio
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from otel_budget._calls.streams.dropped import in_background, read_to_end
from otel_budget._calls.streams.reader import StreamReader
from otel_budget._errors import ErrorAgent
from otel_budget._util.background import GreenSafeQueue, after_fork, finalizers
from otel_budget._util.sync import current_worker, running_loop

_END = object()

_unfinished: set[StreamReader] = set()


class StreamBody:
    """An iterable, sync or async, that passes the items of `source` through `reader` to the caller.

    The *owner* is the code that made the call. While it is not reading, a call that waits for this one's hold may have
    the rest of the stream read ahead into a buffer, which settles this call. The owner then reads from that buffer.

    The call ends exactly once: with the stream, on `close`, on an error, or when this object is dropped. So nothing but
    the client's response may refer to it.
    """

    _reading = False  # the owner is waiting for the next item
    _buffer: Any = None  # a queue of what has been read ahead, once that has begun
    _position = -1  # the reader's, at the last `read_ahead`
    survives_cancel = False  # the source can be read again after a cancelled read, so that does not end the call
    _reads_rest = False  # if the owner drops it, we read it to its end, since the host bills for all of it
    _is_being_drained = False  # that has begun

    def __init__(self, reader: StreamReader, source: Any, is_async: bool, release: Callable[[], Any] | None = None):
        """`release` closes the connection. If it is given, neither it nor `source` may refer to the response."""
        self._reader, self._is_async = reader, is_async
        self._is_worth_parsing = reader.answer.api.worth_parsing.search
        self._source: Any = aiter(source) if is_async else iter(source)
        self._loop = running_loop() if is_async else None
        self._owner = current_worker()
        self._handover = threading.Lock()
        finalizers.start()
        _unfinished.add(reader)
        if release is not None and reader.answer.outlives_reader and (self._loop or not is_async):
            self._finalizer: Any = weakref.finalize(self, _read_rest, reader, self._source, release, self._loop)
            self._reads_rest = True
        else:
            self._finalizer = weakref.finalize(self, _end, reader)
        self._finalizer.atexit = False
        reader.receiver.follow(_WeakBody(self))

    def __iter__(self) -> Iterator[Any]:
        return self._relay(for_owner=True)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._relay_async(for_owner=True)

    def _relay(self, for_owner: bool) -> Iterator[Any]:
        """This and `_relay_async` only fetch and yield. What they decide is in the four methods after them."""
        try:
            if self._may_read_source(for_owner):
                for item in self._source:
                    if self._skips(item):
                        yield item
                    else:
                        yield from self._pieces(self._reader.feed(item))
                    self._reading = True
                    if self._buffer is not None and not self._may_read_source(for_owner):
                        break
                else:
                    yield from self._pieces(self._reader.finish())
                    return
            while (piece := self._unpack(self._buffer.get())) is not _END:
                yield piece
        except BaseException as error:
            yield from self._pieces_after(error, for_owner)
            raise

    async def _relay_async(self, for_owner: bool) -> AsyncIterator[Any]:
        try:
            if self._may_read_source(for_owner):
                async for item in self._source:
                    if self._skips(item):
                        yield item
                    else:
                        for piece in self._pieces(self._reader.feed(item)):
                            yield piece
                    self._reading = True
                    if self._buffer is not None and not self._may_read_source(for_owner):
                        break
                else:
                    for piece in self._pieces(self._reader.finish()):
                        yield piece
                    return
            while (piece := self._unpack(await self._buffer.get())) is not _END:
                yield piece
        except BaseException as error:
            for piece in self._pieces_after(error, for_owner):
                yield piece
            raise

    def _may_read_source(self, for_owner: bool) -> bool:
        """Mark a read as begun. Returns False if the owner must go on from the buffer, as reading ahead has begun."""
        self._reading = True
        if self._buffer is None or not for_owner:
            return True
        with self._handover:
            return self._buffer is None

    def _skips(self, item: Any) -> bool:
        """Whether the item can go to the caller unparsed, as nearly every chunk can. If so, it is noted as read."""
        reader = self._reader
        if not (endings := reader.skipped_endings) or not item.endswith(endings) or self._is_worth_parsing(item):
            return False
        reader.position += len(item)
        reader.sample.append(item)
        self._reading = False
        return True

    def _pieces(self, made: Iterable[Any]) -> Iterator[Any]:
        """Let the reader finish with an item before any of it is given out, since reading ahead may begin then."""
        pieces, stop = list[Any](), None
        try:
            pieces.extend(made)
        except ErrorAgent as error:
            stop = error
        self._reading = False
        yield from pieces
        if stop is not None:
            raise stop

    def _pieces_after(self, error: BaseException, for_owner: bool) -> Iterable[Any]:
        """End the call, unless the owner may come back for the rest. Returns what the caller gets before the error."""
        if isinstance(error, GeneratorExit):
            return ()
        if self.survives_cancel and for_owner and isinstance(error, asyncio.CancelledError):
            self._reading = False
            return ()
        self._reader.end(error)
        return self._reader.withheld() if isinstance(error, Exception) else ()

    def close(self) -> bool:
        """End the call early. Returns False if we are reading the rest, so that the connection must stay open."""
        reader = self._reader
        if self._reads_rest and not (self._reading or self._buffer or reader.ended):
            self._is_being_drained = self._is_being_drained or bool(self._finalizer())
            return not self._is_being_drained
        # An exception that the owner is handling is the reason, unless the answer was complete.
        reader.end(None if reader.answer.reply.finish_reasons else sys.exception())
        self._finalizer.detach()
        _unfinished.discard(reader)
        return True

    def can_end_without(self, worker: int | None) -> bool:
        """Return whether the stream can be read to its end while this thread or task waits."""
        return not self._is_async or self._loop is not None or self._owner != worker  # trio cannot be read ahead

    def read_ahead(self, only_if_idle: bool) -> None:
        """Start to read the rest into a buffer, unless the owner is reading. See `OpenReply`."""
        position, self._position = self._position, self._reader.position
        if (
            self._buffer is not None
            or self._reading
            or self._is_being_drained
            or (only_if_idle and position != self._position)
        ):
            return
        if self._loop is not None or not self._is_async:
            in_background(self._fill(), self._loop)

    def _take_over(self, buffer: Any) -> bool:
        """Try to become the only reader of the source, and return whether that worked.

        The owner sets `_reading` and then looks at `_buffer`. We do the reverse, so at most one of us goes on.
        """
        with self._handover:
            if self._buffer is not None:
                return False
            self._buffer = buffer
            if self._reading:
                self._buffer = None
            return self._buffer is not None

    async def _fill(self) -> None:
        if not self._take_over(asyncio.Queue() if self._is_async else GreenSafeQueue()):
            return
        put = self._buffer.put_nowait
        try:
            if self._is_async:
                async for item in self._relay_async(for_owner=False):
                    put(item)
            else:
                for item in self._relay(for_owner=False):
                    put(item)
        except BaseException as error:
            put(error)
        put(_END)

    def _unpack(self, item: Any) -> Any:
        """Return an item from the buffer, or raise it if it is the error that ended the stream."""
        if item is _END:
            self._buffer.put_nowait(_END)  # for a second iteration
        elif isinstance(item, BaseException):
            raise item
        return item


class _WeakBody:
    """The `OpenReply` on a call's hold. It refers to the body weakly, so that a dropped body still ends its call."""

    def __init__(self, body: StreamBody) -> None:
        self._body = weakref.ref(body)

    def can_end_without(self, worker: int | None) -> bool:
        return (body := self._body()) is None or body.can_end_without(worker)

    def read_ahead(self, only_if_idle: bool) -> None:
        if (body := self._body()) is not None:
            body.read_ahead(only_if_idle)


def _end(reader: StreamReader) -> None:
    _unfinished.discard(reader)
    reader.end()


def _read_rest(
    reader: StreamReader, source: Any, release: Callable[[], Any], loop: asyncio.AbstractEventLoop | None
) -> bool:
    """Read a dropped stream to its end in the background. Returns False, and ends the call, if that cannot begin."""

    async def steps() -> None:
        await read_to_end(reader, source, release, is_async=loop is not None)
        _unfinished.discard(reader)

    if reader.ended or not in_background(steps(), loop):
        _end(reader)
        return False
    return True


def end_open_streams() -> None:
    """End the call of every stream that is still open, since the process is exiting."""
    for reader in list(_unfinished):
        _end(reader)


def _disown_streams() -> None:
    """Forget the open streams in a forked child, since the parent settles their calls."""
    for reader in _unfinished:
        reader.ended = True
    _unfinished.clear()


after_fork(_disown_streams)
