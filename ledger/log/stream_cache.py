"""Other streams, folded up to any version. Events never change, so whatever was read is kept."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Generic, NamedTuple, TypeVar

from ledger.forks import cache_lock
from ledger.log.store import Store
from ledger.log.streams import LATEST, read_back, read_stream
from projections.chain import Head, Record, UnreadableEvent, decode
from projections.events import Event
from projections.shared.audit import UnreadableStream
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions
from projections.shared.events import MeterEvent
from projections.shared.meter import CHECKPOINT_EVERY, Meter
from projections.state import InconsistentLog, RunState, apply, fold

T = TypeVar("T")

_KEPT_EVENTS, _KEPT_STATES = 2_048, 1_024
# A run has no checkpoints, so a few of its states are kept for a reader who steps back.
_RUN_STATE_EVERY = 256


class Folded(NamedTuple, Generic[T]):
    head: Head
    state: T


class _Recent(Generic[T]):
    def __init__(self) -> None:
        self._lock = cache_lock()
        self._items: OrderedDict[object, Folded[T]] = OrderedDict()

    def get(self, key: object, not_after: int) -> Folded[T] | None:
        found = self._items.get(key)
        return found if found is not None and found.head.version <= not_after else None

    def put(self, key: object, folded: Folded[T]) -> Folded[T]:
        with self._lock:
            self._items[key] = folded
            self._items.move_to_end(key)
            if len(self._items) > _KEPT_STATES:
                self._items.popitem(last=False)
        return folded


class StreamReader:
    """Gives the state of any stream at any version. Threads can share one.

    A stream that is damaged or too short raises `UnreadableStream`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._event = lru_cache(_KEPT_EVENTS)(partial(_fetch_event, store))
        self._meters: _Recent[Meter] = _Recent()
        self._runs: _Recent[RunState] = _Recent()
        self._definitions: _Recent[Definitions] = _Recent()

    def event(self, stream: str, version: int) -> Event:
        return self._event(stream, version)

    def meter(self, stream: str, version: int) -> Meter:
        return _reaching(stream, version, self.folded_meter(stream, version))

    def run(self, run_id: str, version: int) -> RunState:
        return _reaching(run_id, version, self.folded_run(run_id, version))

    def definitions(self, version: int) -> Definitions:
        return _reaching(DEFINITIONS_STREAM, version, self.folded_definitions(version))

    def empty_meter(self, stream: str) -> Meter:
        return Meter(lambda version: _of_a_meter(stream, self.event(stream, version)))

    def folded_meter(self, stream: str, version: int = LATEST) -> Folded[Meter]:
        """A meter's state at a version, from 64 events at most, however long its stream is."""
        known = self._meters.get(stream, version) or Folded(Head(), self.empty_meter(stream))
        head, meter = known
        if head.version == version:
            return known
        records = read_back(self._store, stream, head.version, version, CHECKPOINT_EVERY)
        if records and records[0].version != head.version + 1:
            starts = [
                n for n, record in enumerate(records) if record.version % CHECKPOINT_EVERY == 1
            ]
            first, *records = records[starts[-1] if starts else 0 :]
            event = _of_a_meter(stream, _decoded(first))
            if event.checkpoint is None:
                raise UnreadableStream(f"event {first.version} of {stream} has no checkpoint")
            head, meter = first.head, meter._replace(version=first.version - 1).after(event)
        for record, linked in _chained(head, records):
            head, meter = record.head, meter.after(_of_a_meter(stream, linked))
        return self._meters.put(stream, Folded(head, meter))

    def folded_run(self, run_id: str, version: int = LATEST) -> Folded[RunState]:
        """A run's state at a version. It is shared, so copy it before folding more into it."""
        mark = (run_id, version // _RUN_STATE_EVERY)
        known = self._runs.get(run_id, version) or self._runs.get(mark, version)
        if known is not None and known.head.version == version:
            return known
        head, state = (known.head, known.state.copy()) if known else (Head(), None)
        for record, event in _chained(
            head, read_stream(self._store, run_id, head.version, version)
        ):
            try:
                if state is None:
                    state = fold([event])
                else:
                    apply(state, event)
            except InconsistentLog as error:
                raise UnreadableStream(f"event {record.version} of {run_id}: {error}") from None
            head = record.head
            if head.version % _RUN_STATE_EVERY == 0:
                self._runs.put(
                    (run_id, head.version // _RUN_STATE_EVERY), Folded(head, state.copy())
                )
        if state is None:
            raise UnreadableStream(f"there is no run {run_id}")
        return self._runs.put(run_id, Folded(head, state))

    def folded_definitions(self, version: int = LATEST) -> Folded[Definitions]:
        known = self._definitions.get(version, version) or Folded(Head(), Definitions())
        head, state = known
        if head.version == version:
            return known
        records = read_stream(self._store, DEFINITIONS_STREAM, head.version, version)
        for record, event in _chained(head, records):
            head, state = record.head, state.after(event)
        return self._definitions.put(version, Folded(head, state))


def _fetch_event(store: Store, stream: str, version: int) -> Event:
    for record in read_stream(store, stream, version - 1, version):
        return _decoded(record)
    raise UnreadableStream(f"{stream} has no event {version}")


def _chained(head: Head, records: Iterable[Record]) -> Iterator[tuple[Record, Event]]:
    for record in records:
        if not record.follows(head):
            raise UnreadableStream(
                f"event {record.version} of {record.stream} does not follow from the one before it"
            )
        yield record, _decoded(record)
        head = record.head


def _decoded(record: Record) -> Event:
    try:
        return decode(record)
    except UnreadableEvent as error:
        raise UnreadableStream(f"event {record.version} of {record.stream}: {error}") from None


def _of_a_meter(stream: str, event: Event) -> MeterEvent:
    if not isinstance(event, MeterEvent):
        raise UnreadableStream(f"{event.type} has no place in {stream}")
    return event


def _reaching(stream: str, version: int, folded: Folded[T]) -> T:
    if folded.head.version != version:
        raise UnreadableStream(f"{stream} has no event {version}")
    return folded.state
