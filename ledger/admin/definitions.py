"""Append a change to a budget or the breaker, for `budgets.py` and `breaker.py`.

Each of their changes returns False if it was already so, and then writes nothing. `seen` is the
version of the definitions that a person looked at. If what they would replace has changed since,
`ChangedMeanwhile` is raised.
"""

from collections.abc import Callable
from typing import TypedDict

from ledger.context import LedgerContext
from ledger.errors import ChangedMeanwhile
from ledger.gate.shared_streams import lock_streams
from ledger.log.actor import find_actor
from ledger.log.deadline import retrying, within
from ledger.log.outbox import queue_alert
from ledger.log.past_streams import PastStreams
from ledger.log.run_state import damage_explained
from ledger.log.store import Store
from projections.actor import Actor
from projections.alerts import alert_type
from projections.chain import Record, decode, encode
from projections.shared import events as shared
from projections.shared.definitions import (
    DEFINITIONS_STREAM,
    Definitions,
)
from projections.values import label

DefinitionChange = Callable[[Definitions], shared.Defined | None]


class OperatorFields(TypedDict):
    by: str
    actor: Actor
    note: str | None


def operator_fields(context: LedgerContext, by: str, note: str | None) -> OperatorFields:
    return {"by": label(by), "actor": find_actor(context.store), "note": note and label(note)}


def unless_changed(
    context: LedgerContext,
    seen: int | None,
    replaced: Callable[[Definitions], object],
    change: DefinitionChange,
) -> DefinitionChange:
    if seen is None:
        return change
    with damage_explained():
        latest = context.streams.folded_definitions().head.version
        then = PastStreams(context.store).definitions(min(max(seen, 0), latest))

    def checked(now: Definitions) -> shared.Defined | None:
        event = change(now)
        if event is not None and (then.version != seen or replaced(then) != replaced(now)):
            raise ChangedMeanwhile("it was changed after you looked at it")
        return event

    return checked


def define(context: LedgerContext, change: DefinitionChange) -> bool:
    def next_record() -> Record | None:
        head, definitions = context.streams.folded_definitions()
        event = change(definitions)
        return None if event is None else encode(DEFINITIONS_STREAM, head, event)

    return append_locked(context.store, DEFINITIONS_STREAM, next_record)


def append_locked(store: Store, stream: str, next_record: Callable[[], Record | None]) -> bool:
    """Append what `next_record` gives under the stream's lock, trying again through an outage."""
    record: Record | None = None

    def attempt() -> bool:
        nonlocal record
        with lock_streams(store, [stream]):
            # The last attempt may have been committed, with only its answer lost.
            if record is not None and store.holds(record):
                return True
            if (record := next_record()) is not None:
                kind = alert_type(decode(record))
                store.append([record], [queue_alert(store, record, kind)] if kind else [])
        return record is not None

    with within(store.timeout_seconds):
        return retrying(attempt, store.timeout_seconds)
