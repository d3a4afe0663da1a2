"""Check the arguments of `Ledger.run`, and merge its limits with those of haltledger.toml."""

from collections.abc import Mapping
from uuid import UUID

from ledger.config import Config, Layer, merged
from ledger.gate.blocks import checked_name
from ledger.gate.run import Run
from ledger.gate.run_start import RunOptions
from projections.limits import Limits
from projections.values import label


def run_options(
    config: Config,
    name: str,
    limits: Limits | None,
    key: object,
    user: object,
    tags: Mapping[str, object] | None,
    route: str | None,
    parent: Run | str | None,
) -> RunOptions:
    if not isinstance(limits, Limits | None):
        raise TypeError(f"limits is a {type(limits).__name__}; give Limits(max_steps=..., ...)")
    if not isinstance(tags, Mapping | None):
        raise TypeError(f"tags is a {type(tags).__name__}; give a dict of names and values")
    if not isinstance(parent, Run | str | None):
        raise TypeError(f"parent is a {type(parent).__name__}; give a run or its id")
    if key is not None and (type(key) not in (str, int, UUID) or key == ""):
        raise TypeError(f"key is {key!r:.40}; give the conversation's id, such as 'chat-17'")
    if key is not None and parent is not None:
        raise ValueError("a sub-run cannot have a key; give the key to its parent")
    name = checked_name("the run's name", name)
    route = config.route_for(name, None if route is None else str(route))
    defaults, *own = *config.layers(route), Layer("code", limits or Limits())
    applied, sources = merged([defaults, *own])
    return RunOptions(
        name=name,
        limits=applied,
        has_own_limits=any(source != defaults.source for source in sources.values()),
        key=None if key is None else str(key),
        user=None if user is None else str(user),
        tags={label(key): label(value) for key, value in (tags or {}).items()},
        route=None if route is None else label(route),
        route_why=config.routes[route].why if route and route in config.routes else None,
        parent=parent.id if isinstance(parent, Run) else parent and label(parent),
    )
