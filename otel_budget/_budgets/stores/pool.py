"""Threads for store steps that would block their caller."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from otel_budget._util.faults import guard

_MOST_THREADS = 8


class Pool:
    """Unlike the standard library's executor, it still takes jobs after the main thread has ended."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._idle: list[None] = []  # one item for each thread that waits for a job
        self._threads = 0

    def grow(self) -> None:
        self._threads += 1
        with suppress(RuntimeError):  # no thread starts at exit, and those that exist carry on
            threading.Thread(target=self._work, name="otel-budget-store", daemon=True).start()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)
        if self._threads < _MOST_THREADS and self._jobs.qsize() > len(self._idle):
            self.grow()

    def _work(self) -> None:
        while True:
            self._idle.append(None)
            job = self._jobs.get()
            self._idle.pop()
            with guard("working on the quota store"):
                job()
            del job
