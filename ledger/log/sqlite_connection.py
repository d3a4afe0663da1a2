"""A process's connection to an SQLite ledger, which one thread uses at a time."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from eventsourcing.persistence import IntegrityError, OperationalError, PersistenceError
from eventsourcing.sqlite import SQLiteCursor, SQLiteDatastore

from ledger.errors import LedgerError
from ledger.forks import on_fork
from ledger.log import deadline

# One try at the file's lock. Other threads get the connection between tries.
_BUSY_SECONDS = 0.25
_CHECKPOINT_AT_BYTES = 4 * 2**20
_OUTAGES = (
    "database is locked",
    "database table is locked",
    "locking protocol",
    "disk I/O error",
    "database or disk is full",
    "interrupted",
)


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    """Whether a checkpoint that races with a commit can lose it: sqlite.org/wal.html#walresetbug"""
    return version < {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))


class _FileStamps(NamedTuple):
    """The size and time of change of a ledger's three files. None is a file that is not there."""

    main: tuple[int, int] | None
    wal: tuple[int, int] | None
    shm: tuple[int, int] | None


def _file_stamps(path: Path) -> _FileStamps:
    def stamp(suffix: str) -> tuple[int, int] | None:
        try:
            status = os.stat(f"{path}{suffix}")
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns

    return _FileStamps(stamp(""), stamp("-wal"), stamp("-shm"))


class Datastore(SQLiteDatastore):
    """The connection under eventsourcing's recorder. One is enough: SQLite has one writer."""

    def __init__(self, path: Path, *, read_only: bool, timeout_seconds: float) -> None:
        uri = f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rw'}"
        super().__init__(uri, originator_id_type="text")
        self.connection_lock, self._timeout_seconds = threading.RLock(), timeout_seconds
        self._connection: sqlite3.Connection | None = None
        self._checkpointer: sqlite3.Connection | None = None
        self._busy_ms: int | None = None
        self._is_writing = False
        self._path, self._is_read_only = path.resolve(), read_only
        self._unlocked_files: _FileStamps | None = None  # as they were, if we read without locks
        self._wal = f"{path.resolve()}-wal"
        self._makes_checkpoints = has_wal_reset_bug(sqlite3.sqlite_version_info)
        _datastores.add(self)

    @contextmanager
    def connection(self, busy_seconds: float = _BUSY_SECONDS) -> Iterator[sqlite3.Connection]:
        if not self.connection_lock.acquire(
            timeout=deadline.seconds_to_wait(self._timeout_seconds)
        ):
            raise OperationalError("another thread kept the connection for too long")
        try:
            if self._has_changed_unlocked():
                self.disconnect()
            connection = self._connection = self._connection or self._connect()
            if self._is_writing and not connection.in_transaction:
                raise OperationalError("the transaction was rolled back after a failure")
            if (busy_ms := int(deadline.seconds_to_wait(busy_seconds) * 1_000)) != self._busy_ms:
                connection.execute(f"PRAGMA busy_timeout = {busy_ms}")
                self._busy_ms = busy_ms
            yield connection
            if self._has_changed_unlocked():
                raise OperationalError("the file changed while it was read")
        except sqlite3.IntegrityError as error:
            raise IntegrityError(error) from error
        except sqlite3.Error as error:
            is_outage = str(error).startswith(_OUTAGES) or self._has_changed_unlocked()
            raise (OperationalError if is_outage else PersistenceError)(error) from error
        finally:
            if self.pool.closed and not self._is_writing:
                self.disconnect()
            self.connection_lock.release()

    @contextmanager
    def transaction(self, *, commit: bool) -> Iterator[SQLiteCursor]:
        with self.connection() as connection:
            if not commit:
                yield SQLiteCursor(connection.cursor())
            elif self._is_writing:
                yield from _savepoint(connection)
            else:
                try:
                    # A plain BEGIN that later writes fails at once on a busy file, with no wait.
                    cursor = connection.execute("BEGIN IMMEDIATE")
                    self._is_writing = True
                    yield SQLiteCursor(cursor)
                    if not connection.in_transaction:
                        raise OperationalError("the transaction was rolled back after a failure")
                    connection.commit()
                finally:
                    self._is_writing = False
                    connection.rollback()
                if self._makes_checkpoints:
                    # The commit stands whatever happens here, and the next one tries again.
                    with suppress(sqlite3.Error, OSError):
                        self._checkpoint_if_due(connection)

    def disconnect(self) -> None:
        with self.connection_lock:
            for connection in filter(None, (self._checkpointer, self._connection)):
                connection.close()
            self._connection = self._checkpointer = self._busy_ms = None

    def close(self) -> None:
        """Disconnect. A thread that keeps the connection past the timeout does so when done."""
        super().close()
        if self.connection_lock.acquire(timeout=deadline.seconds_to_wait(self._timeout_seconds)):
            try:
                self.disconnect()
            finally:
                self.connection_lock.release()

    def _checkpoint_if_due(self, connection: sqlite3.Connection) -> None:
        """Move the WAL into the file under the write lock, so that no commit can race with it."""
        if os.path.getsize(self._wal) > _CHECKPOINT_AT_BYTES:
            self._checkpointer = self._checkpointer or self._connect()
            try:
                connection.execute("BEGIN IMMEDIATE")
                self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            finally:
                connection.rollback()

    def _has_changed_unlocked(self) -> bool:
        return self._unlocked_files is not None and self._unlocked_files != _file_stamps(self._path)

    def _connect(self) -> sqlite3.Connection:
        if self.pool.closed:
            raise LedgerError("this ledger is closed; open a new Ledger")
        uri, self._unlocked_files = self.pool.db_name, None
        if self._is_read_only and not os.access(self._path.parent, os.W_OK):
            # SQLite's locks need the -wal and -shm files, and it cannot make them here. Without
            # them nobody is writing, so we read without locks and watch for a writer's arrival.
            files = _file_stamps(self._path)
            if not (files.wal and files.shm):
                uri += "&vfs=unix-none" if files.wal else "&immutable=1"
                self._unlocked_files = files
        connection = sqlite3.connect(
            uri,
            uri=True,
            timeout=deadline.seconds_to_wait(_BUSY_SECONDS),
            isolation_level=None,
            check_same_thread=False,
        )
        if self._unlocked_files:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # the WAL's index is in memory
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        if self._makes_checkpoints:
            # With that limit, the file's size says whether a checkpoint is due.
            connection.executescript(
                f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {_CHECKPOINT_AT_BYTES}"
            )
        return connection


def _savepoint(connection: sqlite3.Connection) -> Iterator[SQLiteCursor]:
    """A part of a transaction, so that a refused append inside `locked` leaves nothing."""
    try:
        yield SQLiteCursor(connection.execute("SAVEPOINT part"))
    except sqlite3.IntegrityError:
        connection.execute("ROLLBACK TO part")
        raise
    connection.execute("RELEASE part")


# A child that inherits an open connection believes that it holds the parent's file locks, which can
# corrupt the file. So none is open during a fork, and each side connects again when it needs to.
_datastores: weakref.WeakSet[Datastore] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.paused = sorted(_datastores, key=id)
    for datastore in _forking.paused:
        datastore.connection_lock.acquire()
        datastore.disconnect()


def _after_fork() -> None:
    while _forking.paused:
        _forking.paused.pop().connection_lock.release()


on_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
