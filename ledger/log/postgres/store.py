"""The log in PostgreSQL.

An append takes one round trip. It locks only its own streams and rows, so unrelated runs never wait
for each other. Every setting and lock lasts for one transaction, so a pooler may share the session.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from hashlib import blake2b
from itertools import chain
from typing import Any
from uuid import UUID

import psycopg
from eventsourcing.persistence import StoredEvent

from ledger.errors import LedgerError
from ledger.log import deadline
from ledger.log.postgres import statistics, table_locks
from ledger.log.postgres.address import parse_url
from ledger.log.postgres.connection import Connection, Rows
from ledger.log.postgres.failures import classified
from ledger.log.postgres.pool import Pool
from ledger.log.postgres.search_path import find_place
from ledger.log.postgres.stalled_sessions import SILENT_SECONDS, end_silent_holders
from ledger.log.schema import APPEND_ONLY, CONTENT_OF_AN_ERASED_RUN, create_statements
from ledger.log.schema_parts import SqlDialect
from ledger.log.statements import Statement
from ledger.log.store import Append, Store
from projections.chain import Record

# Beyond this many rows, one long statement is slower to plan than a pipeline of short ones.
_MAX_ROWS_IN_ONE_STATEMENT = 32
# One try at a lock. The connection goes back to the pool between tries.
_LONG_LOCK_WAIT_MS, _SHORT_LOCK_WAIT_MS = 1_000, 10
# Longer than an autovacuum takes to give way.
_TABLE_LOCK_WAIT_SECONDS = 3
_CHECK_HOLDERS_EVERY_SECONDS = 1

_EVENT_ROW = "(?, ?, ?, ?, ?)"
_TRIGGERS = (
    "CREATE OR REPLACE FUNCTION events_refuse_change() RETURNS trigger LANGUAGE plpgsql AS "
    f"$$ BEGIN RAISE EXCEPTION '{APPEND_ONLY}'; END $$",
    "CREATE TRIGGER events_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON events "
    "FOR EACH STATEMENT EXECUTE FUNCTION events_refuse_change()",
    # It runs once the append has its stream's lock, and reads afresh, so no erasure slips past.
    "CREATE OR REPLACE FUNCTION content_unless_erased() RETURNS trigger LANGUAGE plpgsql AS "
    f"$$ BEGIN IF {CONTENT_OF_AN_ERASED_RUN} THEN RETURN NULL; END IF; RETURN NEW; END $$",
    "CREATE TRIGGER content_stays_erased BEFORE INSERT ON content "
    "FOR EACH ROW EXECUTE FUNCTION content_unless_erased()",
)
_SETTINGS = f"""
    SELECT WHERE ROW(
        set_config('search_path', ?, true),
        set_config('lock_timeout', ?, true),
        set_config('statement_timeout', ?, true),
        set_config('idle_in_transaction_session_timeout', '{SILENT_SECONDS}s', true),
        set_config('TimeZone', 'UTC', true),
        set_config('DateStyle', 'ISO', true),
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'on', true)
        END
    )::text IS NULL
"""
_COPY_RIGHTS = """
    SELECT format('ALTER TABLE %I OWNER TO %s', target, CAST(relowner AS REGROLE)), ARRAY(
        SELECT format(
            'GRANT %s ON %I TO %s %s', privilege_type, target,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS REGROLE) AS TEXT) END,
            CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END
        ) FROM aclexplode(relacl) WHERE grantee <> relowner
    )
    FROM pg_catalog.pg_class, CAST(? AS TEXT) AS target WHERE oid = to_regclass(?)
