"""The log in an SQLite file: WAL mode, and a full sync at every commit."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eventsourcing.persistence import StoredEvent
from eventsourcing.sqlite import SQLiteAggregateRecorder, SQLiteCursor

from ledger.errors import LedgerError
from ledger.log import deadline
from ledger.log.schema import APPEND_ONLY, CONTENT_OF_AN_ERASED_RUN, create_statements
from ledger.log.schema_parts import SqlDialect
from ledger.log.sqlite_connection import Datastore
from ledger.log.statements import Statement
from ledger.log.store import Store

# Writers wait while a checkpoint waits for a reader, so each attempt is short.
CHECKPOINT_ATTEMPTS, CHECKPOINT_WAIT_MS = 5, 1_000
_FILE_MAGIC = b"SQLite format 3\0"
_REFUSE = f"BEGIN SELECT RAISE(ABORT, '{APPEND_ONLY}'); END"
_TRIGGERS = (
    f"CREATE TRIGGER events_no_update BEFORE UPDATE ON events {_REFUSE}",
    f"CREATE TRIGGER events_no_delete BEFORE DELETE ON events {_REFUSE}",
    # INSERT OR REPLACE deletes a row without firing the trigger above.
    "CREATE TRIGGER events_no_replace BEFORE INSERT ON events WHEN EXISTS (SELECT 1 FROM events "
    "WHERE originator_id = NEW.originator_id AND originator_version = NEW.originator_version) "
    + _REFUSE,
    f"CREATE TRIGGER content_stays_erased BEFORE INSERT ON content WHEN {CONTENT_OF_AN_ERASED_RUN} "
    "BEGIN SELECT RAISE(IGNORE); END",
)


class SQLiteStore(SQLiteAggregateRecorder, Store):
    dialect = SqlDialect(
        id="TEXT",
        blob="BLOB",
        time="TEXT",
        clustered="WITHOUT ROWID",
        now_ms="CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
    )
    remedy = (
        "check that it is a whole ledger file, that you may write to it and to its folder, "
        "and that the disk has room"
    )
    schema_name = "main"
    datastore: Datastore

    def __init__(
        self, path: Path, *, create: bool, read_only: bool, timeout_seconds: float
    ) -> None:
        Store.__init__(self, timeout_seconds)
        self.location = str(path)
        if os.path.isdir(path):
            raise LedgerError(f"{path} is a folder; name a file, such as {path / 'haltledger.db'}")
        if not os.path.exists(path):
            if not create:
                raise self._no_ledger()
            self._make_private(path)
        datastore = Datastore(path, read_only=read_only, timeout_seconds=timeout_seconds)
        super().__init__(datastore, events_table_name="events")
        with self.closed_on_error(), deadline.within(timeout_seconds):
            if not self._is_ledger():
                if not create:
                    raise self._no_ledger()
                self._make_private(path)
                self._create()
            self.read_format()

    def construct_create_table_statements(self) -> list[str]:
        return [*create_statements(self.dialect), *_TRIGGERS]

    def close(self) -> None:
        self.datastore.close()

    def scrub(self) -> None:
        # Not secure_delete, which misses the copies that earlier writes left in freed space.
        with self._explained("rewrite"):
            with self.datastore.connection(self.timeout_seconds) as connection:
                connection.execute("VACUUM")
            for _ in range(CHECKPOINT_ATTEMPTS):
                with self.datastore.connection(CHECKPOINT_WAIT_MS / 1_000) as connection:
                    [(is_busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                if not is_busy:
                    return
                time.sleep(deadline.seconds_to_wait(CHECKPOINT_WAIT_MS / 4_000))
        raise LedgerError(
            f"another connection is in the middle of a transaction on {self.location}, "
            "and still needs its old pages; let it finish, or close it"
        )

    def lock_tables_statements(self, tables: Sequence[str]) -> list[str]:
        return []  # the transaction has the whole file

    def replace_view_statements(self, name: str, definition: str) -> list[str]:
        return [f"DROP VIEW {name}", f"CREATE VIEW {definition}"]

    def copy_rights_statements(self, source: str, target: str) -> list[str]:
        return []  # rights are those of the file

    def _insert_events(
        self, c: SQLiteCursor, stored_events: Sequence[StoredEvent], **kwargs: Any
    ) -> None:
        """Add the hash and the other rows. This hook is private, so eventsourcing is pinned."""
        rows = [tuple(vars(event).values()) for event in stored_events]
        c.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", rows)
        for change in kwargs["changes"]:
            c.execute(*change)

    def _select(self, sql: str, parameters: Sequence[Any]) -> list[tuple[Any, ...]]:
        with self.datastore.connection() as connection:
            if deadline.seconds_left() is not None:
                connection.set_progress_handler(lambda: deadline.seconds_left() == 0, 1_000_000)
            try:
                return connection.execute(sql, parameters).fetchall()
            finally:
                connection.set_progress_handler(None, 0)

    def _execute(self, statements: Sequence[Statement]) -> None:
        with self.datastore.transaction(commit=True) as cursor:
            for statement in statements:
                cursor.execute(*statement)

    @contextmanager
    def _locked(self, streams: Sequence[str]) -> Iterator[None]:
        with self.datastore.transaction(commit=True) as cursor:
            outer, self._transaction.connection = self._transaction.connection, cursor
            try:
                yield
            finally:
                self._transaction.connection = outer

    def _is_ledger(self) -> bool:
        """Whether the file holds a ledger or is empty. Any other database is refused."""
        tables = {name for (name,) in self.select("SELECT name FROM sqlite_master")}
        if tables and "haltledger" not in tables:
            raise LedgerError(
                f"{self.location} is an SQLite database, but not a ledger; name another file"
            )
        return bool(tables)

    def _make_private(self, path: Path) -> None:
        try:
            if not path.exists():
                # No descriptor is opened: closing one would drop this process's locks on the file.
                sqlite3.connect(path.absolute()).close()
            # SQLite takes a file of one byte for an empty database.
            if 0 < path.stat().st_size < len(_FILE_MAGIC):
                raise LedgerError(f"{path} is not a ledger; name another file")
            path.chmod(0o600)
        except (OSError, ValueError, sqlite3.Error) as error:
            raise LedgerError(
                f"cannot create a ledger at {path}: {error}; "
                "check that its folder exists and that you may write there"
            ) from None

    def _create(self) -> None:
        def create_unless_made() -> None:
            if not self._is_ledger():
                self.create_table()
                self.execute([self._format_row()])

        self._retrying("create", lambda: self._select("PRAGMA journal_mode = WAL", ()))
        self.transact((), create_unless_made)
