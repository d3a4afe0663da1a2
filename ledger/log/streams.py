"""Read streams in pages, so that memory stays flat and no reader holds up a writer."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.log.statements import Statement, placeholders
from ledger.log.store import Store
from projections.chain import Head, Record, UnreadableEvent, decode
from projections.events import Event

PAGE_RECORDS = 2_000
LATEST = 2**63 - 1
_RANGE = "originator_id = ? AND originator_version > ? AND originator_version <= ?"


def read_stream(store: Store, stream: str, after: int = 0, up_to: int = LATEST) -> Iterator[Record]:
    while True:
        page = _page(store, _RANGE, (stream, after, up_to))
        yield from page
        if len(page) < PAGE_RECORDS:
            return
        after = page[-1].version


def read_short_streams(store: Store, streams: Sequence[str]) -> dict[str, list[Record]]:
    """Several streams whole, in one round trip."""
    found: dict[str, list[Record]] = {stream: [] for stream in streams}
    where = f"originator_id IN ({placeholders(len(streams))})"
    for record in read_where(store, where, streams):
        found[record.stream].append(record)
    return found


def read_where(store: Store, where: str, bounds: Sequence[object]) -> list[Record]:
    """The few records that pass an SQL condition, in one round trip."""
    return _page(store, where, bounds, most=LATEST)


def read_first_records(store: Store) -> Iterator[Record]:
    """The first record of every stream, in the order of their ids."""
    after = ""
    while page := _page(store, "originator_id > ? AND originator_version = 1", (after,)):
        yield from page
        after = page[-1].stream


def read_back(store: Store, stream: str, after: int, up_to: int, most: int) -> list[Record]:
    """The last `most` records of a range, oldest first."""
    return _page(store, _last_of_range(most), (stream, after, up_to) * 2)


def records_from(store: Store, stream: str, head: Head, last: int | None = None) -> Statement:
    """The query for the record at `head`, and a page of those after it or the `last` few."""
    where, repeats = (_RANGE, 1) if last is None else (_last_of_range(last), 2)
    known = _select_sql(store, "originator_id = ? AND originator_version = ?")
    sql = f"{known} UNION ALL SELECT * FROM ({_page_sql(store, where)}) AS new ORDER BY 2"
    return Statement(sql, (stream, head.version, *(stream, head.version, LATEST) * repeats))


def records_after(
    store: Store,
    stream: str,
    head: Head,
    last: int | None = None,
    found: list[Record] | None = None,
) -> Iterable[Record] | None:
    """What follows `head`, or None if the log has lost `head`. `found` answers `records_from`."""
    if found is None:
        found = list(map(Record._make, store.select(*records_from(store, stream, head, last))))
    if head.version:
        if not found or found[0].head != head:
            return None
        found = found[1:]
    if last is not None or len(found) < PAGE_RECORDS:
        return found
    return chain(found, read_stream(store, stream, found[-1].version))


class StreamRange(NamedTuple):
    """The streams whose ids come after one and up to another. None leaves that end open."""

    after: str | None = None
    up_to: str | None = None


def read_streams(
    store: Store, within: StreamRange | None = None
) -> Iterator[tuple[str, Iterator[Record]]]:
    """Every stream, in the order of their ids."""
    return groupby(_all_records(store, within or StreamRange()), key=attrgetter("stream"))


def split_streams(store: Store, events: int) -> list[StreamRange]:
    """Ranges that cover the log. Each ends with the stream that brings it past `events`."""
    sql = (
        "SELECT originator_id FROM events WHERE originator_id > ? "
        f"ORDER BY originator_id LIMIT 1 OFFSET {events}"
    )
    ends: list[str] = []
    while found := store.select(sql, ends[-1:] or [""]):
        ends.append(found[0][0])
    return [StreamRange(*pair) for pair in pairwise([None, *ends, None])]


def read_events(
    store: Store, stream: str, head: Head | None = None
) -> Iterator[tuple[Record, Event]]:
    """The events after `head`, for whoever acts on them. A broken chain is an error here."""
    head = head or Head()
    return events_after(head, read_stream(store, stream, head.version))


def events_after(head: Head, records: Iterable[Record]) -> Iterator[tuple[Record, Event]]:
    for record in records:
        if not record.follows(head):
            raise LedgerError(
                f"event {record.version} of {record.stream} does not follow from the one before "
                "it, so the log was altered; see: haltledger audit"
            )
        yield record, decode_or_explain(record)
        head = record.head


def decode_or_explain(record: Record) -> Event:
    try:
        return decode(record)
    except UnreadableEvent as error:
        raise LedgerError(
            f"cannot read event {record.version} of {record.stream}: {error}; upgrade haltledger "
            "if a later release wrote it, or else see: haltledger audit"
        ) from None


def is_run(stream: str) -> bool:
    return ":" not in str(stream)  # in SQLite, an edited row can hold bytes


def _all_records(store: Store, within: StreamRange) -> Iterator[Record]:
    next_row = "(originator_id, originator_version) > (?, ?)"
    start, position = (
        (next_row, ["", 0]) if within.after is None else ("originator_id > ?", [within.after])
    )
    end, last = ("", []) if within.up_to is None else (" AND originator_id <= ?", [within.up_to])
    while page := _page(store, start + end, [*position, *last]):
        yield from page
        start, position = next_row, list(page[-1][:2])


def _last_of_range(most: int) -> str:
    # Given only a LIMIT, PostgreSQL sorts the whole of a stream that it takes for a short one.
    last = f"SELECT originator_version FROM events WHERE {_RANGE} ORDER BY 1 DESC LIMIT 1"
    # SQLite seeks by one lower bound only. The "+ 0" keeps it from choosing the far one.
    within = "originator_id = ? AND originator_version + 0 > ? AND originator_version <= ?"
    return f"{within} AND originator_version > ({last}) - {most}"


def _page(
    store: Store, where: str, bounds: Sequence[object], most: int | None = None
) -> list[Record]:
    return [Record(*row) for row in store.select(_page_sql(store, where, most), bounds)]


def _page_sql(store: Store, where: str, most: int | None = None) -> str:
    order = "ORDER BY originator_id, originator_version"
    return f"{_select_sql(store, where)} {order} LIMIT {most or PAGE_RECORDS}"


def _select_sql(store: Store, where: str) -> str:
    # The cast is for SQLite, where an edited row can hold text.
    return (
        f"SELECT originator_id, originator_version, topic, CAST(state AS {store.dialect.blob}), "
        f"hash FROM events WHERE {where}"
    )
