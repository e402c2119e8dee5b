"""Streams spans out of OTLP JSON lines files, and keeps a list of what could not be read."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import orjson

from otel_budget._telemetry.trace_files.otlp import Json

T = TypeVar("T")

MAX_LINE_CHARS = 64 * 2**20
MAX_DAMAGE_LISTED = 1000

_TRACE_FILE = re.compile(r"\.(jsonl?|ndjson)([.-]\d+)?(\.gz)?$", re.IGNORECASE)
_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs", "resourceProfiles"}
_WRONG_SHAPE = (AttributeError, KeyError, TypeError, OverflowError, RecursionError)


class Span(NamedTuple):
    """A span as the file has it. Attribute values are still wrapped: `unwrap` those that are needed."""

    fields: Json
    attributes: dict[str, Json]
    scope: str
    resource: dict[str, Json]


@dataclass
class Damage:
    """Consecutive lines of one file with the same fault."""

    file: str
    line: int
    last_line: int
    reason: str


class TraceFiles:
    """The trace files at some paths. Folders are searched to any depth, and no file is taken twice."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.skipped: list[Path] = []  # in a folder, but not named like a trace file
        self.spans = 0
        self.damage: list[Damage] = []
        self.damaged_lines = 0
        self._last_damaged: tuple[Path, int] | None = None
        found: dict[str, Path] = {}
        for path in paths:
            for file in self._search(path) if path.is_dir() else [path]:
                found.setdefault(os.path.realpath(file), file)
        self.files = list(found.values())
        self.skipped = [file for file in self.skipped if os.path.realpath(file) not in found]
        self.size = sum(file.stat().st_size for file in self.files)

    def read(self, convert: Callable[[Span], T | None], advance: Callable[[int], None]) -> Iterator[T]:
        """Yields what `convert` makes of each span; its `ValueError` marks the line as damaged.

        `advance` is told of the bytes read since it was last called.
        """
        for path in self.files:
            for number, line in self._lines(path, advance):
                try:
                    for span in _spans(line):
                        try:
                            item = convert(span)
                        except (ValueError, *_WRONG_SHAPE) as error:
                            self._damaged(path, number, _reason(error))
                            continue
                        self.spans += 1
                        if item is not None:
                            yield item
                except (ValueError, *_WRONG_SHAPE) as error:
                    self._damaged(path, number, _reason(error))

    def _search(self, folder: Path) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self._damaged(Path(error.filename), 1, f"cannot be read: {error.strerror}")

        for parent, folders, names in os.walk(folder, onerror=unreadable):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                if _TRACE_FILE.search(file.name) and file.is_file():
                    yield file
                else:
                    self.skipped.append(file)

    def _lines(self, path: Path, advance: Callable[[int], None]) -> Iterator[tuple[int, str]]:
        number = reported = 0
        try:
            with path.open("rb") as raw, _as_text(raw, path) as text:
                seekable = raw.seekable()
                while line := text.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    if len(line) > MAX_LINE_CHARS:
                        self._damaged(path, number, f"longer than {MAX_LINE_CHARS // 2**20} MiB")
                        while line and not line.endswith("\n"):
                            line = text.readline(2**20)
                    elif number == 1 and line.strip() == "{":
                        self._damaged(path, 1, "indented JSON, so the file was not read: convert it with `jq -c`")
                        return
                    elif number == 1 and (line.strip() == "[" or line.startswith("[{")):
                        self._damaged(path, 1, "a JSON array, so the file was not read: convert it with `jq -c '.[]'`")
                        return
                    elif number == 1 and line.startswith(("\0", "(\udcb5/\udcfd")) and '{"resourceSpans"' not in line:
                        self._damaged(path, 1, "binary data: have the Collector write `format: json`, uncompressed")
                    # Joining files leaves byte order marks inside, and a crash can leave NULs.
                    elif line := line.strip("\ufeff\0\x1a \t\n"):
                        yield number, line
                    if seekable and (position := raw.tell()) - reported > 2**20:
                        advance(position - reported)
                        reported = position
                if seekable:
                    advance(raw.tell() - reported)
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            self._damaged(path, number + 1, f"cannot be read from here on: {getattr(error, 'strerror', None) or error}")

    def _damaged(self, path: Path, number: int, reason: str) -> None:
        if self._last_damaged == (path, number):
            return
        self._last_damaged = (path, number)
        self.damaged_lines += 1
        last = self.damage[-1] if self.damage else None
        if last and (last.file, last.last_line, last.reason) == (str(path), number - 1, reason):
            last.last_line = number
        elif len(self.damage) < MAX_DAMAGE_LISTED:
            self.damage.append(Damage(str(path), number, number, reason))


def _as_text(raw: io.BufferedReader, path: Path) -> io.TextIOWrapper[Any]:
    data = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
    utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>` writes it
    # Bytes that are not UTF-8 become surrogates, which the parser refuses for that line alone.
    return io.TextIOWrapper(data, "utf-16" if utf16 else "utf-8-sig", errors="surrogateescape")


def _spans(line: str) -> Iterator[Span]:
    # Parsed whole, a line takes 12 times its size, and a Collector's batch can be many megabytes.
    message = orjson.loads(line) if len(line) < 2**21 else json.loads(line, object_hook=_pack_span)
    if "resourceSpans" not in message and message.keys() and not message.keys() & _OTHER_SIGNALS:
        raise ValueError('not OTLP JSON: no "resourceSpans"')
    for by_resource in _children(message, "resourceSpans"):
        resource = _attributes(by_resource.get("resource") or {})
        for by_scope in _children(by_resource, "scopeSpans"):
            scope = (by_scope.get("scope") or {}).get("name") or ""
            for span in _children(by_scope, "spans"):
                fields = orjson.loads(span) if isinstance(span, str) else span
                yield Span(fields, _attributes(fields), scope, resource)


def _pack_span(fields: Json) -> Json | str:
    return orjson.dumps(fields).decode() if "spanId" in fields and "startTimeUnixNano" in fields else fields


def _children(message: Json, key: str) -> list[Any]:
    children: list[Any] | None = message.get(key)
    # An empty list may be left out, but spans under another spelling must not pass for none.
    if children is None and any(isinstance(message[other], list) for other in message.keys() - _OTHER_SIGNALS):
        raise ValueError(f'not OTLP JSON: no "{key}"')
    return children or []


def _attributes(message: Json) -> dict[str, Json]:
    return {pair.get("key"): pair.get("value") for pair in message.get("attributes") or ()}


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return "not UTF-8" if "UTF-8" in error.msg else "cut short, or not JSON"
    return (
        str(error)[:200] if isinstance(error, ValueError) else "not OTLP JSON: a field is missing or of the wrong type"
    )
