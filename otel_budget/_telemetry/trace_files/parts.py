"""Splits a trace file into parts that can be read side by side, and reads the spans of one part."""

from __future__ import annotations

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec

from otel_budget._telemetry.trace_files.decoding import Span, decode_spans

T = TypeVar("T")

MAX_LINE_BYTES = 64 * 2**20
PART_BYTES = 8 * 2**20

_BATCH_SIZE = 2000
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's `>` writes it
_BINARY = "binary data: have the Collector write `format: json`, uncompressed"
_BAD_SPAN = (ValueError, msgspec.DecodeError, AttributeError, TypeError, OverflowError, RecursionError)


class Part(NamedTuple):
    """Whole lines of a file. The last part is read to the end of the file, whatever its `size` was."""

    path: Path
    start: int
    size: int
    is_last: bool


@dataclass(slots=True)
class Batch:
    """What some consecutive lines held. Lines are numbered from 1 in each batch."""

    packed: bytes = b""  # what the `Converter` made of their spans
    damage: dict[int, str] = field(default_factory=dict)  # the reason for each line that has a fault
    spans: int = 0
    lines: int = 0
    size: int = 0  # bytes of the file


class Converter(NamedTuple, Generic[T]):
    """What to make of the spans. Both functions may run in another process, so they must be picklable."""

    convert: Callable[[Span], T | None]  # returns None to leave a span out, and raises `ValueError` if it is damaged
    pack: Callable[[list[T]], bytes]  # encodes the results for one batch


def split(path: Path) -> Iterator[Part]:
    """Yield the parts of a file. It has one unless it is a large file of plain UTF-8 lines."""
    start, size = 0, path.stat().st_size
    if size > PART_BYTES and not _is_gzipped(path):
        try:
            with path.open("rb") as file:
                is_plain = file.read(100).removeprefix(codecs.BOM_UTF8).startswith(b'{"')
                while is_plain and file.seek(start + PART_BYTES) and file.readline(PART_BYTES).endswith(b"\n"):
                    yield Part(path, start, file.tell() - start, is_last=False)
                    start = file.tell()
        except OSError:
            pass  # reading the rest will fail too, and report it
    yield Part(path, start, size - start, is_last=True)


def read_part(part: Part, converter: Converter[T]) -> Iterator[Batch]:
    """Yield the part's converted spans, in batches of bounded size."""
    (convert, pack), batch = converter, Batch()
    items: list[T] = []
    left, reported = math.inf if part.is_last else part.size, 0
    try:
        with io.BufferedReader(io.FileIO(part.path), 2**16) as file:
            readline, is_first = _line_reader(file, part), part.start == 0
            while left > 0 and (line := readline(MAX_LINE_BYTES + 1)):
                left -= len(line)
                batch.lines += 1
                if is_first and (problem := _wrong_format(line)):
                    batch.damage[1] = problem
                    if problem is not _BINARY:  # a crash can leave NULs at the start of a good file
                        break
                is_first = False
                if len(line) > MAX_LINE_BYTES:
                    batch.damage[batch.lines] = f"longer than {MAX_LINE_BYTES // 2**20} MiB"
                    while line and not line.endswith(b"\n"):
                        line = readline(2**20)
                        left -= len(line)
                else:
                    _read_line(line, convert, items, batch)
                if batch.lines + batch.spans >= _BATCH_SIZE:
                    batch.size = file.tell() - part.start - reported if file.seekable() else 0
                    reported += batch.size
                    batch.packed = pack(items)
                    yield batch
                    batch, items = Batch(), []
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        batch.damage[batch.lines + 1] = f"cannot be read from here on: {getattr(error, 'strerror', None) or error}"
    batch.size, batch.packed = part.size - reported, pack(items)
    yield batch


def _read_line(line: bytes, convert: Callable[[Span], T | None], items: list[T], batch: Batch) -> None:
    # Joining files leaves byte order marks inside, and a crash can leave NULs.
    if line[:1] + line[-2:] != b"{}\n" and not (line := line.strip(codecs.BOM_UTF8 + b"\0\x1a \t\r\n")):
        return
    try:
        for span in decode_spans(line):
            try:
                item = convert(span)
            except _BAD_SPAN as error:
                batch.damage.setdefault(batch.lines, _reason(error, line))
                continue
            batch.spans += 1
            if item is not None:
                items.append(item)
    except _BAD_SPAN as error:
        batch.damage.setdefault(batch.lines, _reason(error, line))


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _line_reader(file: io.BufferedReader[io.FileIO], part: Part) -> Callable[[int], bytes]:
    """Return a `readline` that gives UTF-8. It decodes the text, which is slower, only if the file calls for that."""
    if part.start:
        file.seek(part.start)
    data = gzip.GzipFile(fileobj=file) if _is_gzipped(part.path) else file
    head = data.peek(2**16)
    is_utf_16 = head.startswith(_UTF_16)
    if part.start or not part.is_last or (b"\n" in head and not is_utf_16):
        return data.readline
    text = io.TextIOWrapper(data, "utf-16" if is_utf_16 else "utf-8", "surrogateescape")  # any line ending will do
    return lambda size: text.readline(size).encode(errors="surrogateescape")


def _wrong_format(first_line: bytes) -> str | None:
    """Return what is wrong with the file, if its first line shows that it is not JSON lines."""
    line = first_line.removeprefix(codecs.BOM_UTF8)
    if line.strip() == b"{":
        return "indented JSON, so the file was not read: convert it with `jq -c`"
    if line.strip() == b"[" or line.startswith(b"[{"):
        return "a JSON array, so the file was not read: convert it with `jq -c '.[]'`"
    # The Collector starts binary output with a length, or with zstd's magic number.
    return _BINARY if line.startswith((b"\0", b"(\xb5/\xfd")) and b'{"resourceSpans"' not in line else None


def _reason(error: Exception, line: bytes) -> str:
    if line.decode(errors="ignore").encode() != line:
        return "not UTF-8"
    if isinstance(error, msgspec.ValidationError):
        return f"not OTLP JSON: {str(error)[:200]}"
    if isinstance(error, msgspec.DecodeError):
        return "cut short, or not JSON"
    return str(error)[:200] if isinstance(error, ValueError) else "not OTLP JSON: a field is of the wrong type"