"""
_COMMIT = Statement("COMMIT")
# COMMIT alone would report no error for a transaction that has failed.
_CHECKED_COMMIT = (Statement("SELECT"), _COMMIT)
# Whoever holds a lock that others queue for gives way soon, in case one of them holds the next.
_GIVE_WAY = Statement("SELECT set_config('lock_timeout', '100', true)")


class PostgresStore(Store):
    dialect = SqlDialect(
        id='TEXT COLLATE "C"',
        blob="BYTEA",
        time="TIMESTAMPTZ",
        clustered="",
        now_ms="CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)",
    )
    has_server = True
    remedy = "check the URL, that the server is up and has room, and that the role has its rights"

    def __init__(
        self, url: str, *, create: bool, read_only: bool, timeout_seconds: float, pool_size: int
    ) -> None:
        super().__init__(timeout_seconds)
        address = parse_url(url, for_writes=not read_only)
        self.location, self._search_path = address.printable(), address.search_path
        self._pool, self._may_write = Pool(address.parameters, pool_size), not read_only
        self._check_holders_at = 0.0  # on the monotonic clock
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
        self._begin = Statement(f"{begin} READ ONLY" if read_only else begin)
        with self.closed_on_error(), deadline.within(timeout_seconds):
            # Not tried again, so that a wrong host or port is reported at once.
            with self._explained("open"), self._connection():
                pass
            place = find_place(self, is_path_given=address.search_path is not None)
            self._search_path, self.schema_name = place.search_path, place.quoted_schema
            if not place.has_ledger:
                if not create:
                    raise self._no_ledger()
                self._retrying("create", self._create)
            self.read_format()

    def close(self) -> None:
        self._pool.close()

    def scrub(self) -> None:
        """Only check the planner's statistics: the server's files are its administrator's."""
        if columns := [column for (column,) in self.select(statistics.STILL_SAMPLED)]:
            raise LedgerError(
                f"pg_stats has samples of {', '.join(columns)}; as the owner, drop the views on "
                "those columns, and run on each: ALTER TABLE ... ALTER COLUMN ... TYPE (its own), "
                "and SET STATISTICS 0"
            )

    def forget_samples_statements(self) -> list[str]:
        return statistics.forget_samples_statements(self.dialect)

    def lock_tables_statements(self, tables: Sequence[str]) -> list[str]:
        wait_ms = _milliseconds(deadline.seconds_to_wait(_TABLE_LOCK_WAIT_SECONDS))
        return table_locks.lock_statements(tables, wait_ms)

    def replace_view_statements(self, name: str, definition: str) -> list[str]:
        return [f"CREATE OR REPLACE VIEW {definition}"]

    def copy_rights_statements(self, source: str, target: str) -> list[str]:
        [(set_owner, grants)] = self.select(_COPY_RIGHTS, (target, source))
        return [*grants, set_owner]

    @contextmanager
    def read_only_transaction(self) -> Iterator[Connection]:
        """A transaction for a user's own query. It is always rolled back."""
        with self._explained("read"), self._connection() as connection:
            settings = (
                "SET TRANSACTION READ ONLY",
                f"SET LOCAL lock_timeout = {_milliseconds(self.timeout_seconds)}",
                # Whoever reads our output may be slow.
                "SET LOCAL idle_in_transaction_session_timeout = 0",
            )
            self._send(connection, [self._begin], list(map(Statement, settings)))
            yield connection

    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> None:
        if rows := [tuple(vars(event).values()) for event in stored_events]:
            keys = self._lock_keys([row[0] for row in rows])
            self._execute(_append_statements(keys, rows, kwargs["changes"]), keys)

    def read_then_append(
        self,
        streams: Sequence[str],
        queries: Mapping[str, Statement],
        decide: Callable[[dict[str, list[Record]]], Iterable[Append]],
    ) -> None:
        """In two round trips. A read inside `decide` is one more, and sees the appends so far."""
        keys = self._lock_keys(streams)
        reads = [_lock_statement(keys), *queries.values()]
        with (
            self._explained("write to"),
            self._conflict_explained(),
            self._connection(keys) as held,
        ):
            pages = self._send(held, [self._begin], reads)[-len(queries) :]
            found = [list(map(Record._make, page)) for page in pages]
            self._transaction.connection = held
            try:
                held.put_off([_GIVE_WAY])
                for records, changes in decide(dict(zip(queries, found, strict=True))):
                    own = self._lock_keys([record.stream for record in records])
                    held.put_off(_append_statements(own, sorted(records), changes))
            finally:
                self._transaction.connection = None
            held.send(_CHECKED_COMMIT)

    def _append_holding(self, streams: Sequence[str], append: Append) -> None:
        # The lock is a statement of its own, so that the next sees all that was written before.
        keys = self._lock_keys([*streams, *(record.stream for record in append.records)])
        records, changes = sorted(append.records), append.changes
        with self._conflict_explained():
            writes = _append_statements(keys, records, changes) if records else changes
            self._execute([_lock_statement(keys), *writes], keys)

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        sql = (
            "SELECT originator_id, originator_version, topic, state FROM events "
            "WHERE originator_id = ? AND originator_version > COALESCE(?, 0) "
            "AND originator_version <= COALESCE(?, originator_version) "
            f"ORDER BY 2 {'DESC' if desc else 'ASC'} LIMIT ?"
        )
        return [StoredEvent(*row) for row in self.select(sql, (str(originator_id), gt, lte, limit))]

    def _select(self, sql: str, parameters: Sequence[Any]) -> Rows:
        query = Statement(sql, parameters)
        with self._connection() as connection:
            if self._transaction.is_open:
                return connection.send([query])[0]
            return self._send(connection, [self._begin], [query, _COMMIT])[-2]

    def _execute(self, statements: Sequence[Statement], keys: Sequence[int] = ()) -> None:
        with self._connection(keys) as connection:
            if not self._transaction.is_open:
                self._send(connection, [self._begin], [*statements, _COMMIT])
                return
            # A savepoint lets a conflict spoil only these statements.
            try:
                release = Statement("RELEASE part")
                self._send(connection, [Statement("SAVEPOINT part")], [*statements, release])
            except psycopg.IntegrityError:
                connection.send([Statement("ROLLBACK TO part")])
                raise

    def _locked(self, streams: Sequence[str]) -> AbstractContextManager[None]:
        return self._holding(self._lock_keys(streams))

    @contextmanager
    def _holding(self, keys: Sequence[int]) -> Iterator[None]:
        with self._connection(keys) as connection:
            if self._transaction.is_open:
                self._send(connection, [], [_lock_statement(keys)])
                yield
                return
            self._send(connection, [self._begin], [_lock_statement(keys)])
            self._transaction.connection = connection
            try:
                yield
            finally:
                self._transaction.connection = None
            connection.send(_CHECKED_COMMIT)

    @contextmanager
    def _connection(self, keys: Sequence[int] = ()) -> Iterator[Connection]:
        """`keys` are those of the locks that it will wait for."""
        is_nested, pool = self._transaction.is_open, self._pool
        try:
            held = self._transaction.connection if is_nested else pool.take(self.timeout_seconds)
            try:
                yield held
            except psycopg.errors.ReadOnlySqlTransaction:
                held.close()  # a new one may reach the new primary
                raise
            except psycopg.errors.LockNotAvailable as error:
                held.holders_check = end_silent_holders(keys, error)
                raise
            finally:
                if not is_nested:
                    self._give_back(held)
        except psycopg.Error as error:
            raise classified(error, may_write=self._may_write) from error

    def _give_back(self, connection: Connection) -> None:
        """After a wait for a lock that ran out, first end whoever holds it in silence."""
        check, connection.holders_check = connection.holders_check, None
        try:
            if check is not None and (now := time.monotonic()) >= self._check_holders_at:
                self._check_holders_at = now + _CHECK_HOLDERS_EVERY_SECONDS
                connection.roll_back()
                with suppress(psycopg.Error):  # the caller is told of its own wait
                    self._send(connection, [self._begin], [check, _COMMIT])
        finally:
            self._pool.give_back(connection)

    def _send(
        self, connection: Connection, opening: list[Statement], statements: list[Statement]
    ) -> list[Rows]:
        """Send statements under our settings, which bound what the server spends on them too."""
        lock_waits = self._pool.lock_waits
        may_wait = lock_waits.try_to_take()
        try:
            lock_ms = _LONG_LOCK_WAIT_MS if may_wait else _SHORT_LOCK_WAIT_MS
            lock_ms = min(lock_ms, _milliseconds(deadline.seconds_to_wait(self.timeout_seconds)))
            statement_ms = None
            if (left := deadline.seconds_left()) is not None:
                # Half, so that even a short timeout leaves the time to end a silent holder.
                lock_ms = min(lock_ms, _milliseconds(left / 2))
                statement_ms = str(_milliseconds(left))
            settings = Statement(_SETTINGS, (self._search_path, str(lock_ms), statement_ms))
            return connection.send([*opening, settings, *statements])
        finally:
            if may_wait:
                lock_waits.give_back()

    def _lock_keys(self, streams: Iterable[str]) -> list[int]:
        return sorted({_lock_key(f"{self.ledger_id} {stream}") for stream in streams})

    def _create(self) -> None:
        tables = [Statement(sql) for sql in (*create_statements(self.dialect), *_TRIGGERS)]
        tables += map(Statement, statistics.STOP_SAMPLING)
        made = (
            "SELECT 1 FROM pg_catalog.pg_tables "
            "WHERE schemaname = current_schema() AND tablename = 'haltledger'"
        )
        with self._holding([_lock_key("haltledger")]), self._connection() as connection:
            try:
                if not self.select(made):
                    connection.send([*tables, self._format_row()])
            except psycopg.errors.DuplicateTable as error:
                raise LedgerError(
                    f"cannot create a ledger at {self.location}: {error}; use an empty database, "
                    "or an empty schema with ?options=-csearch_path%3DSCHEMA"
                ) from None


