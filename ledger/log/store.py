"""What the log needs from a database. Both stores are eventsourcing's per-stream recorders."""

import secrets
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar, NamedTuple, TypeVar

from eventsourcing.persistence import (
    AggregateRecorder,
    IntegrityError,
    OperationalError,
    PersistenceError,
    StoredEvent,
)

from ledger.errors import LedgerError, NoLedger, StoreUnavailable
from ledger.log.content_access import ContentAccess
from ledger.log.deadline import retrying, within
from ledger.log.older_formats import with_stand_ins
from ledger.log.schema import FORMAT_VERSION
from ledger.log.schema_parts import SqlDialect
from ledger.log.statements import Statement, fail_if_changed
from projections.chain import Head, Record

T = TypeVar("T")

DEFAULT_POOL_SIZE = 8


class VersionTaken(LedgerError):
    """The store refused an append, most likely because another writer got there first."""


@dataclass(frozen=True)
class ChainedEvent(StoredEvent):
    """eventsourcing's stored event, with its link in the hash chain."""

    hash: str


class Append(NamedTuple):
    """Events, and the changes that go with them."""

    records: Sequence[Record]
    changes: Sequence[Statement]


@dataclass(frozen=True)
class Excerpt:
    """What a bundle lacks by design, which would be damage in a ledger."""

    unaudited: frozenset[str]  # the streams whose audit needs others that are not here
    without_content: frozenset[str]  # runs, and custody streams, which own kept review notes


class _Transaction(threading.local):
    """The transaction that the calling thread has open inside `locked`."""

    connection: Any = None
    last_record: Record | None = None

    @property
    def is_open(self) -> bool:
        return self.connection is not None


