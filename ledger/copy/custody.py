"""Carry a run's holds, reviews and erasure from one ledger to another.

People may have acted on both sides. An act that one side lacks is then added after that side's own.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ledger.admin.erase import removals
from ledger.admin.forget_users import forget_user
from ledger.copy.heads import add_row, inserts
from ledger.copy.outcome import Refusal
from ledger.log.statements import Statement
from ledger.log.store import Store
from ledger.log.streams import read_stream
from projections.chain import Head, Record, UnreadableEvent, decode, encode, link_hash
from projections.custody import Custody, Held, NotesErased, Released, Reviewed, custody_stream
from projections.events import Event, RunStarted
from projections.state import InconsistentLog


class CustodyChange(NamedTuple):
    """What the receiving side gains."""

    run_id: str
    records: list[Record]
    before: Custody
    after: Custody
    giver: Custody

    @property
    def erases(self) -> bool:
        return erasure_stage(self.after) > erasure_stage(self.before)

    @property
    def is_stopped_by_hold(self) -> bool:
        return erasure_stage(self.giver) > erasure_stage(self.after)


def erasure_stage(custody: Custody) -> int:
    """0 for all content kept, 1 for review notes only, and 2 for none."""
    return (custody.erasure is not None) + (not custody.has_content)


def carry(
    run_id: str, given: Sequence[Record], own: Sequence[Record], *, with_reviews: bool
) -> CustodyChange:
    """The acts in `given` that `own` lacks and can take. Damage in either is a `Refusal`."""
    stream, before, giver = custody_stream(run_id), fold_custody(own), fold_custody(given)
    state, head, records = before, own[-1].head if own else Head(), list[Record]()
    known = [(record.type, record.data) for record in own]

    def add(event: Event, data: bytes | None = None) -> bool:
        nonlocal state, head
        data = data or encode(stream, head, event).data
        if (event.type, data) in known:
            known.remove((event.type, data))
            return True
        try:
            state = state.after(event)
        except InconsistentLog:
            return False
        link = (stream, head.version + 1, event.type, data)
        records.append(Record(*link, link_hash(head.hash, *link)))
        head = records[-1].head
        return True

    so_far, holds_not_taken = Custody(), set[str]()
    for record in given:
        event = decode(record)
        if isinstance(event, Released) and (hold := so_far.hold_named(event.matter)):
            # A release ends only the hold that it was meant for.
            if hold.name in holds_not_taken:
                holds_not_taken.remove(hold.name)
            elif (record.type, record.data) in known or state.hold_named(event.matter) == hold:
                add(event, record.data)
            elif hold in state.holds:
                add(event.model_copy(update={"matter": hold.name}))
        elif isinstance(event, Held):
            if not add(event, record.data):
                holds_not_taken.add(event.name)
        elif with_reviews or not isinstance(event, Reviewed):
            add(event, record.data)
        so_far = so_far.after(event)
    if (erasure := giver.erasure) and not giver.has_content and state.kept_notes:
        add(NotesErased(at=erasure.at, by=erasure.by, actor=erasure.actor, reason=erasure.reason))
    return CustodyChange(run_id, records, before, state, giver)


def custody_statements(giver: Store, carried: CustodyChange) -> Iterator[Statement]:
    """Add the acts, and remove what an erasure among them is about."""
    yield from inserts(carried.records)
    if not carried.erases:
        return
    yield from removals([carried.run_id])
    if carried.after.kept_notes:
        owner = (custody_stream(carried.run_id),)
        for table, column in ("secrets", "owner"), ("content", "run_id"):
            for row in giver.select(f"SELECT * FROM {table} WHERE {column} = ?", owner):
                yield add_row(table, row)


def forget_user_of(store: Store, run_id: str) -> None:
    """Remove the secret of an erased run's user, unless they have another run."""
    for record in read_stream(store, run_id, up_to=1):
        if isinstance(started := decode(record), RunStarted) and started.user_key:
            store.execute([forget_user(started.user_key)])


def fold_custody(records: Sequence[Record]) -> Custody:
    state, head = Custody(), Head()
    for record in records:
        try:
            if not record.follows(head):
                raise InconsistentLog("it breaks the chain")
            state, head = state.after(decode(record)), record.head
        except (UnreadableEvent, InconsistentLog) as error:
            detail = f"event {record.version} of {record.stream} is damaged: {error}"
            raise Refusal("damaged", detail) from None
    return state
