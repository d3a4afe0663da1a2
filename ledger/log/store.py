"""What the log needs from a database. Both stores extend eventsourcing's per-stream recorders."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from eventsourcing.persistence import (
    AggregateRecorder,
    IntegrityError,
    PersistenceError,
    StoredEvent,
)

from ledger.errors import LedgerError, NoLedger
from ledger.log.deadline import DEFAULT_TIMEOUT_SECONDS
from ledger.log.schema import FORMAT_VERSION, Dialect
from ledger.log.statements import Statement
from projections.chain import Record

# The lock that keeps out every writer.
WHOLE_LOG = "*"


class VersionTaken(LedgerError):
    """The store refused an append, most likely because another writer got there first."""


@dataclass(frozen=True)
class ChainedEvent(StoredEvent):
    hash: str


class Store(AggregateRecorder):
    """Every method raises `LedgerError`, never a driver's own exception."""

    dialect: ClassVar[Dialect]
    has_server: ClassVar[bool] = False  # with a clock of its own
    remedy: ClassVar[str]  # what to check when the database fails
    location: str  # safe to print
    ledger_id: str
    timeout_seconds = DEFAULT_TIMEOUT_SECONDS

    def append(self, records: Sequence[Record], changes: Sequence[Statement]) -> None:
        """Commit events and the changes that go with them, all or nothing."""
        # One order for all writers, so that two appends cannot wait for each other.
        events = [ChainedEvent(*record) for record in sorted(records)]
        try:
            self.insert_events(events, changes=changes)
        except IntegrityError as error:
            raise VersionTaken(self._explain("write to", error)) from None
        except PersistenceError as error:
            raise LedgerError(self._explain("write to", error)) from None

    def select(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        with self._explained("read"):
            return self._select(sql, parameters)

    def execute(self, statements: Iterable[Statement]) -> None:
        """Commit changes that go with no event. They must be safe to repeat."""
        with self._explained("write to"):
            self._execute(list(statements))

    @contextmanager
    def locked(self, *streams: str) -> Iterator[None]:
        """Make this thread's reads and writes one transaction, alone among those on `streams`."""
        with self._explained("write to"), self._locked(streams):
            yield

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def scrub(self) -> None:
        """Remove the bytes of deleted rows from whatever files are ours."""

    @abstractmethod
    def _select(self, sql: str, parameters: Sequence[Any]) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def _execute(self, statements: Sequence[Statement]) -> None: ...

    @abstractmethod
    def _locked(self, streams: Sequence[str]) -> AbstractContextManager[object]: ...

    @staticmethod
    def _format_row() -> Statement:
        row = (FORMAT_VERSION, secrets.token_hex(16))
        return Statement("INSERT INTO haltledger (format, id) VALUES (?, ?)", row)

    def _check_format(self) -> None:
        rows = self.select("SELECT format, id FROM haltledger")
        if len(rows) != 1:
            raise LedgerError(
                f"the table haltledger in {self.location} has {len(rows)} rows instead of one; "
                "restore the ledger from a backup"
            )
        version, self.ledger_id = rows[0]
        if version != FORMAT_VERSION:
            raise LedgerError(
                f"the ledger at {self.location} has format {version}, and this release reads "
                f"format {FORMAT_VERSION}; upgrade haltledger"
            )

    def _no_ledger(self) -> NoLedger:
        return NoLedger(
            f"there is no ledger at {self.location}; name yours with --db or HALTLEDGER_DB, "
            "or make one with: haltledger demo"
        )

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except PersistenceError as error:
            raise LedgerError(self._explain(action, error)) from None

    def _explain(self, action: str, error: Exception) -> str:
        cause = str(error).strip().partition("\n")[0]
        return f"cannot {action} the ledger at {self.location}: {cause}; {self.remedy}"
