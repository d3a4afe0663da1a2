"""Budgets and the breaker: what is in force, who changed it, and when the breaker opened."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from datetime import datetime, timedelta
from typing import TypedDict

from ledger.queries.budgets import (
    BreakerSettings,
    BudgetDefinition,
    BudgetSettings,
    OverrideSettings,
    SetBy,
    breaker_settings,
    budget_settings,
    definition_at,
    override_settings,
    set_by,
)
from ledger.report.capped_list import CappedList, Listing
from ledger.report.window import Window
from projections.actor import Actor
from projections.chain import Record, UnreadableEvent, decode
from projections.events import Event, RunStarted
from projections.halts import describe_trip
from projections.shared import events as shared
from projections.shared.breaker import cool_down_end
from projections.shared.definitions import (
    DEFINITIONS_STREAM,
    DefinedBreaker,
    DefinedBudget,
    Definitions,
    keys_of,
)
from projections.shared.settings import Budget
from projections.state import InconsistentLog

_POSITIONS = (shared.BreakerOpened.type, shared.BreakerClosed.type)


class BreakerInForce(BreakerSettings, SetBy):
    pass


Terms = BudgetSettings | BreakerSettings | OverrideSettings


class Change(TypedDict):
    at: datetime
    by: str | None
    actor: Actor | None
    note: str | None
    budget: str | None  # None for the breaker
    key: str | None  # of an override
    before: Terms | None
    after: Terms | None


class SharedLimitsSection(TypedDict):
    budgets: list[BudgetDefinition]
    breaker: BreakerInForce | None
    changes: Listing[Change]


class Closing(TypedDict):
    at: datetime
    cause: str
    by: str | None
    actor: Actor | None
    note: str | None


class Trip(TypedDict):
    at: datetime
    cause: str | None
    detail: str | None
    by: str | None
    actor: Actor | None
    note: str | None
    closed: Closing | None


class SharedLimits:
    """Collect budgets and the breaker as of the window's end.

    With `of_some_runs` it keeps only the overrides of the runs given to `add_run`, so that a report
    on one tenant names no other.
    """

    def __init__(
        self, window: Window, most_rows: int | None, now: datetime, *, of_some_runs: bool = False
    ) -> None:
        self._window, self._now, self._of_some_runs = window, now, of_some_runs
        self._overridden: dict[str | None, Budget] = {}  # one budget for each `per`
        self._keys: set[tuple[str | None, str]] = set()  # of the runs, each with its `per`
        self._withheld: dict[tuple[str | None, str], list[Change]] = {}
        self._breakers: list[tuple[datetime, DefinedBreaker | None]] = []
        self._latest = self._in_force = Definitions()
        self._changes, self._trips = CappedList[Change](most_rows), CappedList[Trip](most_rows)
        self._open_trips: dict[str, Trip] = {}
        self.breaker_streams: dict[str, None] = {}

    def watch(self, records: Iterable[Record]) -> Iterator[Record]:
        """Pass a stream on to its audit, and take note on the way. A meter can be very long."""
        for record in records:
            self.note(record)
            yield record

    def note(self, record: Record) -> None:
        with suppress(UnreadableEvent, InconsistentLog):  # the audit reports these
            if record.stream == DEFINITIONS_STREAM:
                self._define(decode(record))
            elif record.type in _POSITIONS:
                self._move(record.stream, decode(record))

    def add_run(self, started: RunStarted) -> None:
        """Show the overrides of this run's keys. The definitions must have been noted first."""
        for per, budget in self._overridden.items():
            for key in keys_of(budget, [started]):
                self._keys.add((per, key))
                for change in self._withheld.pop((per, key), ()):
                    self._changes.add(change, change["at"])

    def _shown(self, defined: DefinedBudget) -> DefinedBudget:
        if not self._of_some_runs:
            return defined
        per, overrides = defined.budget.per, defined.overrides.items()
        return defined._replace(overrides={k: o for k, o in overrides if (per, k) in self._keys})

    @property
    def breaker_stream(self) -> str | None:
        """That of the breaker in force."""
        return self._in_force.breaker.stream if self._in_force.breaker else None

    @property
    def limits(self) -> SharedLimitsSection:
        until = self._window.until
        end = min(self._now, until - timedelta.resolution) if until else self._now
        budgets, breaker = sorted(self._in_force.budgets.items()), self._in_force.breaker
        return {
            "budgets": [definition_at(self._shown(each), end) for _, each in budgets],
            "breaker": {**breaker_settings(breaker.breaker), **set_by(breaker.event)}
            if breaker
            else None,
            "changes": self._changes.listing,
        }

    @property
    def trips(self) -> Listing[Trip]:
        """The times that the breaker was open in the window, whenever it had opened."""
        trips = deepcopy(self._trips)
        for stream, trip in self._open_trips.items():
            if at := self._cooled_at(stream, trip, self._now):
                trip["closed"] = {
                    "at": at,
                    "cause": "cool_down",
                    "by": None,
                    "actor": None,
                    "note": None,
                }
            # A breaker that was removed or replaced is no longer open, though nothing closed it.
            end = at or (None if stream == self.breaker_stream else self._replaced_at(stream, trip))
            if self._window.overlaps(trip["at"], end):
                trips.add(trip, trip["at"])
        return trips.listing

    def _define(self, event: Event) -> None:
        before, self._latest = self._latest, self._latest.after(event)
        self._breakers.append((event.at, self._latest.breaker))
        if self._latest.breaker is not None:
            self.breaker_streams[self._latest.breaker.stream] = None
        if self._window.ends_after(event.at):
            self._in_force = self._latest
        if isinstance(event, shared.BudgetOverridden):
            budget = before.budgets[event.name].budget
            self._overridden[budget.per] = budget
        if isinstance(event, shared.OpeningsCorrected):
            return  # no limit changed, and the report lists the corrections themselves
        if isinstance(event, shared.Defined) and self._window.holds(event.at):
            name = event.name if isinstance(event, shared.BudgetRemoved) else None
            name = event.budget.name if isinstance(event, shared.BudgetSet) else name
            key = None
            if isinstance(event, shared.BudgetOverridden):
                name, key = event.name, event.key
            old, new = _terms(before, name, key), _terms(self._latest, name, key)
            change: Change = {
                "at": event.at,
                "by": event.by,
                "actor": event.actor,
                "note": event.note,
                "budget": name,
                "key": key,
                "before": old,
                "after": new,
            }
            if self._of_some_runs and name and key is not None:
                per = before.budgets[name].budget.per
                self._withheld.setdefault((per, key), []).append(change)
            else:
                self._changes.add(change, event.at)

    def _move(self, stream: str, event: Event) -> None:
        if isinstance(event, shared.BreakerClosed) and (trip := self._open_trips.pop(stream, None)):
            at = event.operated_at or event.at
            if event.cause == "cool_down":
                at = self._cooled_at(stream, trip, at) or at
            trip["closed"] = {
                "at": at,
                "cause": event.cause,
                "by": event.by,
                "actor": event.actor,
                "note": event.note,
            }
            if self._window.overlaps(trip["at"], at):
                self._trips.add(trip, trip["at"])
        elif isinstance(event, shared.BreakerOpened):
            at = event.operated_at or event.at
            opened: Trip = {
                "at": at,
                "cause": event.trip.limit if event.trip else "operator",
                "detail": describe_trip(event.trip) if event.trip else None,
                "by": event.by,
                "actor": event.actor,
                "note": event.note,
                "closed": None,
            }
            if (earlier := self._open_trips.get(stream)) and self._window.overlaps(
                earlier["at"], at
            ):
                self._trips.add(earlier, earlier["at"])
            self._open_trips[stream] = opened

    def _cooled_at(self, stream: str, trip: Trip, by: datetime) -> datetime | None:
        """When its cool-down ended, if it had `by` then. The log says so only at the next start."""
        defined = next((breaker for at, breaker in reversed(self._breakers) if at <= by), None)
        if trip["cause"] == "operator" or defined is None or defined.stream != stream:
            return None
        end = cool_down_end(defined.breaker, trip["at"])
        return end if end and end <= by else None

    def _replaced_at(self, stream: str, trip: Trip) -> datetime:
        others = (at for at, each in self._breakers if each is None or each.stream != stream)
        return next((at for at in others if at >= trip["at"]), trip["at"])


def _terms(definitions: Definitions, budget: str | None, key: str | None) -> Terms | None:
    if budget is None:
        return breaker_settings(definitions.breaker.breaker) if definitions.breaker else None
    defined = definitions.budgets.get(budget)
    if key is not None:
        event = defined.overrides.get(key) if defined else None
        return override_settings(event.override) if event and event.override else None
    return budget_settings(defined.budget) if defined else None
