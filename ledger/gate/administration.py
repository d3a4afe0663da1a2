"""Define budgets and the breaker, and work the breaker by hand. Each change is an event."""

from collections.abc import Callable
from typing import Any

from ledger.errors import LedgerError
from ledger.gate.house import House
from ledger.gate.links import damage_explained, taking_turn
from ledger.log.deadline import retrying, within
from ledger.log.reading import holds_record
from ledger.log.store import Store
from projections.across import events as shared
from projections.across.breaker import refusal
from projections.across.definitions import DEFINITIONS_STREAM, DefinedBreaker, Definitions
from projections.across.settings import Breaker, Budget
from projections.chain import Record, encode
from projections.halts import Halt
from projections.values import label, suggest

# Each function that changes something returns False if it was already so, and then writes nothing.


def set_budget(house: House, budget: Budget, by: str) -> bool:
    def change(now: Definitions) -> shared.Defined | None:
        if budget.name in now.budgets and now.budgets[budget.name].budget == budget:
            return None
        return shared.BudgetSet(at=house.now(), by=label(by), budget=budget)

    return _define(house, change)


def remove_budget(house: House, name: str, by: str) -> bool:
    def change(now: Definitions) -> shared.Defined:
        if name not in now.budgets:
            advice = suggest(name, now.budgets) if now.budgets else "none is set"
            raise LedgerError(f"there is no budget {name!r}; {advice}")
        return shared.BudgetRemoved(at=house.now(), by=label(by), name=name)

    return _define(house, change)


def set_breaker(house: House, breaker: Breaker | None, by: str) -> bool:
    def change(now: Definitions) -> shared.Defined | None:
        if breaker == (now.breaker and now.breaker.breaker):
            return None
        if breaker is None:
            return shared.BreakerRemoved(at=house.now(), by=label(by))
        return shared.BreakerSet(at=house.now(), by=label(by), breaker=breaker)

    return _define(house, change)


def open_breaker(house: House, by: str, note: str | None) -> bool:
    """Refuse new runs until `close_breaker`. This needs no thresholds, and outlasts a cool-down."""
    _define(
        house,
        lambda now: (
            None
            if now.breaker
            else shared.BreakerSet(at=house.now(), by=label(by), breaker=Breaker())
        ),
    )
    event = shared.BreakerOpened(**_signed(house, by, note))
    return _work_breaker(house, event, lambda opening: opening is None or bool(opening.run_id))


def close_breaker(house: House, by: str, note: str | None) -> bool:
    event = shared.BreakerClosed(**_signed(house, by, note), cause="operator")
    return _work_breaker(house, event, lambda opening: opening is not None)


def breaker_refusal(house: House) -> Halt | None:
    """What a run that started now would meet."""
    with damage_explained():
        if (defined := _breaker(house)) is None:
            return None
        meter = house.streams.folded_meter(defined.stream).state
        return refusal(defined.breaker, meter, house.now())


def _signed(house: House, by: str, note: str | None) -> dict[str, Any]:
    now = house.now()
    return {"at": now, "operated_at": now, "by": label(by), "note": note and label(note)}


def _breaker(house: House) -> DefinedBreaker | None:
    with damage_explained():
        return house.streams.folded_definitions().state.breaker


def _define(house: House, change: Callable[[Definitions], shared.Defined | None]) -> bool:
    def next_record() -> Record | None:
        head, definitions = house.streams.folded_definitions()
        event = change(definitions)
        return None if event is None else encode(DEFINITIONS_STREAM, head, event)

    return _append(house.store, DEFINITIONS_STREAM, next_record)


def _work_breaker(
    house: House, event: shared.MeterEvent, changes: Callable[[shared.MeterEvent | None], bool]
) -> bool:
    if (defined := _breaker(house)) is None:
        return False
    house.check_wall_clock()

    def next_record() -> Record | None:
        head, meter = house.streams.folded_meter(defined.stream)
        if not changes(None if meter.opened is None else meter.event(meter.opened)):
            return None
        return encode(defined.stream, head, meter.stamped(event, defined.breaker.window))

    return _append(house.store, defined.stream, next_record)


def _append(store: Store, stream: str, next_record: Callable[[], Record | None]) -> bool:
    """Append what `next_record` gives under the stream's lock, trying again through an outage."""
    record: Record | None = None

    def attempt() -> bool:
        nonlocal record
        with taking_turn(store, [stream]):
            # The last attempt may have been committed, with only its answer lost.
            if record is not None and holds_record(store, record):
                return True
            if (record := next_record()) is not None:
                store.append([record], [])
        return record is not None

    with within(store.timeout_seconds):
        return retrying(attempt, store.timeout_seconds)
