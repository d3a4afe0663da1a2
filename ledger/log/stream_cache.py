"""Other streams, folded as they now stand.

Events never change, so whatever was read is kept. But a log can lose its last events, to a failover
or a restore. So each read checks the last one known, and if that is gone, all is forgotten.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from ledger.forks import cache_lock
from ledger.log.past_streams import decoded, of_a_meter
from ledger.log.store import Store
from ledger.log.streams import read_stream, records_after
from projections.chain import Head, Record
from projections.events import Event
from projections.run_state import RunState
from projections.shared.audit import UnreadableStream
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions
from projections.shared.events import MeterEvent
from projections.shared.meter import CHECKPOINT_EVERY, Meter
from projections.state import InconsistentLog, apply, fold

T = TypeVar("T")

_KEPT_EVENTS, _KEPT_STATES, _KEPT_RECORDS = 2_048, 1_024, 8_192
# The edge of a window moves forward, so the events that it will pass are fetched together.
_READ_AHEAD = 256


class Folded(NamedTuple, Generic[T]):
    head: Head
    state: T


class _Recent(Generic[T]):
    def __init__(self, dropped: Callable[[str], object] = lambda _: None) -> None:
        self._lock, self._dropped = cache_lock(), dropped
        self._items: OrderedDict[str, Folded[T]] = OrderedDict()

    def get(self, key: str) -> Folded[T] | None:
        return self._items.get(key)

    def put(self, key: str, folded: Folded[T]) -> Folded[T]:
        with self._lock:
            self._items[key] = folded
            self._items.move_to_end(key)
            if len(self._items) > _KEPT_STATES:
                self._dropped(self._items.popitem(last=False)[0])
        return folded

    def clear(self) -> None:
        with self._lock:
            self._items.clear()


class _MeterRecords:
    """Meters, and their records that were lately written, folded or read ahead.

    Only a meter's head proves that its records are still the log's. So they are kept under a
    number that the stream gives up when its meter is dropped.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, cache_lock()
        self._numbers: defaultdict[str, int] = defaultdict(count().__next__)
        self.meters: _Recent[Meter] = _Recent(lambda stream: self._numbers.pop(stream, None))
        self._items: OrderedDict[tuple[int, int], Record] = OrderedDict()
        self._event = lru_cache(_KEPT_EVENTS)(self._find_event)
        self.reads_ahead = False  # not for a process that may never ask again

    def add(self, records: Iterable[Record]) -> None:
        with self._lock:
            for record in records:
                self._items[self._numbers[record.stream], record.version] = record
            while len(self._items) > _KEPT_RECORDS:
                self._items.popitem(last=False)

    def clear(self) -> None:
        self.meters.clear()
        self._numbers.clear()

    def event(self, stream: str, version: int) -> MeterEvent:
        return self._event(stream, self._numbers[stream], version)

    def _find_event(self, stream: str, number: int, version: int) -> MeterEvent:
        offset = version % _READ_AHEAD
        if self.reads_ahead and offset and (number, version) not in self._items:
            # No further than is known to be committed, since a transaction sees its own events.
            start, known = version - offset, self.meters.get(stream)
            if known is not None and known.head.version >= version:
                up_to = min(start + _READ_AHEAD, known.head.version)
                self.add(list(read_stream(self._store, stream, start, up_to)))
        if (record := self._items.get((number, version))) is None:
            return of_a_meter(stream, _fetch_event(self._store, stream, version))
        return of_a_meter(stream, decoded(record))


