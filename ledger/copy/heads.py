"""Where streams end, and how to add stored records to them."""

from collections.abc import Iterable, Iterator, Sequence

from ledger.log.batches import batches
from ledger.log.statements import Statement, placeholders
from ledger.log.store import Store
from projections.chain import Head, Record

# Every transaction of a copy takes this lock, which no run ever asks for.
COPY_LOCK = "admin:copy"


def read_heads(store: Store, streams: Sequence[str]) -> dict[str, Head]:
    heads = dict.fromkeys(streams, Head())
    for batch in batches(streams):
        names = ", ".join(["(CAST(? AS TEXT))"] * len(batch))
        sql = (
            f"SELECT column1, originator_version, hash FROM (VALUES {names}) AS names "
            "JOIN events ON originator_id = column1 AND originator_version = "
            "(SELECT MAX(originator_version) FROM events WHERE originator_id = column1)"
        )
        heads |= {stream: Head(*head) for stream, *head in store.select(sql, batch)}
    return heads


def read_head(store: Store, stream: str) -> Head:
    return read_heads(store, [stream])[stream]


def missing_heads(store: Store, heads: Iterable[tuple[str, int, str]]) -> list[str]:
    """The streams that lack the event with that version and hash."""
    if not (wanted := set(heads)):
        return []
    rows = ", ".join(["(CAST(? AS TEXT), CAST(? AS BIGINT))"] * len(wanted))
    sql = (
        f"SELECT originator_id, originator_version, hash FROM (VALUES {rows}) AS wanted "
        "JOIN events ON originator_id = column1 AND originator_version = column2"
    )
    found = store.select(sql, [part for head in wanted for part in head[:2]])
    return sorted(stream for stream, _, _ in wanted.difference(found))


def inserts(records: Iterable[Record]) -> Iterator[Statement]:
    sql = f"INSERT INTO events VALUES ({placeholders(len(Record._fields))})"
    return (Statement(sql, tuple(record)) for record in records)


def add_row(table: str, row: Sequence[object]) -> Statement:
    sql = f"INSERT INTO {table} VALUES ({placeholders(len(row))}) ON CONFLICT DO NOTHING"
    return Statement(sql, row)
