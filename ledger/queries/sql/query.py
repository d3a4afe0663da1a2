"""Put a query to either store, and get plain values back."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from decimal import Decimal
from importlib import import_module
from itertools import chain
from typing import TypedDict

from ledger.log.schema import READ_MODELS
from ledger.log.store import Store
from ledger.queries.sql.result import QueryResult

_TABLES = ("runs", *(name for name in READ_MODELS if name != "run_rows"), "events")


class Table(TypedDict):
    table: str
    columns: list[str]


@contextmanager
def ask(store: Store, query: str) -> Iterator[QueryResult]:
    """Run a query. Its first page is read on entry, so most errors come before any output."""
    # Each driver is slow to import, so only the one in use is.
    driver = import_module(f"{__package__}.{'postgres' if store.has_server else 'sqlite'}")
    storable = query.encode(errors="backslashreplace").decode()
    asked: AbstractContextManager[QueryResult] = driver.ask(store, store.adapted_query(storable))
    with asked as (columns, pages):
        every = chain([next(pages, [])], pages)
        yield QueryResult(columns, ([list(map(_plain, row)) for row in page] for page in every))


def list_tables(store: Store) -> list[Table]:
    tables: list[Table] = []
    for name in _TABLES:
        with ask(store, f"SELECT * FROM {name} LIMIT 0") as answer:
            tables.append({"table": name, "columns": answer.columns})
    return tables


def _plain(value: object) -> object:
    if isinstance(value, Decimal | float) and not math.isfinite(value):
        return str(value)  # JSON has no such number
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_plain = value is None or isinstance(value, int | float | str | datetime | list | dict)
    return value if is_plain else str(value)
