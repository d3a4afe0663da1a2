"""Ledgers with no file name: one for tests, and one for an unpacked bundle or a copy's source."""

import sqlite3
from pathlib import Path

from eventsourcing.sqlite import SQLiteAggregateRecorder

from ledger.errors import LedgerError
from ledger.log.deadline import DEFAULT_TIMEOUT_SECONDS
from ledger.log.sqlite import SQLiteStore
from ledger.log.sqlite_connection import Datastore
from ledger.log.store import Store


class _TemporaryDatastore(Datastore):
    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect("", isolation_level=None, check_same_thread=False)

    def disconnect(self) -> None:
        if self.pool.closed:  # and not for a fork: the data lasts only as long as the connection
            super().disconnect()


class _MemoryDatastore(_TemporaryDatastore):
    def _connect(self) -> sqlite3.Connection:
        if self.pool.closed:
            raise LedgerError("this ledger is closed; open a new Ledger")
        self._makes_checkpoints = False
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA temp_store = MEMORY")
        return connection


class MemoryStore(SQLiteStore):
    remedy = "check that the process has memory to spare"

    def __init__(self, timeout_seconds: float) -> None:
        Store.__init__(self, timeout_seconds)
        self.location = ":memory:"
        datastore = _MemoryDatastore(Path("/"), read_only=False, timeout_seconds=timeout_seconds)
        SQLiteAggregateRecorder.__init__(self, datastore, events_table_name="events")
        self._create()
        self.read_format()


class TemporaryStore(SQLiteStore):
    """It starts with no tables. When it grows, SQLite spills it to a file that is unlinked."""

    remedy = "check that TMPDIR has room"

    def __init__(self, location: str) -> None:
        Store.__init__(self, DEFAULT_TIMEOUT_SECONDS)
        self.location = location
        datastore = _TemporaryDatastore(
            Path(), read_only=False, timeout_seconds=self.timeout_seconds
        )
        SQLiteAggregateRecorder.__init__(self, datastore, events_table_name="events")
