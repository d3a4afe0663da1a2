"""A ledger that lives in one object's memory, for tests."""

import sqlite3
from pathlib import Path

from eventsourcing.sqlite import SQLiteAggregateRecorder

from ledger.errors import LedgerError
from ledger.log.sqlite import SQLiteStore
from ledger.log.sqlite_connection import Datastore
from ledger.log.store import Store


class _MemoryDatastore(Datastore):
    def _connect(self) -> sqlite3.Connection:
        if self.pool.closed:
            raise LedgerError("this ledger is closed; open a new Ledger")
        self._makes_checkpoints = False
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA temp_store = MEMORY")
        return connection

    def disconnect(self) -> None:
        if self.pool.closed:  # and not for a fork: the data lasts only as long as the connection
            super().disconnect()


class MemoryStore(SQLiteStore):
    remedy = "check that the process has memory to spare"

    def __init__(self, timeout_seconds: float) -> None:
        Store.__init__(self, timeout_seconds)
        self.location = ":memory:"
        datastore = _MemoryDatastore(Path("/"), read_only=False, timeout_seconds=timeout_seconds)
        SQLiteAggregateRecorder.__init__(self, datastore, events_table_name="events")
        self._create()
        self.read_format()
