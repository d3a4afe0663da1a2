"""What the other tables hold of many runs, read with one query for each table."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ledger.log.content import StoredContent
from ledger.log.derived_rows import run_column
from ledger.log.digests import read_secrets
from ledger.log.schema import READ_MODELS, column_names
from ledger.log.statements import placeholders, sql_time
from ledger.log.store import Store
from ledger.log.streams import read_short_streams
from projections.chain import Record
from projections.custody import custody_stream

# A run with more content than this reads its own when its turn comes, so that memory stays flat.
_MOST_CONTENT_BYTES = 64 * 2**10


class RowsBeside(NamedTuple):
    """One run's rows outside its stream."""

    custody: list[Record]
    content: StoredContent | None
    read_models: set[tuple[str, tuple[Any, ...]]]  # each row with its table


def read_rows_beside(store: Store, run_ids: Sequence[str]) -> dict[str, RowsBeside]:
    if not run_ids:
        return {}
    # Custody comes first, so that an erasure between two reads shows as a longer custody.
    custody = read_short_streams(store, [custody_stream(str(run_id)) for run_id in run_ids])
    content, rows = _small_content(store, run_ids), defaultdict(set)
    for table in READ_MODELS:
        where = f"{run_column(table)} IN ({placeholders(len(run_ids))})"
        sql = f"SELECT {run_column(table)}, {', '.join(column_names(table))} FROM {table}"
        for row in store.select(f"{sql} WHERE {where}", run_ids):
            cells = tuple(map(as_written, row[1:])) if store.has_server else row[1:]
            rows[row[0]].add((table, cells))
    return {
        run_id: RowsBeside(custody[custody_stream(str(run_id))], content.get(run_id), rows[run_id])
        for run_id in run_ids
    }


def as_written(cell: Any) -> Any:
    """PostgreSQL parses the times that SQLite keeps as text."""
    return sql_time(cell) if isinstance(cell, datetime) else cell


def _small_content(store: Store, run_ids: Sequence[str]) -> dict[str, StoredContent]:
    secrets = read_secrets(store, run_ids)
    sql = (
        f"SELECT run_id FROM content WHERE run_id IN ({placeholders(len(run_ids))}) "
        f"GROUP BY run_id HAVING SUM(LENGTH(data)) > {_MOST_CONTENT_BYTES}"
    )
    large = {run_id for (run_id,) in store.select(sql, run_ids)}
    found = {run: StoredContent(secrets.get(run), {}) for run in run_ids if run not in large}
    sql = (
        f"SELECT run_id, digest, form, CAST(data AS {store.dialect.blob}) FROM content "
        f"WHERE run_id IN ({placeholders(len(found))})"
    )
    for run_id, digest, form, data in store.select(sql, list(found)) if found else ():
        found[run_id].rows[digest] = form, data
    return found
