"""Reads a stream that has one JSON document on each line."""

from __future__ import annotations

from collections.abc import Iterator

from otel_budget._calls.answer import Receiver
from otel_budget._calls.streams.items import ItemReader


class LineSplitter:
    """Cuts chunks of bytes into whole lines, each with its ending."""

    def __init__(self) -> None:
        self._partial_line: list[bytes] = []

    def split(self, chunk: bytes) -> Iterator[bytes]:
        start = 0
        while end := chunk.find(b"\n", start) + 1:
            yield self.rest() + chunk[start:end]
            start = end
        self._partial_line.append(chunk[start:])

    def rest(self) -> bytes:
        """Return and forget the line that has begun and not ended."""
        line = b"".join(self._partial_line)
        self._partial_line.clear()
        return line


class LineReader(ItemReader):
    """Reads the streams of Ollama and of Cohere's first API, which have one event on each line."""

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._lines = LineSplitter()

    def feed(self, item: bytes) -> Iterator[bytes]:
        for line in self._lines.split(item):
            yield from super().feed(line)

    def drain(self) -> Iterator[bytes]:
        if line := self._lines.rest():
            yield from super().feed(line)
        yield from super().drain()
