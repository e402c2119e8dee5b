"""Finds OTLP JSON lines files, streams spans out of them, and keeps a list of what could not be read."""

from __future__ import annotations

import gc
import multiprocessing
import os
import re
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from otel_budget._telemetry.trace_files.parts import PART_BYTES, Batch, Converter, Part, read_part, split

T = TypeVar("T")

MAX_DAMAGE_LISTED = 1000
# Below this much input, starting worker processes takes longer than they save.
PARALLEL_BYTES = 100 * 2**20

_MAX_WORKERS = 4  # the main process cannot keep up with more
_TRACE_FILE = re.compile(r"\.(jsonl?|ndjson)([.-]\d+)?(\.gz)?$", re.IGNORECASE)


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
        found: dict[str, Path] = {}
        for path in paths:
            for file in self._search(path) if path.is_dir() else [path]:
                found.setdefault(os.path.realpath(file), file)
        self.files = list(found.values())
        self.skipped = [file for file in self.skipped if os.path.realpath(file) not in found]
        self.size = sum(file.stat().st_size for file in self.files)

    def read(self, converter: Converter[T], advance: Callable[[int], None]) -> Iterator[bytes]:
        """Yield each batch of spans as the converter packs it, in the order of the files.

        `advance` is called with the number of bytes read since its last call.
        """
        parts = (part for path in self.files for part in split(path))
        workers = min(os.cpu_count() or 1, _MAX_WORKERS) if self.size >= PARALLEL_BYTES else 1
        results = (
            _read_in_parallel(parts, converter, workers)
            if workers > 1
            else ((part, read_part(part, converter)) for part in parts)
        )
        lines_before = 0
        for part, batches in results:
            if part.start == 0:
                lines_before = 0
            for batch in batches:
                for line, reason in batch.damage.items():
                    self._note_damage(part.path, lines_before + line, reason)
                lines_before += batch.lines
                self.spans += batch.spans
                advance(batch.size)
                yield batch.packed

    def _search(self, folder: Path) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self._note_damage(Path(error.filename), 1, f"cannot be read: {error.strerror}")

        for parent, folders, names in os.walk(folder, onerror=unreadable):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                if _TRACE_FILE.search(file.name) and file.is_file():
                    yield file
                else:
                    self.skipped.append(file)

    def _note_damage(self, path: Path, number: int, reason: str) -> None:
        self.damaged_lines += 1
        last = self.damage[-1] if self.damage else None
        if last and (last.file, last.last_line, last.reason) == (str(path), number - 1, reason):
            last.last_line = number
        elif len(self.damage) < MAX_DAMAGE_LISTED:
            self.damage.append(Damage(str(path), number, number, reason))


def _read_in_parallel(
    parts: Iterable[Part], converter: Converter[T], workers: int
) -> Iterator[tuple[Part, Iterable[Batch]]]:
    """Yield each part with its batches, in order, while worker processes read a few parts ahead."""
    ahead: deque[tuple[Part, Future[list[Batch]] | None]] = deque()

    def take() -> tuple[Part, Iterable[Batch]]:
        part, future = ahead.popleft()
        return part, future.result() if future else read_part(part, converter)

    # Forking is not safe here, since the progress bar has a thread.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        for part in parts:
            # A worker returns a whole part at once, so one of unknown size (a pipe) or a huge one is streamed here.
            fits = 0 < part.size <= 2 * PART_BYTES
            ahead.append((part, pool.submit(_read_whole, part, converter) if fits else None))
            if len(ahead) > 2 * workers:
                yield take()
        while ahead:
            yield take()


def _read_whole(part: Part, converter: Converter[T]) -> list[Batch]:
    return list(read_part(part, converter))


def _start_worker() -> None:
    """Leave Ctrl-C to the main process, and exit with it even if it is killed."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    gc.set_threshold(50_000)  # by default the garbage collector would scan each batch several times
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