class StreamReader:
    """Gives the latest state of any stream. Threads can share one.

    A stream that is damaged or too short raises `UnreadableStream`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._event = lru_cache(_KEPT_EVENTS)(partial(_fetch_event, store))
        self._records = _MeterRecords(store)
        self._meters, self.meter_event = self._records.meters, self._records.event
        self._latest_definitions = Folded(Head(), Definitions())
        self._runs: _Recent[RunState] = _Recent()
        self.times_forgotten = 0

    def forget(self) -> None:
        """Drop every stream, since a log that has lost events of one has lost others too."""
        self._records.clear()
        self._runs.clear()
        self._event.cache_clear()
        self._latest_definitions = Folded(Head(), Definitions())
        self.times_forgotten += 1

    def event(self, stream: str, version: int) -> Event:
        return self._event(stream, version)

    def empty_meter(self, stream: str) -> Meter:
        return Meter(partial(self.meter_event, stream))

    def known_meter(self, stream: str) -> Folded[Meter] | None:
        """As last seen. Like the next two, it asks nothing of the store, so it may be behind."""
        return self._meters.get(stream)

    def known_run(self, run_id: str) -> Folded[RunState] | None:
        return self._runs.get(run_id)

    def known_definitions(self) -> Folded[Definitions]:
        return self._latest_definitions

    def learn(
        self,
        records: Iterable[Record],
        meters: Mapping[str, Folded[Meter]],
        runs: Mapping[str, Folded[RunState]],
    ) -> None:
        """Keep what this process has committed, so that it need not be read."""
        self._records.add(record for record in records if record.stream in meters)
        self._records.reads_ahead = True
        for stream, (head, meter) in meters.items():
            earlier = partial(self.meter_event, stream)
            self._meters.put(stream, Folded(head, meter._replace(earlier=earlier)))
        for run_id, folded in runs.items():
            self._runs.put(run_id, folded)

    def folded_meter(self, stream: str) -> Folded[Meter]:
        """A meter's state, from 64 events at most, however long its stream is."""
        return self.meter_after(stream, self.known_meter(stream))

    def meter_after(
        self, stream: str, known: Folded[Meter] | None, found: list[Record] | None = None
    ) -> Folded[Meter]:
        """Fold the last 64 records after `known`. `found` answers `records_from`, if asked."""
        known, new = self._news(stream, known, found, CHECKPOINT_EVERY)
        records = list(new)
        head, meter = known or (Head(), self.empty_meter(stream))
        self._records.add(records)
        if records and records[0].version != head.version + 1:
            starts = [
                n for n, record in enumerate(records) if record.version % CHECKPOINT_EVERY == 1
            ]
            first, *records = records[starts[-1] if starts else 0 :]
            event = of_a_meter(stream, decoded(first))
            if event.checkpoint is None:
                raise UnreadableStream(f"event {first.version} of {stream} has no checkpoint")
            head, meter = first.head, meter._replace(version=first.version - 1).after(event)
        for record, linked in _chained(head, records):
            head, meter = record.head, meter.after(of_a_meter(stream, linked))
        return self._meters.put(stream, Folded(head, meter))

    def folded_run(self, run_id: str) -> Folded[RunState]:
        """A run's state. It is shared, so copy it before folding more into it."""
        return self.run_after(run_id, self.known_run(run_id))

    def run_after(
        self, run_id: str, known: Folded[RunState] | None, found: list[Record] | None = None
    ) -> Folded[RunState]:
        known, records = self._news(run_id, known, found)
        head, state = (known.head, known.state.copy()) if known else (Head(), None)
        for record, event in _chained(head, records):
            try:
                if state is None:
                    state = fold([event])
                else:
                    apply(state, event)
            except InconsistentLog as error:
                raise UnreadableStream(f"event {record.version} of {run_id}: {error}") from None
            head = record.head
        if state is None:
            raise UnreadableStream(f"there is no run {run_id}")
        return self._runs.put(run_id, Folded(head, state))

    def folded_definitions(self) -> Folded[Definitions]:
        return self.definitions_after(self._latest_definitions)

    def definitions_after(
        self, known: Folded[Definitions], found: list[Record] | None = None
    ) -> Folded[Definitions]:
        kept, records = self._news(DEFINITIONS_STREAM, known, found)
        head, state = kept or (Head(), Definitions())
        for record, event in _chained(head, records):
            head, state = record.head, state.after(event)
        if head.version > self._latest_definitions.head.version:
            self._latest_definitions = Folded(head, state)
        return Folded(head, state)

    def _news(
        self,
        stream: str,
        known: Folded[T] | None,
        found: list[Record] | None,
        last: int | None = None,
    ) -> tuple[Folded[T] | None, Iterable[Record]]:
        """What to go on from, and the records after it."""
        new = records_after(self._store, stream, known.head if known else Head(), last, found)
        if new is None:
            self.forget()
            return self._news(stream, None, None, last)
        return known, new


def _fetch_event(store: Store, stream: str, version: int) -> Event:
    for record in read_stream(store, stream, version - 1, version):
        return decoded(record)
    raise UnreadableStream(f"{stream} has no event {version}")


def _chained(head: Head, records: Iterable[Record]) -> Iterator[tuple[Record, Event]]:
    for record in records:
        if not record.follows(head):
            raise UnreadableStream(
                f"event {record.version} of {record.stream} does not follow from the one before it"
            )
        yield record, decoded(record)
        head = record.head
