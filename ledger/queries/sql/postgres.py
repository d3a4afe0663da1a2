"""On PostgreSQL, the query is a cursor in a read-only transaction, which is then rolled back.

A cursor can be declared only for a single SELECT, so no SET, COMMIT or COPY gets through.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from ledger.log.postgres.store import PostgresStore
from ledger.queries.sql.result import (
    ONLY_READS,
    PAGE_ROWS,
    PRIVATE,
    PRIVATE_TABLES,
    QueryResult,
    refusal,
)

# A query keeps a lock on each table that it has read, even through a view or a function.
_HAS_READ = """
    SELECT 1 FROM pg_catalog.pg_locks JOIN pg_catalog.pg_class ON pg_class.oid = relation
    WHERE pid = pg_catalog.pg_backend_pid() AND relname = ANY($1)
"""


@contextmanager
def ask(store: PostgresStore, query: str) -> Iterator[QueryResult]:
    with store.read_only_transaction() as connection:

        def page() -> list[tuple[Any, ...]]:
            rows = cursor.fetchmany(PAGE_ROWS)
            if connection.execute(_HAS_READ, [list(PRIVATE_TABLES)]).fetchall():
                raise refusal(PRIVATE)
            return rows

        try:
            with connection.cursor("answer", row_factory=tuple_row) as cursor:
                cursor.execute(query)
                yield QueryResult(
                    [column.name for column in cursor.description or ()], iter(page, [])
                )
        except (psycopg.errors.SyntaxError, psycopg.errors.FeatureNotSupported) as error:
            raise refusal(f"{error.diag.message_primary}; {ONLY_READS}") from None
        except psycopg.Error as error:
            raise refusal(error) from None
