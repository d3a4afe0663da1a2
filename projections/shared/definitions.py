"""Which budgets and which breaker are in force, and which of their meters bind a run."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self

from projections.events import Event, RunStarted
from projections.shared import events as shared
from projections.shared.budget_periods import dated, with_for_key
from projections.shared.settings import Breaker, Budget, Opening
from projections.state import InconsistentLog

DEFINITIONS_STREAM = "admin:limits"


class DefinedBudget(NamedTuple):
    budget: Budget
    # Its meters' ids begin with this. A new limit or window keeps it, and so what was spent.
    prefix: str
    event: shared.BudgetSet
    overrides: Mapping[str, shared.BudgetOverridden] = {}  # by key, as are the openings
    openings: Mapping[str, Opening] = {}

    def for_key(self, key: str, at: datetime) -> Budget:
        """The budget as it binds the runs that have this key."""
        override = self.overrides[key].override if key in self.overrides else None
        budget = with_for_key(self.budget, override=override, opening=self.openings.get(key))
        return dated(budget, at)


class DefinedBreaker(NamedTuple):
    breaker: Breaker
    stream: str
    event: shared.BreakerSet


class Definitions(NamedTuple):
    """The budgets and the breaker, as defined at one version of their stream."""

    version: int = 0
    budgets: Mapping[str, DefinedBudget] = {}
    breaker: DefinedBreaker | None = None

    def after(self, event: Event) -> Self:
        version, budgets, breaker = self.version + 1, dict(self.budgets), self.breaker
        match event:
            case shared.BudgetSet(budget=budget):
                old = budgets.get(budget.name)
                new = DefinedBudget(budget, f"budget:{budget.name}:{version}:", event)
                new = new._replace(openings=event.openings)
                if old is not None and event.recounted:
                    new = new._replace(overrides=old.overrides)
                elif old is not None and old.budget.per == budget.per:
                    openings = old.openings if old.budget.period == budget.period else {}
                    new = old._replace(budget=budget, event=event, openings=openings)
                budgets[budget.name] = new
            case shared.OpeningsCorrected() if event.name in budgets:
                openings = {**budgets[event.name].openings, **event.openings}
                budgets[event.name] = budgets[event.name]._replace(openings=openings)
            case shared.BudgetOverridden() if event.name in budgets:
                overrides = {**budgets[event.name].overrides, event.key: event}
                if event.override is None:
                    del overrides[event.key]
                budgets[event.name] = budgets[event.name]._replace(overrides=overrides)
            case shared.BudgetRemoved() if event.name in budgets:
                del budgets[event.name]
            case shared.BreakerSet():
                stream = breaker.stream if breaker else f"breaker:{version}"
                breaker = DefinedBreaker(event.breaker, stream, event)
            case shared.BreakerRemoved() if breaker is not None:
                breaker = None
            case _:
                raise InconsistentLog(f"{event.type} cannot come at this point of the definitions")
        return type(self)(version, budgets, breaker)

    def budgets_of(self, runs: Sequence[RunStarted], at: datetime) -> dict[str, Budget]:
        """The budgets that bind a run, by meter. `runs` are that run and its ancestors."""
        budgets: dict[str, Budget] = {}
        for defined in self.budgets.values():
            keys = keys_of(defined.budget, runs)
            budgets |= {defined.prefix + key: defined.for_key(key, at) for key in keys}
            if not keys and defined.budget.require_key:
                budgets[defined.prefix] = dated(with_for_key(defined.budget, is_missing=True), at)
        return budgets

    def bind(
        self, started: RunStarted, parent: RunStarted | None = None, *higher: RunStarted
    ) -> dict[str, Any]:
        """The fields of `run.started` that say what binds it. A parent's budgets bind its child."""
        if started.rules >= 2:
            budgets = self.budgets_of([started, *filter(None, [parent]), *higher], started.at)
        else:
            budgets = dict(parent.budgets) if parent else {}
            for defined in self.budgets.values():
                if (key := _key(defined.budget, started)) is not None:
                    budgets[defined.prefix + key] = defined.budget
        return {"definitions": self.version, "budgets": budgets, **self.breaker_fields()}

    def breaker_fields(self) -> dict[str, Any]:
        """The fields by which an event names the breaker."""
        return {
            "breaker": self.breaker and self.breaker.breaker,
            "breaker_stream": self.breaker and self.breaker.stream,
        }


def lineage(started: RunStarted, event: Callable[[str, int], Event]) -> list[RunStarted]:
    """The start of a run, and those of its ancestors from the nearest up."""
    firsts = (event(ancestor, 1) for ancestor in started.ancestors)
    return [started, *(first for first in firsts if isinstance(first, RunStarted))]


def keys_of(budget: Budget, runs: Sequence[RunStarted]) -> list[str]:
    """The keys that a run spends under, its highest ancestor's first."""
    tag, is_for_one, value = (budget.per or "").removeprefix("tag:").partition("=")
    keys = [_key(budget, run) for run in reversed(runs)]
    if is_for_one and any(run.tags.get(tag) == value for run in runs):
        keys.append(value)
    # A tag is kept as text, so `{"tenant": headers.get("tenant")}` can leave either of these.
    lacking = (None, "", "None") if budget.require_key else (None,)
    return [key or "" for key in dict.fromkeys(keys) if key not in lacking]


def _key(budget: Budget, started: RunStarted) -> str | None:
    """The run's user, route or tag that picks its meter. With None, the budget does not bind it."""
    match budget.per:
        case None:
            return ""
        case "user":
            return None if budget.require_key and started.has_empty_user else started.user_key
        case "route":
            return started.route
    return started.tags.get(budget.per.removeprefix("tag:"))