class Store(AggregateRecorder):
    """An open ledger's database, with the same methods on SQLite and PostgreSQL.

    Every method raises `LedgerError`, never a driver's own exception. An outage is tried again
    until the deadline or the timeout, except inside `locked`, and is then a `StoreUnavailable`.
    A subclass reports one as eventsourcing's `OperationalError`.
    """

    dialect: ClassVar[SqlDialect]
    has_server: ClassVar[bool] = False  # with a clock of its own
    remedy: ClassVar[str]  # what to check when the database fails
    location: str  # safe to print
    ledger_id: str
    format: int = FORMAT_VERSION  # as last read; lower in a ledger that is not migrated yet
    excerpt: Excerpt | None = None  # only a bundle is one
    content_access: ContentAccess | None = None  # None where the database's own rights decide
    schema_name: str  # of the schema that holds the tables, quoted for SQL
    # A command's query over a whole ledger may outlast the timeout. An application's may not.
    allows_long_statements = True

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds, self._transaction = timeout_seconds, _Transaction()
        # By which queries tell that an approval has expired.
        self.clock: Callable[[], datetime] = lambda: datetime.now(UTC)

    def append(self, records: Sequence[Record], changes: Sequence[Statement]) -> None:
        """Commit events and the changes that go with them, all or nothing."""
        # One order for all writers, so that two appends cannot wait for each other.
        events = [ChainedEvent(*record) for record in sorted(records)]

        def insert() -> None:
            try:
                self.insert_events(events, changes=changes)
            except IntegrityError as error:
                raise VersionTaken(self._explain("write to", error)) from None

        self._retrying("write to", insert)
        if records and self._transaction.is_open:
            self._transaction.last_record = records[-1]

    def append_if_unchanged(self, append: Append, versions: Mapping[str, int]) -> None:
        """Append, unless one of these other streams has gone past its version."""
        changes = [*append.changes, *(fail_if_changed(*each) for each in versions.items())]
        guarded = append._replace(changes=changes)
        self._retrying("write to", lambda: self._append_holding(list(versions), guarded))

    def read_then_append(
        self,
        streams: Sequence[str],
        queries: Mapping[str, Statement],
        decide: Callable[[dict[str, list[Record]]], Iterable[Append]],
    ) -> None:
        """Lock streams, give `decide` the records that each query finds, and commit its appends."""
        with self.locked(*streams):
            found = {key: list(map(Record._make, self.select(*q))) for key, q in queries.items()}
            for append in decide(found):
                self.append(*append)

    def select(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        adapted = self.adapted_query(sql)
        return self._retrying("read", lambda: self._select(adapted, parameters))

    def adapted_query(self, sql: str) -> str:
        """A query for the current format, reworded if this ledger has an older one."""
        if self.format == FORMAT_VERSION:
            return sql
        adapted = with_stand_ins(sql, self.format, self.dialect, self.schema_name)
        if adapted == sql:
            return sql
        # Another process may have migrated the ledger since, and filled what we would stand in for.
        return with_stand_ins(sql, self.read_format(), self.dialect, self.schema_name)

    def execute(self, statements: Iterable[Statement]) -> None:
        """Commit changes that go with no event. They must be safe to repeat."""
        listed = list(statements)
        self._retrying("write to", lambda: self._execute(listed))

    def holds(self, record: Record) -> bool:
        """Whether this very record is in the log: a commit can succeed and its answer be lost."""
        return self.has_reached(record.stream, record.head)

    def has_reached(self, stream: str, head: Head) -> bool:
        sql = "SELECT hash FROM events WHERE originator_id = ? AND originator_version = ?"
        return not head.version or self.select(sql, (stream, head.version)) == [(head.hash,)]

    @contextmanager
    def locked(self, *streams: str) -> Iterator[None]:
        """Make this thread's reads and writes one transaction, alone among those on `streams`."""
        with self._explained("write to"), ExitStack() as transaction:
            self._retrying("write to", lambda: transaction.enter_context(self._locked(streams)))
            yield

    def transact(self, streams: Sequence[str], work: Callable[[], T]) -> T:
        """Do `work` inside `locked`, and again after an outage, unless its events were committed.

        So `work` must change nothing but the database.
        """
        unanswered: list[tuple[Record, T]] = []

        def attempt() -> T:
            with self.locked(*streams):
                for record, result in reversed(unanswered):
                    if self.holds(record):
                        return result
                self._transaction.last_record = None
                result = work()
                if (last := self._transaction.last_record) is not None:
                    unanswered.append((last, result))
                return result

        return retrying(attempt, self.timeout_seconds)

    def read_format(self) -> int:
        """Learn the ledger's format and id. A format that this release does not know is refused."""
        sql = "SELECT format, id FROM haltledger"
        rows = self._retrying("read", lambda: self._select(sql, ()))
        if len(rows) != 1:
            raise LedgerError(
                f"the table haltledger in {self.location} has {len(rows)} rows instead of one; "
                "restore the ledger from a backup"
            )
        found, self.ledger_id = rows[0][0], str(rows[0][1])  # in SQLite, an edit can leave bytes
        if found not in range(1, FORMAT_VERSION + 1):
            raise LedgerError(
                f"the ledger at {self.location} has format {found}, and this release reads "
                f"formats 1 to {FORMAT_VERSION}; upgrade haltledger"
            )
        self.format = int(found)
        return self.format

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def scrub(self) -> None:
        """Remove the bytes of deleted rows from whatever files are ours."""

    def forget_samples_statements(self) -> list[str]:
        """SQL that takes personal data out of the planner's statistics, where they hold values."""
        return []

    @abstractmethod
    def lock_tables_statements(self, tables: Sequence[str]) -> list[str]:
        """SQL that keeps everybody else out of these tables and views, inside `locked`."""

    @abstractmethod
    def replace_view_statements(self, name: str, definition: str) -> list[str]:
        """SQL that gives a view a new definition, and keeps its grants."""

    @abstractmethod
    def copy_rights_statements(self, source: str, target: str) -> list[str]:
        """SQL that gives the table `target` the owner and the grants of `source`."""

    @abstractmethod
    def _select(self, sql: str, parameters: Sequence[Any]) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def _execute(self, statements: Sequence[Statement]) -> None: ...

    @abstractmethod
    def _locked(self, streams: Sequence[str]) -> AbstractContextManager[object]: ...

    def _append_holding(self, streams: Sequence[str], append: Append) -> None:
        """Append, as the only writer of these other streams too."""
        with self._locked(streams):
            self.append(*append)

    @staticmethod
    def _format_row() -> Statement:
        row = (FORMAT_VERSION, secrets.token_hex(16))
        return Statement("INSERT INTO haltledger (format, id) VALUES (?, ?)", row)

    def _no_ledger(self) -> NoLedger:
        return NoLedger(
            f"there is no ledger at {self.location}; name yours with --db or HALTLEDGER_DB, "
            "or make one with: haltledger demo"
        )

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _retrying(self, action: str, work: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return work()
            except PersistenceError as error:
                raise self._failure(action, error) from None

        with nullcontext() if self.allows_long_statements else within(self.timeout_seconds):
            if self._transaction.is_open:
                return attempt()  # nothing can mend a transaction from within
            return retrying(attempt, self.timeout_seconds)

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except PersistenceError as error:
            raise self._failure(action, error) from None

    def _failure(self, action: str, error: PersistenceError) -> LedgerError:
        kind = StoreUnavailable if isinstance(error, OperationalError) else LedgerError
        return kind(self._explain(action, error))

    @contextmanager
    def _conflict_explained(self) -> Iterator[None]:
        try:
            yield
        except IntegrityError as error:
            raise VersionTaken(self._explain("write to", error)) from None

    def _explain(self, action: str, error: Exception) -> str:
        cause = str(error).strip().partition("\n")[0]
        return f"cannot {action} the ledger at {self.location}: {cause}; {self.remedy}"
