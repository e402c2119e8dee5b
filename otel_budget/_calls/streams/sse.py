"""Reads a stream of server-sent events, parsing only the few that matter."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

from otel_budget._calls.answer import Receiver
from otel_budget._calls.sizing import output_seen
from otel_budget._calls.streams.reader import EventReader
from otel_budget._formats.api import Reply
from otel_budget._formats.fields import Json, parse_json
from otel_budget._util.faults import report_fault

_ENDINGS = (b"\n\n", b"\n\r\n", b"\r\r")
_ENDING = re.compile(rb"\n\r?\n|\r\r")
_SAMPLE_BYTES = 128 * 1024


class ServerSentEventReader(EventReader):
    """Reads server-sent events from chunks of bytes that may begin and end anywhere.

    The bytes pass unchanged, except for a usage event that only we asked for, and the end of a refused answer.
    """

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._hides_usage = self.answer.hides_usage
        self._edits = self._hides_usage or self.answer.is_unacceptable is not None
        self._broken = self._has_events = False
        self._partial = bytearray()
        self.answer.estimate_output = self._output_seen

    def feed(self, item: bytes) -> Iterable[bytes]:
        if self.position < _SAMPLE_BYTES:
            self.sample.append(item)
        self.position += len(item)
        return self._read(item, last=False)

    def drain(self) -> Iterable[bytes]:
        if self._partial and not self._has_events:  # the host ignored `stream`
            self.answer.read(bytes(self._partial))
        if self.answer.reply.done and not self._partial and not self._withheld:
            return ()
        return self._read(b"", last=True)

    def _read(self, chunk: bytes, last: bool) -> Iterator[bytes]:
        output = chunk
        if not self._broken:
            events = self._whole_events(chunk, last)
            try:
                passed = self._read_events(events)
                output = passed if self._edits else chunk
            except Exception as fault:
                self._broken = True
                output = self._release() + events + self._partial if self._edits else chunk
                report_fault("reading a stream", fault)
            self.skipped_endings = () if self._parses_all or self._partial or self._broken else _ENDINGS
        ended = self.answer.reply.done or last
        if ended:
            self.end()
            withheld = self._release()
            if self.answer.stop is None:
                output += withheld
        if output:
            yield output
        if ended:
            self.raise_stop()

    def _whole_events(self, chunk: bytes, last: bool) -> bytes:
        partial = self._partial
        if not partial and chunk.endswith(_ENDINGS):
            return chunk
        unsearched = max(len(partial) - 2, 0)
        partial += chunk
        end = len(partial) if last else _after_last_ending(partial, unsearched, len(partial))
        events = bytes(partial[:end])
        del partial[:end]
        return events

    def _read_events(self, block: bytes) -> bytes:
        passed = []
        start = 0
        while start < len(block):
            inside = start
            if not self._parses_all:
                found = self._search(block, start)
                if found is None:
                    break
                inside = found.start()
                begin = _after_last_ending(block, start, inside) or start
                passed.append(block[start:begin])
                start = begin
            ending = _ENDING.search(block, inside)
            end = ending.end() if ending else len(block)
            passed.append(self._read_event(block[start:end]))
            start = end
        passed.append(block[start:])
        return b"".join(passed)

    def _read_event(self, raw: bytes) -> bytes:
        """Read one whole event, and return the bytes that the caller gets in its place."""
        reply = self.answer.reply
        event = _parse(data := _data(raw))
        if event is None or reply.done:
            reply.done = reply.done or data.startswith(b"[DONE]")
            return self._withhold(raw) if self._withheld else raw
        self._has_events = True
        kind = self._read_into_reply(event)
        refused = kind != "content" and self._is_unacceptable()
        if kind == "usage" and self._hides_usage:
            return b"" if refused else self._release()
        if kind == "content" and self._withheld and not self._is_unacceptable():
            return self._release() + raw  # in the order that they came
        if kind == "content" or not (refused or self._withheld or self._awaits_usage()):
            return raw
        split = self.answer.api.split_closing(event) if refused else None
        if split is None:
            return self._withhold(raw)
        content, closing = (b"data: %s\n\n" % json.dumps(half).encode() for half in split)
        return content + self._withhold(closing)

    def _awaits_usage(self) -> bool:
        """Whether to withhold the closing event until the usage has come, since callers stop reading at it."""
        reply, choices = self.answer.reply, self.answer.choices
        return self._hides_usage and not reply.final and len(reply.finish_reasons) >= choices

    def withheld(self) -> Iterable[bytes]:
        return (self._release(),) if self._withheld and self.answer.stop is None else ()

    def _release(self) -> bytes:
        withheld, self._withheld = self._withheld, []
        return b"".join(withheld)

    def _withhold(self, raw: bytes) -> bytes:
        self._withheld.append(raw)
        return b""

    def _output_seen(self) -> int:
        """Estimate the output tokens so far, by scaling up those in the sampled chunks."""
        sample, reply = b"".join(self.sample)[: 2 * _SAMPLE_BYTES], Reply()
        for raw in _ENDING.split(sample):
            if (event := _parse(_data(raw))) is not None:
                self.answer.api.read_event(event, reply)
        return max(output_seen(self.answer.reply), output_seen(reply) * self.position // max(len(sample), 1))


def _after_last_ending(data: bytes | bytearray, start: int, end: int) -> int:
    """Where the last whole event in that range ends, or 0."""
    after = 0
    for ending in _ENDINGS:
        found = data.rfind(ending, max(start, after - len(ending)), end)
        if found >= 0:
            after = max(after, found + len(ending))
    return after


def _data(raw: bytes) -> bytes:
    return b"\n".join([line[5:] for line in raw.splitlines() if line.startswith(b"data:")]).strip()


def _parse(data: bytes) -> Json | None:
    event: Json | None = parse_json(data) if data.startswith(b"{") else None
    return event
