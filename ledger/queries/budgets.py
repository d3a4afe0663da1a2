"""The budgets and the breaker in force, and what their windows hold now."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal, TypedDict

from ledger.context import LedgerContext
from ledger.log.run_state import damage_explained
from ledger.log.store import Store
from ledger.queries.run_ids import streams_under
from projections.actor import Actor
from projections.durations import MILLISECOND
from projections.halts import describe_trip
from projections.money import to_micros
from projections.shared.allowance import Allowance, allowance, used
from projections.shared.breaker import average_millisteps, cool_down_end, hourly_micros, refusal
from projections.shared.budget_periods import span_of
from projections.shared.definitions import DefinedBreaker, DefinedBudget, Definitions
from projections.shared.events import BreakerClosed, BreakerOpened, Defined
from projections.shared.meter import Meter, Reading
from projections.shared.settings import Breaker, Budget, Override


class SetBy(TypedDict):
    set_by: str | None
    set_at: datetime
    set_actor: Actor | None
    set_note: str | None


class BudgetSettings(TypedDict):
    name: str
    per: str | None
    window_ms: int | None  # None with a period
    max_cost_micros: int | None
    max_runs: int | None
    period: str | None
    timezone: str | None
    require_key: bool
    enforce: bool
    warn_at: float | None


class OverrideSettings(TypedDict):
    max_cost_micros: int | None
    max_runs: int | None
    blocked: bool
    until: datetime | None


class OverrideDefinition(OverrideSettings, SetBy):
    key: str
    value: str | None  # None for a user whose id is not at hand


class BudgetDefinition(BudgetSettings, SetBy):
    overrides: list[OverrideDefinition]


class BudgetUsage(TypedDict):
    """What a window holds. A budget counts only what it limits, so the rest is None, not zero."""

    key: str | None
    value: str | None
    settled_micros: int | None
    held_micros: int | None
    left_micros: int | None
    runs: int | None
    left_runs: int | None
    limit_micros: int | None  # for this key, after any override
    limit_runs: int | None


class BudgetStatus(BudgetDefinition):
    resets_at: datetime | None
    usage: list[BudgetUsage]  # one entry if all runs share it, or else one for each value in use


class BreakerSettings(TypedDict):
    window_ms: int
    cool_down_ms: int | None
    min_runs: int | None
    max_average_millisteps: int | None
    max_cost_per_hour_micros: int | None


class BreakerPosition(TypedDict):
    """Whether the breaker is open, and what last opened or closed it."""

    state: Literal["open", "closed"]
    until: datetime | None
    cause: str | None
    detail: str | None
    by: str | None
    actor: Actor | None
    note: str | None
    since: datetime | None


class BreakerStatus(BreakerPosition, BreakerSettings, SetBy):
    runs: int
    steps: int
    average_millisteps: int
    cost_per_hour_micros: int


def budget_definitions(context: LedgerContext) -> dict[str, BudgetDefinition]:
    return {
        name: _definition(context, defined)
        for name, defined in sorted(definitions_in_force(context).budgets.items())
    }


def list_budgets(context: LedgerContext) -> list[BudgetStatus]:
    """The budgets in force, with what is left of each."""
    now, budgets = context.now(), sorted(definitions_in_force(context).budgets.items())
    with damage_explained():
        return [
            {
                **_definition(context, each),
                "resets_at": span.ends if (span := span_of(each.budget, now)) else None,
                "usage": _usage(context, each, now),
            }
            for _, each in budgets
        ]


def breaker_status(context: LedgerContext) -> BreakerStatus | None:
    if (defined := definitions_in_force(context).breaker) is None:
        return None
    breaker, now = defined.breaker, context.now()
    with damage_explained():
        meter = context.streams.folded_meter(defined.stream).state
        reading, position = meter.reading(now, breaker.window), _position(defined, meter, now)
    return {
        **position,
        **breaker_settings(breaker),
        "runs": reading.runs,
        "steps": reading.steps,
        "average_millisteps": average_millisteps(reading),
        "cost_per_hour_micros": hourly_micros(reading, breaker.window),
        **set_by(defined.event),
    }


def budget_settings(budget: Budget) -> BudgetSettings:
    return {
        "name": budget.name,
        "per": budget.per,
        "window_ms": budget.window // MILLISECOND if budget.window else None,
        "max_cost_micros": None if budget.max_cost is None else to_micros(budget.max_cost),
        "max_runs": budget.max_runs,
        "period": budget.period,
        "timezone": budget.period and (budget.timezone or "UTC"),
        "require_key": budget.require_key,
        "enforce": budget.enforce,
        "warn_at": None if budget.warn_at is None else float(budget.warn_at),
    }


def override_settings(override: Override) -> OverrideSettings:
    return {
        "max_cost_micros": None if override.max_cost is None else to_micros(override.max_cost),
        "max_runs": override.max_runs,
        "blocked": override.blocked,
        "until": override.until,
    }


def definition_at(defined: DefinedBudget, at: datetime) -> BudgetDefinition:
    """A budget, with the overrides that apply at `at`. A user is given only by their key."""
    overrides = [each for key in defined.overrides if (each := override_at(defined, key, at))]
    return {**budget_settings(defined.budget), **set_by(defined.event), "overrides": overrides}


def override_at(defined: DefinedBudget, key: str, at: datetime) -> OverrideDefinition | None:
    event = defined.overrides.get(key)
    if event is None or event.override is None or not event.override.applies_at(at):
        return None
    return {
        "key": key,
        "value": None if defined.budget.per == "user" else key,
        **override_settings(event.override),
        **set_by(event),
    }


def breaker_settings(breaker: Breaker) -> BreakerSettings:
    steps, dollars = breaker.max_average_steps, breaker.max_cost_per_hour
    return {
        "window_ms": breaker.window // MILLISECOND,
        "cool_down_ms": None if breaker.cool_down is None else breaker.cool_down // MILLISECOND,
        "min_runs": breaker.min_runs,
        "max_average_millisteps": None if steps is None else int(steps * 1_000),
        "max_cost_per_hour_micros": None if dollars is None else to_micros(dollars),
    }


def definitions_in_force(context: LedgerContext) -> Definitions:
    with damage_explained():
        return context.streams.folded_definitions().state


def _position(defined: DefinedBreaker, meter: Meter, now: datetime) -> BreakerPosition:
    breaker, halt = defined.breaker, refusal(defined.breaker, meter, now)
    version = meter.opened or meter.closed
    change = meter.event(version) if version else None
    position: BreakerPosition = {
        "state": "open" if halt else "closed",
        "until": halt.room_at if halt else None,
        "cause": None,
        "detail": None,
        "by": None,
        "actor": None,
        "note": None,
        "since": None,
    }
    if isinstance(change, BreakerOpened) and halt is None and breaker.cool_down:
        # Its closing is written only when the next run starts.
        return position | {"cause": "cool_down", "since": cool_down_end(breaker, change.at)}
    if isinstance(change, BreakerOpened | BreakerClosed):
        position |= {
            "by": change.by,
            "actor": change.actor,
            "note": change.note,
            "since": change.operated_at or change.at,
        }
        position["cause"] = change.cause if isinstance(change, BreakerClosed) else "operator"
    if isinstance(change, BreakerOpened) and change.trip is not None:
        position |= {"cause": change.trip.limit, "detail": describe_trip(change.trip)}
    return position


def _definition(context: LedgerContext, defined: DefinedBudget) -> BudgetDefinition:
    definition = definition_at(defined, context.now())
    if defined.budget.per == "user":
        for override in definition["overrides"]:
            override["value"] = user_id_of(context.store, override["key"])
    return definition


def set_by(event: Defined) -> SetBy:
    return {
        "set_by": event.by,
        "set_at": event.at,
        "set_actor": event.actor,
        "set_note": event.note,
    }


def _usage(context: LedgerContext, defined: DefinedBudget, now: datetime) -> list[BudgetUsage]:
    found = (key_usage(context, defined, key, now) for key in every_key(context.store, defined))
    return sorted((entry for entry, is_in_use in found if is_in_use), key=nearest_limit_first)


def every_key(store: Store, defined: DefinedBudget) -> Iterator[str]:
    """Each key that the budget has ever counted or overridden, once."""
    streams = streams_under(store, defined.prefix) if defined.budget.per else [defined.prefix]
    listed = dict.fromkeys([*defined.openings, *defined.overrides])
    for stream in streams:
        listed.pop(key := stream.removeprefix(defined.prefix), None)
        yield key
    yield from listed


def nearest_limit_first(entry: BudgetUsage) -> tuple[int, int]:
    return entry["left_micros"] or 0, entry["left_runs"] or 0


def key_usage(
    context: LedgerContext, defined: DefinedBudget, key: str, now: datetime
) -> tuple[BudgetUsage, bool]:
    """What one key has used, and whether there is anything to tell of it."""
    per, budget = defined.budget.per, defined.for_key(key, now)
    reading = used(budget, context.streams.folded_meter(defined.prefix + key).state, now)
    allowed = allowance(budget, now)
    is_in_use = per is None or any(reading) or allowed.is_overridden
    value = user_id_of(context.store, key) if per == "user" else key
    return _usage_entry(allowed, reading, per and key, per and value), is_in_use


def _usage_entry(
    allowed: Allowance, reading: Reading, key: str | None, value: str | None
) -> BudgetUsage:
    settled = held = left_micros = runs = left_runs = limit_micros = limit_runs = None
    if allowed.max_cost is not None:
        limit_micros = 0 if allowed.is_blocked else to_micros(allowed.max_cost)
        settled, held = reading.settled_micros, reading.held_micros
        left_micros = max(0, limit_micros - settled - held)
    if allowed.max_runs is not None:
        limit_runs = 0 if allowed.is_blocked else allowed.max_runs
        runs, left_runs = reading.runs, max(0, limit_runs - reading.runs)
    return {
        "key": key,
        "value": value,
        "settled_micros": settled,
        "held_micros": held,
        "left_micros": left_micros,
        "runs": runs,
        "left_runs": left_runs,
        "limit_micros": limit_micros,
        "limit_runs": limit_runs,
    }


def user_id_of(store: Store, key: str | None) -> str | None:
    sql = "SELECT user_id FROM runs WHERE user_key = ? AND user_id IS NOT NULL LIMIT 1"
    return next((user_id for (user_id,) in store.select(sql, (key,))), None)
