"""Other streams as they once stood, for a reader who goes back and forth in them.

The audit asks for a parent or a budget at each version that some run saw, and runs interleave.
So streams are read in blocks, and no answer costs more than a block once its stream was passed.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

from ledger.log.store import Store
from ledger.log.streams import LATEST, read_back, read_stream
from projections.chain import Head, Record, UnreadableEvent, decode
from projections.events import Event
from projections.run_state import RunState
from projections.shared.audit import UnreadableStream
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions
from projections.shared.events import MeterEvent
from projections.shared.meter import CHECKPOINT_EVERY, Meter
from projections.state import InconsistentLog, apply, fold

T = TypeVar("T")

_BLOCK_EVENTS = CHECKPOINT_EVERY  # so each of a meter's blocks begins with a checkpoint
_KEPT_RECORDS, _KEPT_BLOCK_ENDS = 8_192, 4_096
_Folded = tuple[Head, Any]


@dataclass
class _Block:
    records: dict[int, Record]
    events: dict[int, Event] = field(default_factory=dict)
    # By the type of state, since a damaged event may name a run as a meter.
    states: dict[type, list[_Folded]] = field(default_factory=dict)

    def event(self, record: Record) -> Event:
        if (event := self.events.get(record.version)) is None:
            event = self.events[record.version] = decoded(record)
        return event


class PastStreams:
    """Gives any stream's state at any version, to one thread. States are shared: change none.

    A stream that is damaged or too short raises `UnreadableStream`.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._kept_records = store, 0
        self._blocks: OrderedDict[tuple[str, int], _Block] = OrderedDict()
        self._block_ends: OrderedDict[tuple[type, str, int], _Folded] = OrderedDict()

    def event(self, stream: str, version: int) -> Event:
        block = self._block_with(stream, version)
        return block.event(block.records[version])

    def meter(self, stream: str, version: int) -> Meter:
        if not version:
            return Meter(partial(self._meter_event, stream))
        block = self._block_with(stream, version)
        if Meter not in block.states:
            block.states[Meter] = [self._at_checkpoint(stream, version)]
        return cast(Meter, _fold_to(version, block, block.states[Meter], _meter_after)[1])

    def run(self, run_id: str, version: int) -> RunState:
        return self._state(RunState, run_id, version, _run_after)

    def latest_run(self, run_id: str) -> RunState:
        for record in read_back(self._store, run_id, 0, LATEST, 1):
            return self.run(run_id, record.version)
        raise UnreadableStream(f"there is no run {run_id}")

    def definitions(self, version: int) -> Definitions:
        if not version:
            return Definitions()
        return self._state(Definitions, DEFINITIONS_STREAM, version, _definitions_after)

    def _meter_event(self, stream: str, version: int) -> MeterEvent:
        return of_a_meter(stream, self.event(stream, version))

    def _at_checkpoint(self, stream: str, version: int) -> _Folded:
        before, empty = _before_block(version), self.meter(stream, 0)
        if not before:
            return Head(), empty
        event = self._meter_event(stream, before + 1)
        if event.checkpoint is None:
            raise UnreadableStream(f"event {before + 1} of {stream} has no checkpoint")
        head = self._block_with(stream, version).records[before + 1].head
        return head, empty._replace(version=before).after(event)

    def _state(
        self, kind: type[T], stream: str, version: int, after: Callable[[Any, Record, Event], T]
    ) -> T:
        block = self._block_with(stream, version)
        if kind not in block.states:
            before = _before_block(version)
            folded = self._nearest_block_end(kind, stream, before)
            while (end := folded[0].version + _BLOCK_EVENTS) <= before:
                earlier = self._block_with(stream, end)
                folded = _fold_to(end, earlier, earlier.states.setdefault(kind, [folded]), after)
                self._block_ends[kind, stream, end] = folded
                if len(self._block_ends) > _KEPT_BLOCK_ENDS:
                    self._block_ends.popitem(last=False)
            block.states[kind] = [folded]
        return cast(T, _fold_to(version, block, block.states[kind], after)[1])

    def _nearest_block_end(self, kind: type, stream: str, version: int) -> _Folded:
        ends = self._block_ends
        if version and (kind, stream, version) not in ends:
            kept = (end for k, s, end in ends if s == stream and k is kind and end < version)
            version = max(kept, default=0)
        if not version:
            return Head(), None
        ends.move_to_end((kind, stream, version))
        return ends[kind, stream, version]

    def _block_with(self, stream: str, version: int) -> _Block:
        before = _before_block(version)
        key, blocks = (stream, before), self._blocks
        block = blocks.get(key)
        if block is not None and version in block.records:
            blocks.move_to_end(key)
            return block
        # Even a block that is kept is read again, because a live stream grows.
        records = read_stream(self._store, stream, before, min(before + _BLOCK_EVENTS, LATEST))
        block = _Block({record.version: record for record in records})
        if version not in block.records:
            raise UnreadableStream(f"{stream} has no event {version}")
        self._kept_records += len(block.records) - len(blocks.pop(key, _Block({})).records)
        blocks[key] = block
        while self._kept_records > _KEPT_RECORDS:
            self._kept_records -= len(blocks.popitem(last=False)[1].records)
        return block


def _before_block(version: int) -> int:
    return (version - 1) // _BLOCK_EVENTS * _BLOCK_EVENTS


def _fold_to(
    version: int, block: _Block, states: list[_Folded], after: Callable[[Any, Record, Event], Any]
) -> _Folded:
    """Extend `states`, which has one for each version from its first, as far as `version`."""
    head, state = states[-1]
    while head.version < version:
        record = block.records.get(head.version + 1)
        if record is None or not record.follows(head):
            record = next(each for each in block.records.values() if each.version > head.version)
            raise UnreadableStream(
                f"event {record.version} of {record.stream} does not follow from the one before it"
            )
        head, state = record.head, after(state, record, block.event(record))
        states.append((head, state))
    return states[version - states[0][0].version]


def _run_after(before: RunState | None, record: Record, event: Event) -> RunState:
    try:
        if before is None:
            return fold([event])
        apply(state := before.copy(), event)
    except InconsistentLog as error:
        raise _unreadable(record, error) from None
    return state


def _meter_after(meter: Meter, record: Record, event: Event) -> Meter:
    return meter.after(of_a_meter(record.stream, event))


def _definitions_after(before: Definitions | None, record: Record, event: Event) -> Definitions:
    return (Definitions() if before is None else before).after(event)


def decoded(record: Record) -> Event:
    try:
        return decode(record)
    except UnreadableEvent as error:
        raise _unreadable(record, error) from None


def of_a_meter(stream: str, event: Event) -> MeterEvent:
    if not isinstance(event, MeterEvent):
        raise UnreadableStream(f"{event.type} has no place in {stream}")
    return event


def _unreadable(record: Record, error: Exception) -> UnreadableStream:
    return UnreadableStream(f"event {record.version} of {record.stream}: {error}")
