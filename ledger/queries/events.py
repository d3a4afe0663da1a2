"""Events as they are stored. The chain is not checked, so a finding can be looked at.

Whoever follows the log keeps a version for each stream. There is no order across streams to tail:
on PostgreSQL, unrelated runs commit without waiting for each other.
"""

import heapq
from collections.abc import Callable, Iterator
from datetime import datetime

from ledger.log.store import Store
from ledger.log.streams import LATEST, decode_or_explain, read_stream
from projections.chain import Record
from projections.events import Event, RunFinished, RunReopened, RunStarted

# An event's version, type, time and hash, and then the fields that its class defines.
EventJson = dict[str, object]


def list_events(store: Store, stream: str) -> Iterator[EventJson]:
    return (_as_json(record, event) for record, event in _read(store, stream))


def follow_stream(store: Store, stream: str, wait: Callable[[], object]) -> Iterator[EventJson]:
    """A stream's events as they come, until the run has ended. A shared stream never ends."""
    version, has_ended = 0, False
    while True:
        for record, event in _read(store, stream, version):
            version = record.version
            was_imported = isinstance(event, RunStarted) and event.is_imported
            has_ended = has_ended or was_imported or isinstance(event, RunFinished)
            has_ended = has_ended and not isinstance(event, RunReopened)
            yield _as_json(record, event)
        if has_ended:
            return
        wait()


def follow_runs(store: Store, wait: Callable[[], object]) -> Iterator[EventJson]:
    """Every run's events from now on. Ended runs are watched too, as an outcome can come late."""

    def news(run_id: str, after: int, up_to: int) -> Iterator[tuple[datetime, EventJson]]:
        for record, event in _read(store, run_id, after, up_to):
            yield event.at, {"run": run_id, **_as_json(record, event)}

    heads = "SELECT id, events FROM run_rows"
    seen = dict(store.select(heads))
    while True:
        wait()
        # Versions only grow, so an equal sum means that nothing was written.
        if store.select("SELECT SUM(events) FROM run_rows") == [(sum(seen.values()),)]:
            continue
        moved = {run: head for run, head in store.select(heads) if head > seen.get(run, 0)}
        streams = [news(run, seen.get(run, 0), head) for run, head in moved.items()]
        yield from (event for _, event in heapq.merge(*streams, key=lambda timed: timed[0]))
        seen |= moved


def _read(
    store: Store, stream: str, after: int = 0, up_to: int = LATEST
) -> Iterator[tuple[Record, Event]]:
    for record in read_stream(store, stream, after, up_to):
        yield record, decode_or_explain(record)


def _as_json(record: Record, event: Event) -> EventJson:
    fields = event.model_dump(mode="json")
    envelope = {"version": record.version, "type": record.type, "at": fields["at"]}
    return {**envelope, "hash": record.hash, **fields}
