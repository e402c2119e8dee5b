"""A process's connection to the SQLite file: opening, locking, checkpoints and forks."""

from __future__ import annotations

import os
import random
import sqlite3
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from otel_budget._budgets.stores.sqlite_rows import APPLICATION_ID, SCHEMA, VERSION
from otel_budget._budgets.stores.sqlite_steps import Step
from otel_budget._budgets.stores.store import StoreFailure, WouldBlock

T = TypeVar("T")

_MAX_WAIT = 5.0
_MAX_PAUSE = 2.0  # how long a process that is killed during a checkpoint holds up the others
_WAL_BYTES = 16 * 2**20
_SETTINGS = (
    "synchronous = NORMAL",
    "wal_autocheckpoint = 0",
    "cache_size = -32768",  # at most, in KiB: the accounts of some 100,000 users
    f"journal_size_limit = {_WAL_BYTES}",
)
_STEPS_PER_WAL_CHECK = 100


class _Busy(Exception):
    """Another connection has the file."""


class File:
    _step: Step
    _others_writes: object  # changes when another connection commits

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._cursor: sqlite3.Cursor | None = None
        self._steps_to_wal_check = 0
        self._changes_at_checkpoint = 0
        self._wal_path = ""
        with _files_lock:
            _files.add(self)

    def run(self, wait: bool, work: Callable[[Step], T], checkpoint: bool = False) -> T:
        """Apply `work` in one transaction, after a checkpoint if one is asked for or due."""
        if self._pid != os.getpid():
            self._leave_parent()
        deadline = time.monotonic() + _MAX_WAIT
        if self._lock.acquire(False) or (wait and self._lock.acquire(True, _MAX_WAIT)):
            try:
                while True:
                    try:
                        cursor = self._cursor
                        if cursor is None or self._steps_to_wal_check <= 0 or checkpoint:
                            cursor = self._looked_after(wait, checkpoint)
                        self._steps_to_wal_check -= 1
                        return self._transact(cursor, work)
                    except (_Busy, sqlite3.Error, OSError, OverflowError, struct.error) as error:
                        if not _is_busy(error):
                            self._disconnect()
                            raise StoreFailure(f"The quota store {self._path} cannot be used: {error}") from error
                    if not wait or time.monotonic() > deadline:
                        break
                    # SQLite's own waiting backs off to 100 ms, which starves whoever has waited longest.
                    time.sleep(_jitter.uniform(0.0002, 0.002))
            finally:
                self._lock.release()
        if wait:
            raise StoreFailure(f"The quota store {self._path} stayed locked for {_MAX_WAIT:g} s")
        raise WouldBlock

    def tidy(self) -> None:
        stop = time.monotonic() + 0.5
        while self.run(True, Step.sweep) and time.monotonic() < stop:
            time.sleep(0.002)  # lets waiting calls in
        self.run(True, lambda _: None, checkpoint=True)

    def close(self) -> None:
        self._leave_parent()
        with self._lock:
            self._disconnect()

    def _looked_after(self, wait: bool, checkpoint: bool) -> sqlite3.Cursor:
        """An open connection whose log has room. Both take time, so a step that must not wait leaves them."""
        if self._cursor is None and not wait:
            raise _Busy
        cursor = self._connected()
        if checkpoint or os.stat(self._wal_path).st_size > _WAL_BYTES:
            if not wait:
                raise _Busy
            self._checkpoint(cursor)
        self._steps_to_wal_check = max(self._steps_to_wal_check, _STEPS_PER_WAL_CHECK)
        return cursor

    def _transact(self, cursor: sqlite3.Cursor, work: Callable[[Step], T]) -> T:
        step = self._step
        try:
            cursor.execute("BEGIN IMMEDIATE")
            step.now = time.time()
            others_writes = cursor.execute("PRAGMA data_version").fetchone()
            if others_writes != self._others_writes:
                step.forget()
                self._check_meta(cursor, step.now)
                self._others_writes = others_writes
            result = work(step)
            step.save()
            cursor.execute("COMMIT")
        except BaseException:
            step.forget()
            cursor.connection.rollback()
            raise
        if step.on_commit is not None:
            on_commit, step.on_commit = step.on_commit, None
            on_commit()
        return result

    def _check_meta(self, cursor: sqlite3.Cursor, now: float) -> None:
        version, paused_at = cursor.execute("SELECT version, paused_at FROM meta").fetchone()
        if version != VERSION:
            raise self._other_version(version)
        if paused_at <= now < paused_at + _MAX_PAUSE:
            raise _Busy

    def _checkpoint(self, cursor: sqlite3.Cursor) -> None:
        """Empty the write-ahead log, with other writers paused.

        The first write to an emptied log syncs it to disk. The pause makes that write ours, not an event loop's.
        """
        if cursor.connection.total_changes == self._changes_at_checkpoint:
            return
        self._transact(cursor, Step.pause)
        stop = time.monotonic() + 0.1
        while (blocked := cursor.execute("PRAGMA wal_checkpoint(RESTART)").fetchone()[0]) and time.monotonic() < stop:
            time.sleep(0.0005)
        if blocked:  # by a long reader, such as a backup, so don't try again at once
            self._steps_to_wal_check = 10 * _STEPS_PER_WAL_CHECK
        cursor.execute("PRAGMA busy_timeout = 1000")
        try:
            cursor.execute("UPDATE meta SET paused_at = 0")
        finally:
            cursor.execute("PRAGMA busy_timeout = 0")
        self._changes_at_checkpoint = cursor.connection.total_changes

    def _connected(self) -> sqlite3.Cursor:
        if self._cursor is None:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            connection = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
            cursor = connection.cursor()
            try:
                self._prepare(cursor)
            except BaseException:
                cursor.close()
                connection.close()
                raise
            self._cursor, self._step, self._others_writes = cursor, Step(cursor), None
            self._wal_path = f"{self._path.resolve()}-wal"
            self._steps_to_wal_check = self._changes_at_checkpoint = 0
        return self._cursor

    def _prepare(self, cursor: sqlite3.Cursor) -> None:
        if self._is_empty(cursor):
            cursor.execute("PRAGMA page_size = 1024")  # a step logs each page that it changes
        if cursor.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise sqlite3.OperationalError("its file system does not support write-ahead logging")
        for setting in _SETTINGS:
            cursor.execute(f"PRAGMA {setting}").fetchall()
        cursor.execute("BEGIN IMMEDIATE")
        if self._is_empty(cursor):
            for statement in SCHEMA:
                cursor.execute(statement)
        # Takes the sync of a new log's first write, and sweeps for programs that end before their first tidy().
        step = Step(cursor)
        step.now = time.time()
        cursor.execute("UPDATE meta SET opened_at = ?", (step.now,))
        step.sweep()
        cursor.execute("COMMIT")

    def _is_empty(self, cursor: sqlite3.Cursor) -> bool:
        """Raises unless the file is empty or in our format."""
        identify = "SELECT application_id, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"
        application, tables = cursor.execute(identify).fetchone()
        if not application and not tables:
            return True
        if application != APPLICATION_ID:
            raise StoreFailure(f"{self._path} is another program's database. Give the quota store a file of its own.")
        (version,) = cursor.execute("SELECT max(version) FROM meta").fetchone()
        if version != VERSION:
            raise self._other_version(version)
        return False

    def _other_version(self, version: object) -> StoreFailure:
        return StoreFailure(
            f"The quota store {self._path} has format {version!r}, and this release reads format {VERSION}. "
            "Upgrade otel-budget."
        )

    def _disconnect(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor is not None:
            with suppress(sqlite3.Error):
                cursor.close()
                cursor.connection.close()

    def _leave_parent(self) -> None:
        """For servers that fork in C, past Python's hooks. The idle connection has none of the parent's locks here."""
        if self._pid != os.getpid():
            with _files_lock:
                if self._pid != os.getpid():
                    self._lock = threading.Lock()
                    self._disconnect()
                    self._pid = os.getpid()


def _is_busy(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, _Busy) or code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


_jitter = random.SystemRandom()  # differs between forks, and leaves the app's seeded generator alone
_files: weakref.WeakSet[File] = weakref.WeakSet()
_files_lock = threading.RLock()
_forking: list[File] = []


def _before_fork() -> None:
    # SQLite notes its file locks in memory. A child would inherit the notes without the locks, so carry nothing over.
    _files_lock.acquire()
    for file in list(_files):
        file._leave_parent()
        file._lock.acquire()
        _forking.append(file)
        file._disconnect()


def _after_fork() -> None:
    while _forking:
        _forking.pop()._lock.release()
    _files_lock.release()


def _after_fork_in_child() -> None:
    global _files_lock
    _files_lock = threading.RLock()
    _forking.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
