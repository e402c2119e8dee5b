"""Reads AWS's binary event stream, in which Bedrock sends its streamed replies."""

from __future__ import annotations

import re
import struct
from binascii import a2b_base64, b2a_base64, crc32
from collections.abc import Iterator

import orjson

from otel_budget._calls.answer import Receiver
from otel_budget._calls.streams.items import ItemReader
from otel_budget._formats.fields import Json

CONTENT_TYPE = "application/vnd.amazon.eventstream"

_LENGTHS = struct.Struct(">II")  # of the frame and of its headers; a checksum follows, and another ends the frame
_PRELUDE, _CHECKSUM = 12, 4
_EVENT_TYPE = re.compile(rb":(?:event|exception)-type\x07\x00(.)", re.S)
_CHUNK = re.compile(rb'"bytes" ?: ?"([^"]*)"')


class FrameReader(ItemReader):
    """Cuts a stream of bytes into AWS's frames, and finds the model's event in each.

    InvokeModel wraps each event in a `chunk`, as base64. Converse names each in a header.
    """

    def __init__(self, receiver: Receiver) -> None:
        super().__init__(receiver)
        self._buffer = bytearray()

    def feed(self, item: bytes) -> Iterator[bytes]:
        buffer = self._buffer
        buffer += item
        while len(buffer) >= _PRELUDE:
            size: int = _LENGTHS.unpack_from(buffer)[0]
            if size < _PRELUDE + _CHECKSUM or crc32(buffer[:8]).to_bytes(4) != buffer[8:_PRELUDE]:
                yield bytes(buffer)  # not a frame, which is for the SDK to say
                buffer.clear()
            elif size <= len(buffer):
                frame = bytes(buffer[:size])
                del buffer[:size]
                yield from super().feed(frame)
            else:
                break

    def drain(self) -> Iterator[bytes]:
        yield from super().drain()
        if self._buffer:
            yield bytes(self._buffer)

    def event_in(self, item: bytes) -> bytes | Json | None:
        start = _PRELUDE + _LENGTHS.unpack_from(item)[1]
        header = _EVENT_TYPE.search(item, _PRELUDE, start)
        if header is None:
            return None
        kind = item[header.end() : header.end() + header[1][0]]
        if kind.endswith(b"Exception"):
            self.answer.reply.error = kind.decode()
            return None
        if kind != b"chunk":
            return b'{"%s":%s}' % (kind, item[start:-_CHECKSUM])
        chunk = _CHUNK.search(item, start)
        return a2b_base64(chunk[1]) if chunk else None

    def item_for(self, event: Json, like: bytes) -> bytes:
        """Build a frame for half of a split event. Only InvokeModel's events are split, so it is always a `chunk`."""
        headers = like[_PRELUDE : _PRELUDE + _LENGTHS.unpack_from(like)[1]]
        payload = b'{"bytes":"%s"}' % b2a_base64(orjson.dumps(event), newline=False)
        lengths = _LENGTHS.pack(_PRELUDE + len(headers) + len(payload) + _CHECKSUM, len(headers))
        frame = lengths + crc32(lengths).to_bytes(4) + headers + payload
        return frame + crc32(frame).to_bytes(4)
