"""Define the breaker, and work it by hand. Each change is an event."""

from collections.abc import Callable
from datetime import datetime

from ledger.admin.definitions import (
    append_locked,
    define,
    operator_fields,
    unless_changed,
)
from ledger.context import LedgerContext
from ledger.errors import ChangedMeanwhile
from ledger.log.run_state import damage_explained
from ledger.queries.budgets import definitions_in_force
from projections.chain import Record, encode
from projections.halts import Halt
from projections.shared import events as shared
from projections.shared.breaker import refusal
from projections.shared.definitions import (
    DefinedBreaker,
    Definitions,
)
from projections.shared.settings import Breaker


def set_breaker(
    context: LedgerContext,
    breaker: Breaker | None,
    by: str,
    note: str | None = None,
    *,
    seen: int | None = None,
) -> bool:
    signed = operator_fields(context, by, note)

    def change(now: Definitions) -> shared.Defined | None:
        if breaker == (now.breaker and now.breaker.breaker):
            return None
        if breaker is None:
            return shared.BreakerRemoved(at=context.now(), **signed)
        return shared.BreakerSet(at=context.now(), **signed, breaker=breaker)

    return define(context, unless_changed(context, seen, lambda at: at.breaker, change))


def open_breaker(context: LedgerContext, by: str, note: str | None) -> bool:
    """Refuse new runs until `close_breaker`. This needs no thresholds, and outlasts a cool-down."""
    signed = operator_fields(context, by, note)
    define(
        context,
        lambda now: (
            None
            if now.breaker
            else shared.BreakerSet(at=context.now(), **signed, breaker=Breaker())
        ),
    )
    now = context.now()
    event = shared.BreakerOpened(at=now, operated_at=now, **signed)
    return _change_breaker(context, event, lambda opening: opening is None or bool(opening.run_id))


def close_breaker(
    context: LedgerContext, by: str, note: str | None, *, opened_at: datetime | None = None
) -> bool:
    """With `opened_at`, it ends that opening and no later one."""
    now, signed = context.now(), operator_fields(context, by, note)
    event = shared.BreakerClosed(at=now, operated_at=now, **signed, cause="operator")

    def changes(opening: shared.MeterEvent | None) -> bool:
        since = opening and (getattr(opening, "operated_at", None) or opening.at)
        if since and opened_at and since != opened_at:
            raise ChangedMeanwhile("the breaker was opened anew after you looked at it")
        return opening is not None

    return _change_breaker(context, event, changes)


def breaker_refusal(context: LedgerContext) -> Halt | None:
    """What a run that started now would meet."""
    with damage_explained():
        if (defined := _breaker(context)) is None:
            return None
        meter = context.streams.folded_meter(defined.stream).state
        return refusal(defined.breaker, meter, context.now())


def _breaker(context: LedgerContext) -> DefinedBreaker | None:
    return definitions_in_force(context).breaker


def _change_breaker(
    context: LedgerContext,
    event: shared.MeterEvent,
    changes: Callable[[shared.MeterEvent | None], bool],
) -> bool:
    if (defined := _breaker(context)) is None:
        return False
    context.check_wall_clock()

    def next_record() -> Record | None:
        head, meter = context.streams.folded_meter(defined.stream)
        if not changes(None if meter.opened is None else meter.event(meter.opened)):
            return None
        return encode(defined.stream, head, meter.stamped(event, defined.breaker.window))

    return append_locked(context.store, defined.stream, next_record)
