"""Erasures, holds and reviews, read from the log alone."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple, TypedDict

from ledger.log.content import ContentReader
from ledger.log.store import Store
from ledger.log.streams import PAGE_RECORDS, read_short_streams, read_stream
from ledger.queries.rows import ShownContent, shown_content
from projections.actor import Actor
from projections.chain import Head, Record, UnreadableEvent, decode
from projections.custody import (
    CUSTODY_PREFIX,
    Custody,
    Erased,
    Held,
    NotesErased,
    Recovered,
    custody_stream,
)
from projections.state import InconsistentLog

AFTER_EVERY_CUSTODY = "custody;"


class RunCustody(NamedTuple):
    """A run's custody stream, folded as far as it makes sense. The audit reports any damage."""

    run_id: str
    state: Custody
    head: Head
    is_damaged: bool


def read_custody(store: Store, run_id: str) -> RunCustody:
    return _folded(run_id, read_stream(store, custody_stream(run_id)))


def read_custodies(store: Store, run_ids: Sequence[str]) -> list[RunCustody]:
    """The custody of several runs, in one round trip."""
    records = read_short_streams(store, [custody_stream(run_id) for run_id in run_ids])
    return [_folded(run_id, records[custody_stream(run_id)]) for run_id in run_ids]


def read_all_custody(store: Store) -> Iterator[RunCustody]:
    """Each run that was ever held, reviewed or erased, in the order of their ids."""
    sql = (
        "SELECT DISTINCT originator_id FROM events WHERE originator_id > ? AND originator_id < ? "
        f"ORDER BY 1 LIMIT {PAGE_RECORDS}"
    )
    after = CUSTODY_PREFIX
    while page := store.select(sql, (after, AFTER_EVERY_CUSTODY)):
        yield from (read_custody(store, stream.removeprefix(CUSTODY_PREFIX)) for (stream,) in page)
        after = page[-1][0]


class Act(TypedDict):
    """A hold, a recovery or an erasure."""

    by: str
    actor: Actor | None
    at: datetime
    reason: str | None


class Hold(Act):
    matter: str


class Review(TypedDict):
    by: str
    actor: Actor | None
    at: datetime
    note: ShownContent | None


class CustodyRecord(TypedDict):
    erasure: Act | None
    notes_erasure: Act | None
    hold: Hold | None  # the oldest of `holds`
    holds: list[Hold]
    recoveries: list[Act]
    reviews: list[Review]


def describe_custody(store: Store, custody: RunCustody) -> CustodyRecord:
    state, reader = custody.state, ContentReader(store, custody.run_id)
    holds = list(map(describe_hold, state.holds))

    def note(digest: str) -> ShownContent:
        if kept := state.kept_notes.get(digest):
            return shown_content(ContentReader(store, custody_stream(custody.run_id)), kept)
        return shown_content(reader, digest)

    return {
        "erasure": describe_act(state.erasure),
        "notes_erasure": describe_act(state.notes_erasure),
        "hold": next(iter(holds), None),
        "holds": holds,
        "recoveries": list(map(_act, state.recoveries)),
        "reviews": [
            {
                "by": review.by,
                "actor": review.actor,
                "at": review.at,
                "note": note(review.note) if review.note else None,
            }
            for review in state.reviews
        ],
    }


def describe_act(event: Held | Erased | NotesErased | None) -> Act | None:
    return None if event is None else _act(event)


def describe_hold(hold: Held) -> Hold:
    return {**_act(hold), "matter": hold.name}


def _act(event: Held | Erased | NotesErased | Recovered) -> Act:
    return {"by": event.by, "actor": event.actor, "at": event.at, "reason": event.reason}


def _folded(run_id: str, records: Iterable[Record]) -> RunCustody:
    state, head, is_damaged = Custody(), Head(), False
    for record in records:
        is_damaged = is_damaged or not record.follows(head)
        try:
            state = state.after(decode(record))
        except (UnreadableEvent, InconsistentLog):
            is_damaged = True
        head = record.head
    return RunCustody(run_id, state, head, is_damaged)


def count_erasures(store: Store) -> int:
    """It only grows, so whoever keeps a copy of content can tell when that may be out of date."""
    sql = (
        "SELECT COUNT(*) FROM events "
        "WHERE originator_id > ? AND originator_id < ? AND topic IN (?, ?)"
    )
    values = CUSTODY_PREFIX, AFTER_EVERY_CUSTODY, Erased.type, NotesErased.type
    return int(store.select(sql, values)[0][0])
