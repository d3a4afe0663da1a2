"""A connection that sends any number of statements in one round trip, within the deadline.

It uses libpq's pipeline mode directly. psycopg's own ends with a Flush message, for which a pooler
would keep a server connection reserved.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC
from functools import lru_cache
from itertools import count
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.types.numeric import Int8Dumper
from psycopg.waiting import Wait, wait

from ledger.log import deadline
from ledger.log.statements import Statement

Rows = list[tuple[Any, ...]]

_PREPARE_AT_USE, _MOST_PREPARED, _MOST_COUNTED = 3, 512, 1_024
_CHECK_DEADLINE_SECONDS = 0.02
_ROLLBACK_SECONDS = 1
_TIMESTAMPTZ = psycopg.postgres.types["timestamptz"].oid
# Looked up once, because the members of an enum are slow to reach.
_AUTO, _BINARY, _LOST = [PyFormat.AUTO], Format.BINARY, TransactionStatus.UNKNOWN
_FATAL_ERROR, _SYNC = ExecStatus.FATAL_ERROR, ExecStatus.PIPELINE_SYNC

_Shape = tuple[str, tuple[int, ...] | None]  # a statement and its parameters' types


class Connection(psycopg.Connection[tuple[Any, ...]]):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._may_prepare = False
        self._names: dict[_Shape, bytes] = {}
        self._uses: dict[_Shape, int] = {}
        self._put_off: list[Statement] = []
        # Due once the transaction is over, because one of its waits for a lock ran out.
        self.holders_check: Statement | None = None

    def __del__(self) -> None:  # type: ignore[override]
        """libpq hangs up, unless the connection is inherited from a parent process."""

    def get_ready(self) -> None:
        # One integer type, so that a statement is prepared once for all sizes.
        self.adapters.register_dumper(int, Int8Dumper)
        self._transformer = Transformer(self)
        # A pooler makes up the process id that it announces, and may not keep what we prepare.
        served_by = self.send([Statement("SELECT pg_catalog.pg_backend_pid()")])
        self._may_prepare = served_by == [[(self.info.backend_pid,)]]

    def send(self, statements: Sequence[Statement]) -> list[Rows]:
        """Run statements, and return the rows of each. Those after a failed one do not run."""
        if deadline.seconds_left() == 0:
            raise psycopg.OperationalError("the time ran out")
        put_off, self._put_off = self._put_off, []
        try:
            prepared = self._queue_all([*put_off, *statements])
            self.pgconn.pipeline_sync()
            # Not `self.wait`, which after Ctrl-C goes on waiting for the server.
            results = wait(self._results(), self.pgconn.socket, _CHECK_DEADLINE_SECONDS)
            self.pgconn.exit_pipeline_mode()
        except BaseException:
            self.close()  # the server then rolls back, and gives up our locks
            raise
        answers = list(zip(prepared, results, strict=True))
        for shape, result in answers:
            if shape is not None and result.status != ExecStatus.COMMAND_OK:
                del self._names[shape]
        for result in results:
            if result.status == _FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        rows = [self._rows(r) if r.ntuples else [] for shape, r in answers if shape is None]
        return rows[len(put_off) :]

    def put_off(self, statements: Sequence[Statement]) -> None:
        """Keep statements to go ahead of the next `send`, which raises for them.

        If they left now, the server would wait for the rest with no timeout, and keep our locks.
        """
        self._put_off += statements

    def roll_back(self) -> None:
        """Leave no transaction open, if need be by hanging up."""
        self._put_off.clear()
        if self.pgconn.transaction_status == TransactionStatus.IDLE:
            return
        with suppress(psycopg.Error), deadline.within(_ROLLBACK_SECONDS):
            self.send([Statement("ROLLBACK")])
        if self.pgconn.transaction_status != TransactionStatus.IDLE:
            self.close()

    def _queue_all(self, statements: Sequence[Statement]) -> list[_Shape | None]:
        """For each result to come, return the statement that it prepares, if it does."""
        self.pgconn.enter_pipeline_mode()
        prepared: list[_Shape | None] = []
        for statement in statements:
            if shape := self._queue(statement):
                prepared.append(shape)
            prepared.append(None)
        return prepared

    def _queue(self, statement: Statement) -> _Shape | None:
        """Return the statement's shape if it is prepared first, which gives one more result."""
        sql, parameters = statement
        values = self._transformer.dump_sequence(parameters, _AUTO * len(parameters))
        types, formats = self._transformer.types, self._transformer.formats
        if name := self._names.get(shape := (sql, types)):
            self.pgconn.send_query_prepared(name, values, formats, _BINARY)
            return None
        if not self._is_due_to_be_prepared(shape):
            self.pgconn.send_query_params(_numbered(sql), values, types, formats, _BINARY)
            return None
        name = self._names[shape] = b"haltledger_%d" % next(_name_numbers)
        self.pgconn.send_prepare(name, _numbered(sql), types)
        self.pgconn.send_query_prepared(name, values, formats, _BINARY)
        return shape

    def _is_due_to_be_prepared(self, shape: _Shape) -> bool:
        if not self._may_prepare or len(self._names) >= _MOST_PREPARED:
            return False
        if len(self._uses) >= _MOST_COUNTED:
            self._uses.clear()
        self._uses[shape] = self._uses.get(shape, 0) + 1
        return self._uses[shape] >= _PREPARE_AT_USE

    def _results(self) -> PQGen[list[PGresult]]:
        pgconn, results = self.pgconn, list[PGresult]()
        while True:
            is_ready = yield Wait.RW if pgconn.flush() else Wait.R
            if is_ready:
                pgconn.consume_input()
            while not pgconn.is_busy():
                if (result := pgconn.get_result()) is None:
                    if pgconn.transaction_status == _LOST:
                        raise psycopg.OperationalError("the connection was lost")
                elif result.status == _SYNC:
                    return results
                else:
                    results.append(result)
            if deadline.seconds_left() == 0:
                raise psycopg.OperationalError("the server did not answer in time")

    def _rows(self, result: PGresult) -> Rows:
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        # psycopg gives times in the session's zone, which is not ours to set.
        if times := {n for n in range(result.nfields) if result.ftype(n) == _TIMESTAMPTZ}:
            return [
                tuple(v.astimezone(UTC) if v and n in times else v for n, v in enumerate(row))
                for row in rows
            ]
        return rows


_name_numbers = count()


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return (first + "".join(f"${number}{part}" for number, part in zip(count(1), rest))).encode()
