"""Reads a stream that the caller expects to be compressed."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

from otel_budget._calls.streams.reader import StreamReader

_GZIP = 16 + zlib.MAX_WBITS


class GzipReader(StreamReader):
    """Wraps another reader, for a caller that expects gzip.

    The inner reader works on plain bytes and may change them, so what it passes on is packed as gzip again.
    """

    def __init__(self, inner: StreamReader, is_decoded: bool) -> None:
        """`is_decoded` says that the HTTP client has already unpacked the source."""
        super().__init__(inner.receiver)
        self._inner = inner
        self._unpacker = None if is_decoded else zlib.decompressobj(_GZIP)
        self._packer = zlib.compressobj(0, wbits=_GZIP)

    def feed(self, item: bytes) -> Iterator[bytes]:
        self.position += len(item)
        return self._packed(self._inner.feed(item if self._unpacker is None else self._unpacker.decompress(item)))

    def drain(self) -> Iterator[bytes]:
        yield from self._packed(self._inner.drain())
        yield self._packer.flush()

    def withheld(self) -> Iterator[bytes]:
        return self._packed(self._inner.withheld())

    def _packed(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        return (self._packer.compress(piece) + self._packer.flush(zlib.Z_SYNC_FLUSH) for piece in pieces)


def reader_of_raw(reader: StreamReader, encoding: str) -> StreamReader:
    """Return the reader for a body that the HTTP client has not unpacked. Encodings other than gzip pass unread."""
    if encoding in ("", "identity"):
        return reader
    return GzipReader(reader, is_decoded=False) if encoding == "gzip" else StreamReader(reader.receiver)
