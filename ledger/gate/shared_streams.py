"""The other streams of a draft: its budgets, the breaker and its ancestors.

A draft takes them as this process last knew them. Its commit either holds their lock since they
were read, or fails if any of them has changed.
"""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial

from ledger.errors import StoreUnavailable
from ledger.log import read_models
from ledger.log.deadline import seconds_left
from ledger.log.run_state import damage_explained
from ledger.log.statements import RowChanges, Statement
from ledger.log.store import Store
from ledger.log.stream_cache import Folded, StreamReader
from ledger.log.streams import records_from
from projections.chain import Head, Record, encode
from projections.events import Event
from projections.run_state import RunState
from projections.shared.definitions import DEFINITIONS_STREAM
from projections.shared.events import MeterEvent
from projections.shared.meter import CHECKPOINT_EVERY, Meter
from projections.shared.state import SharedState
from projections.state import InconsistentLog, apply


class SharedStreams:
    """The shared streams that one draft has read, and the events that it adds to them."""

    def __init__(
        self, reader: "StreamReader | KnownStreams", ancestors: Collection[str], *, is_locked: bool
    ) -> None:
        self._reader, self._ancestors = reader, ancestors
        self.is_locked = is_locked  # the run's own stream too, with all of its events folded
        self.read_at: dict[str, Head] = {}  # before the draft's own events
        self._heads: dict[str, Head] = {}
        self._meters: dict[str, Meter] = {}
        self.events: list[Event] = []  # one for each record
        self.ancestors: dict[str, RunState] = {}
        self.records: list[Record] = []

    @property
    def has_read_any(self) -> bool:
        return bool(self._heads)

    def shared_state(self, streams: list[str]) -> SharedState:
        """The state of these streams. Each is folded the first time it is asked for."""
        for stream in streams:
            if stream in self._heads:
                continue
            if stream in self._ancestors:
                self._heads[stream], shared_state = self._reader.folded_run(stream)
                self.ancestors[stream] = shared_state.copy()
            else:
                self._heads[stream], self._meters[stream] = self._reader.folded_meter(stream)
            self.read_at[stream] = self._heads[stream]
        return SharedState(self._meters, self.ancestors).only(streams)

    def versions(self, streams: list[str]) -> dict[str, int]:
        return {stream: self._heads[stream].version for stream in streams}

    def unwritten(self) -> dict[str, int]:
        """The versions of the streams that it has read, and adds nothing to."""
        written = {record.stream for record in self.records}
        return self.versions([stream for stream in self._heads if stream not in written])

    def add(self, stream: str, event: Event, rows: RowChanges) -> None:
        """Draft an event on a shared stream, and apply it to that stream's state."""
        self.records.append(encode(stream, self._heads[stream], event))
        self.events.append(event)
        self._heads[stream] = self.records[-1].head
        if isinstance(event, MeterEvent):
            self._meters[stream] = self._meters[stream].drafting(event)
        else:
            apply(self.ancestors[stream], event)
            read_models.update_run(rows, stream, self.ancestors[stream])


