"""Events as they are stored. The chain is not checked, so a finding can be looked at.

Whoever follows the log keeps a version for each stream. There is no order across streams to tail:
on PostgreSQL, unrelated runs commit without waiting for each other.
"""

import heapq
from collections.abc import Callable, Iterator
from datetime import datetime

from ledger.log.store import Store
from ledger.log.streams import LATEST, decode_or_explain, read_stream
from ledger.queries.rows import JsonRow
from projections.events import RunFinished, RunStarted


def list_events(
    store: Store, stream: str, after: int = 0, up_to: int = LATEST
) -> Iterator[JsonRow]:
    for record in read_stream(store, stream, after, up_to):
        fields = decode_or_explain(record).model_dump(mode="json")
        envelope = {"version": record.version, "type": record.type, "at": fields["at"]}
        yield envelope | {"hash": record.hash} | fields


def follow_stream(store: Store, stream: str, wait: Callable[[], object]) -> Iterator[JsonRow]:
    """From its first event until the run has ended. A stream that runs share never ends."""
    version, has_ended = 0, False
    while True:
        for event in list_events(store, stream, version):
            version = event["version"]
            was_imported = event["type"] == RunStarted.type and event["source"] is not None
            has_ended = has_ended or was_imported or event["type"] == RunFinished.type
            yield event
        if has_ended:
            return
        wait()


def follow_runs(store: Store, wait: Callable[[], object]) -> Iterator[JsonRow]:
    """Every run's events from now on. Ended runs are watched too, as an outcome can come late."""

    def news(run_id: str, after: int, up_to: int) -> Iterator[JsonRow]:
        return ({"run": run_id} | event for event in list_events(store, run_id, after, up_to))

    heads = "SELECT id, events FROM run_rows"
    seen = dict(store.select(heads))
    while True:
        wait()
        # Versions only grow, so an equal sum means that nothing was written.
        if store.select("SELECT SUM(events) FROM run_rows") == [(sum(seen.values()),)]:
            continue
        moved = {run: head for run, head in store.select(heads) if head > seen.get(run, 0)}
        streams = [news(run, seen.get(run, 0), head) for run, head in moved.items()]
        yield from heapq.merge(*streams, key=lambda event: datetime.fromisoformat(event["at"]))
        seen |= moved
