"""Reads a stream that has one JSON document on each line."""

from __future__ import annotations

from collections.abc import Iterator

from otel_budget._calls.answer import Receiver
from otel_budget._calls.streams.items import ItemReader


class Lines:
    """Cuts chunks of bytes into whole lines, each with its ending."""

    def __init__(self) -> None:
        self._unended: list[bytes] = []

    def split(self, chunk: bytes) -> Iterator[bytes]:
        start = 0
        while end := chunk.find(b"\n", start) + 1:
            yield self.rest() + chunk[start:end]
            start = end
        self._unended.append(chunk[start:])

    def rest(self) -> bytes:
        line = b"".join(self._unended)
        self._unended.clear()
        return line


class LineReader(ItemReader):
    """For Ollama and for Cohere's first API."""

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._lines = Lines()

    def feed(self, item: bytes) -> Iterator[bytes]:
        for line in self._lines.split(item):
            yield from super().feed(line)

    def drain(self) -> Iterator[bytes]:
        if line := self._lines.rest():
            yield from super().feed(line)
        yield from super().drain()
