"""Unpack a bundle into a ledger that has no file name, so that nothing of it can be left behind."""

import sqlite3
from pathlib import Path
from typing import TextIO

from ledger.evidence import bundle
from ledger.evidence.files import SignedCheckpoint, reading
from ledger.log.memory import TemporaryStore
from ledger.log.schema import FORMAT_VERSION, create_statements
from ledger.log.streams import is_run
from projections.evidence.checkpoint import origin_of


class BundleStore(TemporaryStore):
    """A bundle's lines as they stand. Trust none of it until `check_bundle` has passed it."""

    header: bundle.Header
    signed: SignedCheckpoint | None
    matches_checksum: bool

    def __init__(self, path: Path, opened: TextIO | None = None) -> None:
        super().__init__(str(path))
        self.streams: dict[str, bundle.StreamLine] = {}
        self.entries: list[bundle.EntryLine] = []
        with (
            self.closed_on_error(),
            self._explained("unpack"),
            self.datastore.connection() as database,
        ):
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
