"""Reads a streamed reply as it passes on its way to the caller."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from otel_budget._calls.answer import Receiver
from otel_budget._formats.api import EventKind
from otel_budget._formats.fields import Json

_SAMPLED_CHUNKS = 256


class StreamReader:
    """Reads the items that a `StreamBody` gives it, and returns what the caller gets for each.

    This base class passes them on unread. A subclass knows how one kind of stream is framed, and overrides `feed`.
    """

    position = 0  # how far it has read, in bytes or items
    # While this is set, a chunk with one of these endings and nothing worth parsing does not go through `feed`.
    skipped_endings: tuple[bytes, ...] = ()

    def __init__(self, receiver: Receiver) -> None:
        self.receiver, self.answer = receiver, receiver.answer
        self.sample: deque[bytes] = deque(maxlen=_SAMPLED_CHUNKS)  # to estimate the output if the usage never comes
        self.ended = False

    def feed(self, item: Any) -> Iterable[Any]:
        """Read an item, advance `position`, and return what the caller gets. It raises only the answer's `stop`."""
        self.position += len(item)
        return (item,)

    def drain(self) -> Iterable[Any]:
        """Read what is left once the stream has ended, and return the last pieces for the caller."""
        return ()

    def withheld(self) -> Iterable[Any]:
        """Return the pieces that were being withheld, which the caller gets after all when the stream fails."""
        return ()

    def end(self, error: BaseException | None = None) -> None:
        """End the call, once."""
        if not self.ended:
            self.receiver.finish(error)
            self.ended = True

    def raise_stop(self) -> None:
        """Raise the limit's error, once, if a limit has refused the answer."""
        stop, self.answer.stop = self.answer.stop, None
        if stop is not None:
            stop.response = self.answer.document
            raise stop

    def finish(self) -> Iterator[Any]:
        """Yield the last pieces for the caller, end the call, and raise if a limit has refused the answer."""
        yield from self.drain()
        self.end()
        self.raise_stop()


class EventReader(StreamReader):
    """The base of readers for a stream of a model's events. Most pass unparsed, and the last can be withheld."""

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._search = self.answer.api.worth_parsing.search
        self._parses_all = True  # until the first output, and again near the end
        self._withheld: list[Any] = []

    def _read_into_reply(self, event: Json) -> EventKind:
        answer, reply = self.answer, self.answer.reply
        kind = answer.api.read_event(event, reply)
        if answer.first_output_at is None and reply.parts:
            answer.first_output_at = perf_counter()
        self._parses_all = answer.needs_every_event or answer.first_output_at is None or bool(reply.finish_reasons)
        return kind

    def _is_unacceptable(self) -> bool:
        is_unacceptable = self.answer.is_unacceptable
        return is_unacceptable is not None and is_unacceptable(self.answer.reply)
