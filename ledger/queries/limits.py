"""The limits that a run would get, from haltledger.toml and from the ledger."""

from datetime import timedelta
from decimal import Decimal
from typing import TypedDict

from ledger.config import find_config, load_config, merged
from ledger.context import LedgerContext
from ledger.queries.budgets import (
    BreakerStatus,
    BudgetDefinition,
    breaker_status,
    budget_definitions,
)
from projections.durations import MILLISECOND
from projections.halts import Unit
from projections.limits import Limits, ToolLimits
from projections.money import to_micros


class LimitEntry(TypedDict):
    limit: str
    value: object  # a whole number if it has a unit, and None if it is off
    unit: Unit | None
    source: str


class ConfiguredLimits(TypedDict):
    file: str | None
    route: str | None
    why: str | None
    routes: dict[str, str]  # why each route has its limits
    limits: list[LimitEntry]
    tools: dict[str, list[LimitEntry]]


class SharedLimits(TypedDict):
    ledger: str | None
    budgets: list[BudgetDefinition]
    breaker: BreakerStatus | None


def shared_limits(context: LedgerContext | None) -> SharedLimits:
    """The budgets and the breaker in force. With no ledger there are none."""
    if context is None:
        return {"ledger": None, "budgets": [], "breaker": None}
    return {
        "ledger": context.store.location,
        "budgets": list(budget_definitions(context).values()),
        "breaker": breaker_status(context),
    }


def configured_limits(route: str | None) -> ConfiguredLimits:
    """The limits that haltledger.toml gives a run on this route, each with its source."""
    path, config = find_config(), load_config()
    if route is not None:
        config.route_for("", route)  # refuses a route that a run would be refused
    limits, sources = merged(config.layers(route))
    return {
        "file": str(path.absolute()) if path else None,
        "route": route,
        "why": config.routes[route].why if route is not None and route in config.routes else None,
        "routes": {name: each.why for name, each in config.routes.items()},
        "limits": [
            _entry(name, getattr(limits, name), sources.get(name, "built-in"))
            for name in Limits.model_fields
            if name != "tools"
        ],
        "tools": {
            tool: [
                _entry(name, getattr(own, name), source)
                for name in ToolLimits.model_fields
                if (source := sources.get(f"tools.{tool}.{name}"))
            ]
            for tool, own in limits.tools.items()
        },
    }


def _entry(name: str, value: object, source: str) -> LimitEntry:
    unit: Unit | None = None
    if name == "warn_at" and isinstance(value, Decimal):
        value = float(value)
    elif isinstance(value, Decimal):
        value, unit = to_micros(value), "micros"
    elif isinstance(value, timedelta):
        value, unit = value // MILLISECOND, "ms"
    elif value == () and name != "ignore_keys":
        value = None
    return {"limit": name, "value": value, "unit": unit, "source": source}
