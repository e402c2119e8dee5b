"""Watches a body on its way to the caller, who keeps the SDK's own objects."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from otel_budget._budgets.budget import Activity
from otel_budget._calls.call import Call
from otel_budget._formats.api import Event
from otel_budget._formats.fields import Json, parse_json
from otel_budget._util.background import after_fork, garbage
from otel_budget._util.faults import guard
from otel_budget._util.sync import current_worker

SKIMMED = 512  # bytes
_SAMPLED = 1024  # chunks

_open_taps: set[Tap] = set()


class Tap(Activity):
    """Ends its call exactly once: at the end of the body, on close, on an error, or when the body is dropped.

    A subclass reads the items in `feed`. `owner` is the object whose collection means that nobody will read on.
    """

    def __init__(self, call: Call, owner: object) -> None:
        super().__init__(current_worker())
        self.call = call
        self.relaying = False
        # While set, a short chunk with one of these endings and nothing worth parsing skips `feed`, to save its call.
        self.skims: tuple[bytes, ...] = ()
        self.sample: deque[bytes] = deque(maxlen=_SAMPLED)  # to estimate the output, should the usage never come
        self.on_end: Callable[[], object] | None = None
        garbage.start()
        self._finalizer = weakref.finalize(owner, self.end)
        self._finalizer.atexit = False
        _open_taps.add(self)
        call.follow(self)

    def feed(self, item: Any) -> Iterable[Any]:
        """Read an item, advance `position`, and return what the caller gets. Raises only the call's `stop`."""
        raise NotImplementedError

    def drain(self) -> Iterable[Any]:
        """The body has ended. Read and return whatever was kept back."""
        return ()

    def kept_back(self) -> Iterable[Any]:
        """The body has failed. What the caller would have had by now, were it not for us."""
        return ()

    def relay(self, items: Iterable[Any]) -> Iterator[Any]:
        feed, marked, note = self._begin()
        skims = self.skims
        try:
            for item in items:
                if skims and (size := len(item)) <= SKIMMED and item.endswith(skims) and not marked(item):
                    self.position += size
                    note(item)
                    self.reading = False
                    yield item
                else:
                    for piece in feed(item):
                        self.reading = False
                        yield piece
                    skims = self.skims
                self.reading = True
            yield from self._last_pieces()
        except BaseException as error:
            self.end(error)
            if isinstance(error, Exception):
                yield from self.kept_back()
            raise

    async def relay_async(self, items: AsyncIterable[Any]) -> AsyncIterator[Any]:
        feed, marked, note = self._begin()
        skims = self.skims
        try:
            async for item in items:
                if skims and (size := len(item)) <= SKIMMED and item.endswith(skims) and not marked(item):
                    self.position += size
                    note(item)
                    self.reading = False
                    yield item
                else:
                    for piece in feed(item):
                        self.reading = False
                        yield piece
                    skims = self.skims
                self.reading = True
            for piece in self._last_pieces():
                yield piece
        except BaseException as error:
            self.end(error)
            if isinstance(error, GeneratorExit) and hasattr(items, "aclose"):
                await items.aclose()
            for piece in self.kept_back() if isinstance(error, Exception) else ():
                yield piece
            raise

    def closed(self) -> None:
        """HTTP libraries also close a body from inside the last read, and then `relay` has more to do."""
        if not self.reading:
            self.end(None if self.call.reply.finish_reasons else sys.exception())

    def end(self, error: BaseException | None = None) -> None:
        if self._finalizer.detach() or self in _open_taps:
            _open_taps.discard(self)
            self.reading = False
            on_end, self.on_end = self.on_end, None  # it refers to the tap, and a cycle would keep the prompt alive
            if on_end is not None:
                on_end()
            self.call.finish(error)
            self.call.seen = None

    def _begin(self) -> tuple[Callable[[Any], Any], ...]:
        self.reader, self.reading, self.relaying = current_worker(), True, True
        return self.feed, self.call.api.worth_parsing.search, self.sample.append

    def _last_pieces(self) -> Iterator[Any]:
        self.reading = False
        yield from self.drain()
        self.end()
        self.raise_stop()

    def raise_stop(self) -> None:
        stop, self.call.stop = self.call.stop, None
        if stop is not None:
            stop.response = self.call.document
            raise stop


class AnswerTap(Tap):
    """For a stream of events. Most are passed on unparsed, and the closing ones can be kept back."""

    def __init__(self, call: Call, owner: object) -> None:
        super().__init__(call, owner)
        self._search = call.api.worth_parsing.search
        self._wants_all = call.wants_every_event
        self._may_object = call.lowered or call.watches_repeats
        self._parses_all = True  # until the first output, and again near the end
        self._withheld: list[Any] = []

    def _take_in(self, event: Json) -> Event:
        call, reply = self.call, self.call.reply
        kind = call.api.read_event(event, reply)
        if call.first_output is None and reply.parts:
            call.note_output()
        self._parses_all = self._wants_all or call.first_output is None or bool(reply.finish_reasons)
        return kind

    def _objects(self) -> bool:
        return self._may_object and self.call.objects()


class DocumentTap(Tap):
    """For one JSON document that the caller reads at its own pace."""

    def __init__(self, call: Call, owner: object) -> None:
        super().__init__(call, owner)
        self._chunks: list[bytes] = []

    def feed(self, item: bytes) -> Iterable[bytes]:
        self.position += len(item)
        self._chunks.append(item)
        return (item,)

    def drain(self) -> Iterable[bytes]:
        read_document(self.call, b"".join(self._chunks))
        self._chunks.clear()
        return ()


def read_document(call: Call, content: bytes) -> None:
    with guard("reading a reply"):
        call.read(parse_json(content))


def end_open_streams() -> None:
    for tap in list(_open_taps):
        tap.end()


def _disown_streams() -> None:
    """They are the parent's to settle."""
    for tap in _open_taps:
        tap._finalizer.detach()
    _open_taps.clear()


after_fork(_disown_streams)
