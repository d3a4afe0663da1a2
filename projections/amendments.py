"""What people changed in a run: its limits, or its halt."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from projections import events as ev
from projections.limits import Limits


class Amended(NamedTuple):
    """An amendment or a reopening, and what it replaced."""

    version: int
    event: ev.Amendment
    limits_before: Limits
    halt: ev.HaltEvent | None = None  # the one that was lifted; a policy's abort has none
    ending: ev.RunFinished | None = None  # likewise


class ChangedLimit(NamedTuple):
    """One field, named as `--set` names it, with its values as JSON."""

    field: str
    was: Any
    value: Any


def amended(limits: Limits, changes: Limits | None) -> Limits:
    """`limits`, but for the fields that `changes` was given. That goes for each tool's too."""
    if changes is None:
        return limits
    tools = {name: _given(own) for name, own in limits.tools.items()}
    for name, own in changes.tools.items():
        tools[name] = tools.get(name, {}) | _given(own)
    return Limits(**_given(limits) | _given(changes) | {"tools": tools})


def changed_limits(before: Limits, changes: Limits | None) -> Iterator[ChangedLimit]:
    """The fields to which `changes` gives another value."""
    after = amended(before, changes)
    pairs: list[tuple[str, Any, Any]] = [("", before, after)]
    pairs += [(f"tools.{name}.", before.for_tool(name), own) for name, own in after.tools.items()]
    for prefix, old, new in pairs:
        was, values = old.model_dump(mode="json"), new.model_dump(mode="json")
        for name in type(new).model_fields:
            if name != "tools" and getattr(old, name) != getattr(new, name):
                yield ChangedLimit(prefix + name, was.get(name), values.get(name))


def _given(setting: Any) -> dict[str, Any]:
    return {name: getattr(setting, name) for name in setting.model_fields_set}
