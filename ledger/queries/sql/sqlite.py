"""On SQLite, an authorizer allows reading only, on a file that is open read-only as well."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ledger.log.sqlite import SQLiteStore
from ledger.queries.sql.result import (
    ONLY_READS,
    PAGE_ROWS,
    PRIVATE,
    PRIVATE_TABLES,
    QueryResult,
    refusal,
)

_READING = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)


@contextmanager
def ask(store: SQLiteStore, query: str) -> Iterator[QueryResult]:
    denied: list[str] = []

    def authorize(action: int, table: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ and str(table).lower() in PRIVATE_TABLES:
            denied.append(PRIVATE)
        # SQLite asks for that update, and makes none, when it first meets json_each.
        elif action in _READING or (action, table) == (sqlite3.SQLITE_UPDATE, "sqlite_master"):
            return sqlite3.SQLITE_OK
        else:
            denied.append(ONLY_READS)
        return sqlite3.SQLITE_DENY

    with store.datastore.connection() as connection:
        connection.set_authorizer(authorize)
        connection.set_progress_handler(lambda: 0, 100_000)  # lets Python notice Ctrl-C
        try:
            with closing(connection.execute(query)) as cursor:
                if cursor.description is None:
                    raise refusal(ONLY_READS)
                columns = [column[0] for column in cursor.description]
                yield QueryResult(columns, iter(lambda: cursor.fetchmany(PAGE_ROWS), []))
        except sqlite3.Error as error:
            raise refusal(denied[0] if denied else error) from None
        finally:
            connection.set_authorizer(None)
            connection.set_progress_handler(None, 0)
