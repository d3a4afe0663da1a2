"""The other streams of a draft: its budgets, the breaker and its ancestors.

They are read only while the store's lock on them is held, so writers queue instead of racing.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from ledger.errors import StoreUnavailable
from ledger.log import read_models
from ledger.log.deadline import seconds_left
from ledger.log.run_state import damage_explained
from ledger.log.statements import RowChanges
from ledger.log.store import Store
from ledger.log.stream_cache import StreamReader
from projections.chain import Head, Record, encode
from projections.events import Event
from projections.shared.events import MeterEvent
from projections.shared.meter import Meter
from projections.shared.state import SharedState
from projections.state import RunState, apply


class SharedStreams:
    """The shared streams that one draft has read, and the events that it adds to them."""

    def __init__(self, reader: StreamReader, ancestors: Iterable[str]) -> None:
        self._reader, self._ancestors = reader, set(ancestors)
        self._heads: dict[str, Head] = {}
        self._meters: dict[str, Meter] = {}
        self.ancestors: dict[str, RunState] = {}
        self.records: list[Record] = []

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
        return SharedState(self._meters, self.ancestors).only(streams)

    def versions(self, streams: list[str]) -> dict[str, int]:
        return {stream: self._heads[stream].version for stream in streams}

    def add(self, stream: str, event: Event, rows: RowChanges) -> None:
        """Draft an event on a shared stream, and apply it to that stream's state."""
        self.records.append(encode(stream, self._heads[stream], event))
        self._heads[stream] = self.records[-1].head
        if isinstance(event, MeterEvent):
            self._meters[stream] = self._meters[stream].drafting(event)
        else:
            apply(self.ancestors[stream], event)
            read_models.update_run(rows, stream, self.ancestors[stream])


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
        raise StoreUnavailable(
            f"cannot write to the ledger at {store.location}: an earlier write to the same run or "
            f"budget is still waiting for it; {store.remedy}"
        )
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
