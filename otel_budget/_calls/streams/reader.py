"""Reads a streamed reply as it passes on its way to the caller."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

from otel_budget._calls.answer import Receiver
from otel_budget._formats.api import Event
from otel_budget._formats.fields import Json

_SAMPLED_CHUNKS = 256


class StreamReader:
    """Is shown a stream's items by a `StreamBody`, and says what the caller gets. By itself it reads nothing of them.

    A subclass knows how one kind of stream is framed, and reads the items in `feed`.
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
        """The stream has ended. Read and return whatever was kept back."""
        return ()

    def withheld(self) -> Iterable[Any]:
        """The stream has failed. Return what the caller would have had by now, were it not for us."""
        return ()

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self.receiver.finish(error)
            self.ended = True

    def raise_stop(self) -> None:
        stop, self.answer.stop = self.answer.stop, None
        if stop is not None:
            stop.response = self.answer.document
            raise stop

    def finish(self) -> Iterator[Any]:
        """The last pieces for the caller, after which the call has ended."""
        yield from self.drain()
        self.end()
        self.raise_stop()


class EventReader(StreamReader):
    """For a stream of a model's events. Most are passed on unparsed, and the closing ones can be kept back."""

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._search = self.answer.api.worth_parsing.search
        self._parses_all = True  # until the first output, and again near the end
        self._withheld: list[Any] = []

    def _take_in(self, event: Json) -> Event:
        answer, reply = self.answer, self.answer.reply
        kind = answer.api.read_event(event, reply)
        if answer.first_output_at is None and reply.parts:
            answer.first_output_at = perf_counter()
        self._parses_all = answer.needs_every_event or answer.first_output_at is None or bool(reply.finish_reasons)
        return kind

    def _is_unacceptable(self) -> bool:
        judge = self.answer.is_unacceptable
        return judge is not None and judge(self.answer.reply)