class KnownStreams:
    """Shared streams as this process knows them, with what one commit's drafts have added.

    `take` is told of each stream that is not known to be locked, before it is used.
    """

    def __init__(self, reader: StreamReader, take: Callable[[str], None] | None = None) -> None:
        self._reader, self._take = reader, take
        self._meters: dict[str, Folded[Meter]] = {}
        self._runs: dict[str, Folded[RunState]] = {}
        self._records: list[Record] = []
        self._drafted: dict[tuple[str, int], MeterEvent] = {}
        self._definitions = reader.known_definitions()
        self._asked: dict[str, Callable[[list[Record]], None]] = {}
        self._times_forgotten = reader.times_forgotten
        self.asked_from = {DEFINITIONS_STREAM: self._definitions.head}  # those seen before

    def folded_meter(self, stream: str) -> Folded[Meter]:
        if (folded := self._meters.get(stream)) is None and self._take is not None:
            self._take(stream)
            folded = self._reader.known_meter(stream)
        return folded or self._reader.folded_meter(stream)

    def folded_run(self, run_id: str) -> Folded[RunState]:
        if (folded := self._runs.get(run_id)) is None and self._take is not None:
            self._take(run_id)
            folded = self._reader.known_run(run_id)
        return folded or self._reader.folded_run(run_id)

    def queries(
        self, store: Store, streams: Iterable[str], ancestors: Collection[str]
    ) -> dict[str, Statement]:
        """What to ask the store for `catch_up`: the news of these, and of the definitions."""
        head = self._definitions.head
        queries = {DEFINITIONS_STREAM: records_from(store, DEFINITIONS_STREAM, head)}
        for stream in streams:
            known: Folded[RunState] | Folded[Meter] | None
            if stream in ancestors:
                known, last = self._reader.known_run(stream), None
                self._asked[stream] = partial(self._catch_up_run, stream, known)
            else:
                known, last = self._reader.known_meter(stream), CHECKPOINT_EVERY
                self._asked[stream] = partial(self._catch_up_meter, stream, known)
            queries[stream] = records_from(store, stream, known.head if known else Head(), last)
            if known is not None:
                self.asked_from[stream] = known.head
        return queries

    def catch_up(self, found: Mapping[str, list[Record]]) -> None:
        """Fold the answers. A damaged stream is left for the draft that needs it to report."""
        asked, self._asked = self._asked, {}
        for stream, fold in asked.items():
            with suppress(InconsistentLog):
                fold(found[stream])
        with suppress(InconsistentLog):
            self._reader.definitions_after(self._definitions, found[DEFINITIONS_STREAM])

    def add(self, draft: SharedStreams) -> None:
        """Let the next draft go on from this one."""
        self._records += draft.records
        for record, event in zip(draft.records, draft.events, strict=True):
            stream = record.stream
            if isinstance(event, MeterEvent):
                self._drafted[stream, record.version] = event
                meter = draft.shared_state([stream]).meters[stream]
                earlier = partial(_drafted_or_stored, self._drafted, self._reader, stream)
                self._meters[stream] = Folded(record.head, meter._replace(earlier=earlier))
            else:
                self._runs[stream] = Folded(record.head, draft.ancestors[stream])

    def remember(self) -> None:
        """Tell the reader that all that was added is committed."""
        if self._times_forgotten == self._reader.times_forgotten:  # or it may be lost since
            self._reader.learn(self._records, self._meters, self._runs)

    def _catch_up_meter(self, stream: str, known: Folded[Meter] | None, new: list[Record]) -> None:
        self._meters[stream] = self._reader.meter_after(stream, known, new)

    def _catch_up_run(self, run_id: str, known: Folded[RunState] | None, new: list[Record]) -> None:
        self._runs[run_id] = self._reader.run_after(run_id, known, new)


def _drafted_or_stored(
    drafted: Mapping[tuple[str, int], MeterEvent], reader: StreamReader, stream: str, version: int
) -> MeterEvent:
    return drafted.get((stream, version)) or reader.meter_event(stream, version)


def still_waiting(store: Store) -> StoreUnavailable:
    return StoreUnavailable(
        f"cannot write to the ledger at {store.location}: an earlier write to the same run or "
        f"budget is still waiting for it; {store.remedy}"
    )


@contextmanager
def lock_streams(store: Store, streams: Iterable[str]) -> Iterator[None]:
    """Be the only writer of these streams, for one transaction."""
    names = sorted(set(streams))
    with ExitStack() as held, damage_explained():
        # Threads queue here first, so that those who wait for one stream cannot use up the pool.
        for lock in _thread_locks(os.getpid()).of(store, names):
            held.enter_context(acquired(lock, store))
        with store.locked(*names):
            yield


@contextmanager
def acquired(lock: "threading.Lock | threading.RLock", store: Store) -> Iterator[None]:
    """Hold a lock whose holder may be waiting for the store, so wait no longer than for that."""
    left = seconds_left()
    if not lock.acquire(timeout=store.timeout_seconds if left is None else left):
        raise still_waiting(store)
    try:
        yield
    finally:
        lock.release()


class _ThreadLocks:
    """One lock for each stream that this process's threads are writing."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: weakref.WeakValueDictionary[object, threading.Lock] = (
            weakref.WeakValueDictionary()
        )

    def of(self, store: Store, streams: list[str]) -> list[threading.Lock]:
        with self._guard:
            return [self._locks.setdefault((id(store), s), threading.Lock()) for s in streams]


@cache
def _thread_locks(pid: int) -> _ThreadLocks:
    return _ThreadLocks()
