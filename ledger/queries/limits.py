"""The limits that a run would get from haltledger.toml, each with its source."""

from datetime import timedelta
from decimal import Decimal

from ledger.config import find_config, load_config, merged
from ledger.queries.rows import JsonRow
from projections.durations import MILLISECOND
from projections.limits import Limits, ToolLimits
from projections.money import to_micros


def configured_limits(route: str | None) -> JsonRow:
    path, config = find_config(), load_config()
    if route is not None:
        config.route_for("", route)  # refuses a route that a run would be refused
    limits, sources = merged(config.layers(route))
    return {
        "file": path and str(path.absolute()),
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


def _entry(name: str, value: object, source: str) -> JsonRow:
    unit = None
    if isinstance(value, Decimal):
        value, unit = to_micros(value), "micros"
    elif isinstance(value, timedelta):
        value, unit = value // MILLISECOND, "ms"
    return {"limit": name, "value": value, "unit": unit, "source": source}
