"""Fold a stored run for whoever acts on it. Damage is an error that says what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from ledger.errors import LedgerError
from ledger.log.store import Store
from ledger.log.streams import read_events
from projections.chain import Head, Record
from projections.events import Event, RunStarted
from projections.rules import RULES_VERSION
from projections.run_state import RunState
from projections.state import InconsistentLog, apply, fold


def read_start(store: Store, run_id: str) -> tuple[Head, RunState]:
    """A run as of its first event, if this release knows its rules."""
    first = next(read_events(store, run_id), None)
    if first is None or not isinstance(started := first[1], RunStarted):
        raise LedgerError(f"there is no run {run_id}; see: haltledger runs")
    if started.rules > RULES_VERSION:
        raise LedgerError(f"a later release started run {run_id}; upgrade haltledger")
    return first[0].head, fold([started])


def read_state(store: Store, run_id: str) -> RunState:
    """A run as of its latest event."""
    head, state = read_start(store, run_id)
    for record, event in read_events(store, run_id, head):
        apply_or_explain(state, record, event)
    return state


def apply_or_explain(state: RunState, record: Record, event: Event) -> None:
    try:
        apply(state, event)
    except InconsistentLog as error:
        raise LedgerError(
            f"event {record.version} of run {record.stream}: {error}; see: haltledger audit"
        ) from None


@contextmanager
def damage_explained() -> Iterator[None]:
    """Turn a stream that does not fold into a `LedgerError` that says what to do."""
    try:
        yield
    except InconsistentLog as error:
        raise LedgerError(
            f"{error}; upgrade haltledger if a later release wrote it, or see: haltledger audit"
        ) from None
