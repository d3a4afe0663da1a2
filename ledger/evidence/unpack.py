"""Unpack a bundle into a ledger that has no file name, so that nothing of it can be left behind."""

import sqlite3
from pathlib import Path
from typing import TextIO

from eventsourcing.sqlite import SQLiteAggregateRecorder

from ledger.evidence import bundle
from ledger.evidence.files import SignedCheckpoint, reading
from ledger.log.deadline import DEFAULT_TIMEOUT_SECONDS
from ledger.log.schema import FORMAT_VERSION, create_statements
from ledger.log.sqlite import SQLiteStore
from ledger.log.sqlite_connection import Datastore
from ledger.log.store import Store
from ledger.log.streams import is_run
from projections.evidence.checkpoint import origin_of


class UnnamedDatastore(Datastore):
    """In memory. When it grows, SQLite spills it to a file that it has already unlinked."""

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect("", isolation_level=None, check_same_thread=False)

    def disconnect(self) -> None:
        if self.pool.closed:  # and not for a fork: the data lasts only as long as the connection
            super().disconnect()


class BundleStore(SQLiteStore):
    """A bundle's lines as they stand. Trust none of it until `check_bundle` has passed it."""

    remedy = "check that TMPDIR has room"
    header: bundle.Header
    signed: SignedCheckpoint | None
    matches_checksum: bool

    def __init__(self, path: Path, opened: TextIO | None = None) -> None:
        Store.__init__(self, DEFAULT_TIMEOUT_SECONDS)
        self.location = str(path)
        self.streams: dict[str, bundle.StreamLine] = {}
        self.entries: list[bundle.EntryLine] = []
        datastore = UnnamedDatastore(path, read_only=False, timeout_seconds=self.timeout_seconds)
        SQLiteAggregateRecorder.__init__(self, datastore, events_table_name="events")
        with self.closed_on_error(), self._explained("unpack"), datastore.connection() as database:
            database.executescript(";".join([*create_statements(self.dialect), "BEGIN"]))
            self._load(path, opened, database)
            origin = self.signed.checkpoint.origin if self.signed else ""
            self.ledger_id = origin.removeprefix(origin_of(""))
            _insert(database, "haltledger", FORMAT_VERSION, self.ledger_id)
            database.commit()

    @property
    def has_content(self) -> bool:
        return bool(self.header.content) or any(each.secret for each in self.streams.values())

    def _load(self, path: Path, opened: TextIO | None, database: sqlite3.Connection) -> None:
        with reading(
            path, "usable bundle", "give a whole file, as `export` wrote it", opened
        ) as file:
            lines, checksum = bundle.read_lines(file), bundle.Checksum()
            _, header = next(lines, (0, None))
            if not isinstance(header, bundle.Header):
                raise ValueError("it does not begin like one")
            self.header, self.signed = header, _parsed(header.checkpoint)
            checksum.add(header)
            for number, line in lines:
                if isinstance(line, bundle.End) and next(lines, None) is None:
                    if line.streams != len(self.streams):
                        held = len(self.streams)
                        raise ValueError(f"it holds {held} of its {line.streams} streams")
                    due = checksum.hex() if header.format > 1 else None
                    self.matches_checksum = line.checksum == due
                    return
                checksum.add(line)
                try:
                    self._add(number, line, database)
                except sqlite3.IntegrityError:
                    raise ValueError(f"line {number} repeats an earlier record") from None
            raise ValueError("its end was cut off")

    def _add(self, number: int, line: bundle.Line, database: sqlite3.Connection) -> None:
        stream = next(reversed(self.streams), None)
        match line:
            case bundle.StreamLine() if line.id in self.streams:
                raise ValueError(f"line {number} repeats an earlier record")
            case bundle.StreamLine() if is_run(line.id) or not line.selected:
                self.streams[line.id] = line
                if line.secret is not None:
                    _insert(database, "secrets", line.id, bytes.fromhex(line.secret), None)
            case bundle.EventLine() if stream is not None:
                data = line.data.encode()
                _insert(database, "events", stream, line.version, line.type, data, line.hash)
            case bundle.ContentLine() if stream is not None:
                row = (stream, line.digest, line.form, line.data.encode())
                _insert(database, "content (run_id, digest, form, data)", *row)
            case bundle.EntryLine():
                self.entries.append(line)
            case _:
                raise ValueError(f"line {number} is out of place")


def _parsed(checkpoint: str | None) -> SignedCheckpoint | None:
    try:
        return None if checkpoint is None else SignedCheckpoint.parse(checkpoint)
    except ValueError as error:
        raise ValueError(f"its checkpoint is damaged ({error})") from None


def _insert(database: sqlite3.Connection, table: str, *row: object) -> None:
    database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)
