"""Splits a trace file into parts that can be read side by side, and reads the spans of one part."""

from __future__ import annotations

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec

from otel_budget._telemetry.trace_files.decoding import Span, decode_spans
from otel_budget._telemetry.trace_files.span_group import SpanGroup, group_spans

T = TypeVar("T")

MAX_LINE_BYTES = 64 * 2**20
PART_BYTES = 8 * 2**20

_BATCH_BYTES, _BATCH_LINES = 2**20, 2000  # a larger batch is slower, as it outgrows the processor's cache
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's `>` writes it
_BINARY = "binary data: have the Collector write `format: json`, uncompressed"
_BAD_SPAN = (ValueError, msgspec.DecodeError, AttributeError, TypeError, OverflowError, RecursionError)


class Part(NamedTuple):
    """Whole lines of a file. The last part is read to the end of the file, whatever its `size` was."""

    path: Path
    start: int
    size: int
    is_last: bool


class Batch(NamedTuple):
    """What some consecutive lines held. Lines are numbered from 1 in each batch."""

    packed: bytes  # what the `Converter` made of their spans
    damage: dict[int, str]  # the reason for each line that has a fault
    spans: int
    lines: int
    size: int  # bytes of the file


class Converter(NamedTuple, Generic[T]):
    """The functions that turn spans into a batch's result. They must be picklable, for worker processes."""

    convert: Callable[[SpanGroup], list[T]]  # raises `ValueError` if one of the spans is damaged
    pack: Callable[[list[T]], bytes]  # encodes the results for one batch


def split(path: Path) -> Iterator[Part]:
    """Yield the parts of a file. Only a large, uncompressed file of UTF-8 lines has more than one."""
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
    lines: list[bytes] = []
    damage: dict[int, str] = {}
    left, held, reported = math.inf if part.is_last else part.size, 0, 0
    try:
        with io.BufferedReader(io.FileIO(part.path), 2**16) as file:
            readline, is_first = _line_reader(file, part), part.start == 0
            while left > 0 and (line := readline(MAX_LINE_BYTES + 1)):
                size = len(line)
                left, held = left - size, held + size
                if is_first and (problem := _wrong_format(line)):
                    damage[1] = problem
                    if problem is not _BINARY:  # a crash can leave NULs at the start of a good file
                        break
                is_first = False
                if size > MAX_LINE_BYTES:
                    damage[len(lines) + 1] = f"longer than {MAX_LINE_BYTES // 2**20} MiB"
                    while line and not line.endswith(b"\n"):
                        line = readline(2**20)
                        left -= len(line)
                    line = b""
                lines.append(line)
                if held >= _BATCH_BYTES or len(lines) >= _BATCH_LINES:
                    read = file.tell() - part.start - reported if file.seekable() else 0
                    yield _read_batch(lines, converter, damage, read)
                    lines, damage, held, reported = [], {}, 0, reported + read
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        damage[len(lines) + 1] = f"cannot be read from here on: {getattr(error, 'strerror', None) or error}"
    yield _read_batch(lines, converter, damage, part.size - reported)


def _read_batch(lines: list[bytes], converter: Converter[T], damage: dict[int, str], size: int) -> Batch:
    """Decode and convert the spans on some lines. What is wrong with a line is added to `damage`."""
    spans: list[Span] = []
    for number, line in enumerate(lines, 1):
        # Joining files leaves byte order marks inside, and a crash can leave NULs.
        if line[:1] + line[-2:] == b"{}\n" or (line := line.strip(codecs.BOM_UTF8 + b"\0\x1a \t\r\n")):
            try:
                spans += decode_spans(line, number)
            except _BAD_SPAN as error:
                damage.setdefault(number, _reason(error, line))
    groups, items, converted = list(group_spans(spans)), [], 0
    for group in groups:
        try:
            items += converter.convert(group)
            converted += len(group)
        except _BAD_SPAN as error:
            if middle := len(group) // 2:  # try each half, until only the damaged spans are left
                groups += group.subset(group.spans[:middle]), group.subset(group.spans[middle:])
            else:
                number = group.spans[0].line
                damage.setdefault(number, _reason(error, lines[number - 1]))
    return Batch(converter.pack(items), dict(sorted(damage.items())), converted, len(lines), size)


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _line_reader(file: io.BufferedReader[io.FileIO], part: Part) -> Callable[[int], bytes]:
    """Return a `readline` that gives UTF-8. Only a file in UTF-16 or with CR line ends is decoded, which is slower."""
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
