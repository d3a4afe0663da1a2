"""Copy the streams that belong to no run: definitions, seals, and an operator's other records."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ledger.copy.heads import COPY_LOCK, inserts, missing_heads, read_head
from ledger.copy.outcome import Refusal
from ledger.errors import LedgerError
from ledger.log.store import Store
from ledger.log.stream_cache import StreamReader
from ledger.log.streams import read_stream
from projections.chain import Head, Record, UnreadableEvent, decode
from projections.events import Event
from projections.evidence.events import SealAdded
from projections.shared.definitions import DEFINITIONS_STREAM
from projections.shared.events import MeterEvent
from projections.state import InconsistentLog


def extend(
    source: Store, target: Store, stream: str, admit: Callable[[Event], None]
) -> Iterator[int]:
    """Add the events that the target lacks, until one is refused. Yield how many each time."""

    def append(record: Record) -> int:
        if target.holds(record):  # another copy was first
            return 0
        if not record.follows(read_head(target, stream)):
            raise Refusal("diverged", "the two ledgers have different events for it")
        target.execute(inserts([record]))
        return 1

    head = read_head(target, stream)
    if (shared := min(head.version, read_head(source, stream).version)) and missing_heads(
        target, [(stream, *each.head) for each in read_stream(source, stream, shared - 1, shared)]
    ):
        raise Refusal("diverged", "the two ledgers have different events for it")
    for record in read_stream(source, stream, head.version):
        admit(_sound_event(record, head))
        yield target.transact([COPY_LOCK, stream], partial(append, record))
        head = record.head


def admit_if_backed(target: Store, event: Event) -> None:
    """Refuse an event that speaks of something which the target does not have."""
    if isinstance(event, SealAdded) and (lacking := missing_heads(target, event.heads)):
        raise Refusal(
            "linked",
            f"a seal covers events of {lacking[0]} that the target lacks, so its checkpoint and "
            "later ones do not verify there",
        )
    if isinstance(event, MeterEvent) and event.run_id:
        raise Refusal(
            "linked",
            f"the target's count stops before run {event.run_id}, which was not copied, so it "
            "lacks what was used from then on",
        )


def shared_definitions(source: Store, target: Store) -> int:
    """The version up to which the two have the same definitions."""
    pairs = zip(*(read_stream(each, DEFINITIONS_STREAM) for each in (source, target)), strict=False)
    return max((ours.version for theirs, ours in pairs if theirs == ours), default=0)


def limits_in_force(store: Store) -> dict[str, object]:
    """Each budget and the breaker, by what a person calls it, in a form that can be compared."""
    streams = StreamReader(store)
    try:
        defined = streams.folded_definitions().state
        limits: dict[str, object] = {
            f"budget {name}": (each.prefix, each.budget) for name, each in defined.budgets.items()
        }
        if breaker := defined.breaker:
            opened = "damaged"  # which refuses the runs that it counts
            with suppress(InconsistentLog):
                opened = str(streams.folded_meter(breaker.stream).state.opened is not None)
            limits["the breaker"] = (breaker.stream, breaker.breaker, opened)
    except InconsistentLog as error:
        raise DamagedDefinitions(
            f"the budgets of {store.location} cannot be read ({error}); see: haltledger audit"
        ) from None
    return limits


class DamagedDefinitions(LedgerError):
    """Nobody can tell which budgets a ledger has."""


def _sound_event(record: Record, head: Head) -> Event:
    with suppress(UnreadableEvent):
        if record.follows(head):
            return decode(record)
    raise Refusal("damaged", f"its event {record.version} is damaged; audit the source")
