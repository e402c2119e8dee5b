"""Reads a stream that is already split into items, such as an SDK's decoded events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from otel_budget._calls.answer import Receiver
from otel_budget._calls.sizing import output_seen
from otel_budget._calls.streams.reader import EventReader
from otel_budget._formats.api import Reply
from otel_budget._formats.fields import Json, parse_json
from otel_budget._util.faults import report_fault

_SAMPLES = 512  # skipped events kept to estimate the output, should the usage never come


class ItemReader(EventReader):
    """Reads a stream that has one event in each item. By default an item is a dict.

    Items pass unchanged, except that the closing ones are withheld from an answer that a limit refuses.
    """

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._sample: list[bytes] = []
        self._skipped = 0
        self.answer.estimate_output = self._output_seen

    def event_in(self, item: Any) -> Any:
        """Return the item's event, either parsed or as bytes of JSON, which are parsed only if they matter."""
        return item

    def item_for(self, event: Json, like: Any) -> Any:
        """Return an item of the same kind as `like` that carries this event."""
        return event

    def feed(self, item: Any) -> Iterable[Any]:
        self.position += 1
        reply = self.answer.reply
        try:
            event = self.event_in(item)
            if type(event) is bytes:
                if not self._parses_all and not self._search(event):
                    self._skipped += 1
                    if self._skipped <= _SAMPLES:
                        self._sample.append(event)
                    return (item,)
                event = parse_json(event)
            passed = self._read(item, event) if type(event) is dict and not reply.done else [item]
        except Exception as fault:
            passed = [item]
            report_fault("reading a stream", fault)
        return self._end_and_release(passed) if reply.done or reply.error else passed

    def drain(self) -> Iterable[Any]:
        return self._end_and_release([])

    def _read(self, item: Any, event: Json) -> list[Any]:
        kind = self._read_into_reply(event)
        if kind == "content" or not (self._withheld or self._is_unacceptable()):
            return [item]
        split = self.answer.api.split_closing(event)
        self._withheld.append(item if split is None else self.item_for(split[1], item))
        return [] if split is None else [self.item_for(split[0], item)]

    def _end_and_release(self, passed: list[Any]) -> Iterator[Any]:
        self.end()
        withheld, self._withheld = self._withheld, []
        yield from passed
        self.raise_stop()
        yield from withheld

    def _output_seen(self) -> int:
        sample = Reply()
        for event in map(parse_json, self._sample):
            if type(event) is dict:
                self.answer.api.read_event(event, sample)
        return output_seen(self.answer.reply) + output_seen(sample) * self._skipped // max(len(self._sample), 1)