def _milliseconds(seconds: float) -> int:
    """A time as a timeout setting, which takes zero for no limit and has 31 bits."""
    return max(1, math.ceil(min(seconds * 1_000, 2**31 - 1)))


def _lock_statement(keys: Sequence[int]) -> Statement:
    return Statement("SELECT " + ", ".join(["pg_advisory_xact_lock(?)"] * len(keys)), keys)


def _append_statements(
    keys: Sequence[int], rows: Sequence[tuple[Any, ...]], changes: Sequence[Statement]
) -> list[Statement]:
    if len(rows) + len(changes) > _MAX_ROWS_IN_ONE_STATEMENT:
        inserts = [Statement(f"INSERT INTO events VALUES {_EVENT_ROW}", row) for row in rows]
        return [_lock_statement(keys), *inserts, *changes]
    texts, parameters = zip(*changes, strict=True) if changes else ((), ())
    sql = _one_statement(texts, len(keys), len(rows))
    return [Statement(sql, list(chain(*parameters, keys, *rows)))]


@lru_cache(maxsize=1024)
def _one_statement(changes: tuple[str, ...], streams: int, events: int) -> str:
    """The SQL of a whole append.

    It waits for whoever is inside `locked`, adds the events, and then changes the rest.
    So a version conflict is met before any row is locked.
    """
    parts = [f"change{number} AS ({sql})" for number, sql in enumerate(changes)]
    parts.append(f"locks AS MATERIALIZED ({_lock_statement([0] * streams).sql})")
    rows = ", ".join([_EVENT_ROW] * events)
    insert = f"INSERT INTO events SELECT new.* FROM locks, (VALUES {rows}) AS new"
    return f"WITH {', '.join(parts)} {insert}"


@lru_cache(maxsize=1024)
def _lock_key(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)
