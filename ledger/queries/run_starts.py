"""Runs' first events, which say whose a run is, what it is called and who its parent is."""

from collections.abc import Iterable, Iterator, Sequence

from ledger.log.content_log import readable_events
from ledger.log.statements import placeholders
from ledger.log.store import Store
from ledger.log.streams import read_first_records, read_where
from projections.chain import Head, Record
from projections.events import ChildStarted, RunStarted


def read_starts(store: Store, run_ids: Sequence[str]) -> Iterator[tuple[str, RunStarted]]:
    """Of a few runs, in one round trip. A damaged start is passed over."""
    where = f"originator_id IN ({placeholders(len(run_ids))}) AND originator_version = 1"
    return _sound_starts(read_where(store, where, run_ids))


def read_all_starts(store: Store, holding: bytes) -> Iterator[tuple[str, RunStarted]]:
    """Of every run whose start has these bytes. The others are not decoded."""
    return _sound_starts(each for each in read_first_records(store) if holding in each.data)


def echoed_children(store: Store, run_ids: Sequence[str]) -> Iterator[str]:
    """The sub-runs of a few runs, as those runs' own events name them."""
    where = f"originator_id IN ({placeholders(len(run_ids))}) AND topic = ?"
    for _, event in readable_events(read_where(store, where, (*run_ids, ChildStarted.type))):
        if isinstance(event, ChildStarted) and event.parent in run_ids:
            yield event.run_id


def _sound_starts(records: Iterable[Record]) -> Iterator[tuple[str, RunStarted]]:
    for record in records:
        for _, event in readable_events([record] if record.follows(Head()) else []):
            if isinstance(event, RunStarted):
                yield str(record.stream), event
