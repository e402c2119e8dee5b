"""Writes spans to a folder as OTLP JSON lines."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_budget._telemetry.trace_files.otlp import encode_line
from otel_budget._util.background import after_fork
from otel_budget._util.faults import log

# The Collector's file receiver cuts lines at 1 MiB by default.
_MAX_LINE_BYTES = 1_000_000

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it does not exist in the child


after_fork(_renew_lock)


class FileSpanExporter(SpanExporter):
    """Writes spans to `trace_dir`, in the format that `otel-budget report` and the Collector read.

    Each exporter in each process has files of its own, named `NAME-TIME-RANDOM.jsonl`, and starts another
    rather than pass `max_bytes`. Nothing is buffered, no file stays open, and no written span is moved or deleted.

    Args:
        trace_dir: The folder, which is made at once.
        name: The start of each file's name.
        max_bytes: The largest size of a file. Only a single span that is larger can pass it.

    Raises:
        OSError: The folder cannot be made. A later failure to write is logged, not raised.
        ValueError: `max_bytes` is not above 0.

    Example:
        provider.add_span_processor(SimpleSpanProcessor(FileSpanExporter("traces")))
    """

    def __init__(self, trace_dir: str | os.PathLike[str], name: str = "traces", *, max_bytes: int = 64 * 2**20) -> None:
        if max_bytes <= 0:
            raise ValueError(f"max_bytes must be above 0, not {max_bytes!r}")
        self._folder = Path(trace_dir).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        # 48 characters of up to four bytes each leave room in a 255-byte file name.
        self._stem = re.sub(r"[^\w-]+", "_", name).strip("_-")[:48] or "traces"
        self._max_bytes = max_bytes
        self._path: Path | None = None
        self._size = 0
        self._pid = 0
        self._failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            for line in self._lines(spans):
                self._append(line)
        except OSError as error:
            if not self._failing:
                log.error("Spans are being lost: cannot write to %s: %s", self._folder, error)
            self._failing = True
            return SpanExportResult.FAILURE
        self._failing = False
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def shutdown(self) -> None:
        """Does nothing, so a span that ends late is still written."""

    def _lines(self, spans: Sequence[ReadableSpan]) -> Iterator[bytes]:
        if not spans:
            return
        line = encode_line(spans)
        parts = len(line) // min(self._max_bytes, _MAX_LINE_BYTES) + 1
        if parts == 1 or len(spans) == 1:
            yield line
            return
        step = max(len(spans) // parts, 1)
        for start in range(0, len(spans), step):
            yield from self._lines(spans[start : start + step])

    def _append(self, line: bytes) -> None:
        with _lock:
            # Forgotten until the write succeeds, so that nothing ever follows half a line.
            path, self._path = self._path, None
            if path is None or self._pid != os.getpid() or self._size + len(line) > self._max_bytes:
                path = self._start_file()
            try:
                with self._open(path) as file:
                    file.write(line)
            except OSError:
                if not self._size:  # or else a full disk would get an empty file for each span
                    with suppress(OSError):
                        path.unlink()
                raise
            self._size += len(line)
            self._path = path

    def _open(self, path: Path) -> BinaryIO:
        try:
            return path.open("ab")
        except FileNotFoundError:  # the folder was cleared away while we ran
            self._folder.mkdir(parents=True, exist_ok=True)
            return path.open("ab")

    def _start_file(self) -> Path:
        self._pid, self._size = os.getpid(), 0
        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        # Random, because containers that share a volume also share process ids.
        return self._folder / f"{self._stem}-{started}-{os.urandom(6).hex()}.jsonl"
