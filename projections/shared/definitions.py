"""Which budgets and which breaker are in force, and which of their meters bind a run."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from projections.events import Event, RunStarted
from projections.shared import events as shared
from projections.shared.settings import Breaker, Budget
from projections.state import InconsistentLog

DEFINITIONS_STREAM = "admin:limits"


class DefinedBudget(NamedTuple):
    budget: Budget
    # Its meters' ids begin with this. A new limit or window keeps it, and so what was spent.
    prefix: str
    event: shared.BudgetSet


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
                prefix = f"budget:{budget.name}:{version}:"
                if old is not None and old.budget.per == budget.per:
                    prefix = old.prefix
                budgets[budget.name] = DefinedBudget(budget, prefix, event)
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

    def bind(self, started: RunStarted, parent: RunStarted | None) -> dict[str, Any]:
        """The fields of `run.started` that say what binds it. A parent's budgets bind its child."""
        budgets = dict(parent.budgets) if parent else {}
        for budget, prefix, _ in self.budgets.values():
            if (key := _key(budget, started)) is not None:
                budgets[prefix + key] = budget
        return {
            "definitions": self.version,
            "budgets": budgets,
            "breaker": self.breaker and self.breaker.breaker,
            "breaker_stream": self.breaker and self.breaker.stream,
        }


def _key(budget: Budget, started: RunStarted) -> str | None:
    """The run's user, route or tag that picks its meter. With None, the budget does not bind it."""
    match budget.per:
        case None:
            return ""
        case "user":
            return started.user_key
        case "route":
            return started.route
    return started.tags.get(budget.per.removeprefix("tag:"))
