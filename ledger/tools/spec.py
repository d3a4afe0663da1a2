"""What was declared about a function as a tool."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from types import MethodType
from typing import Any, NamedTuple

from projections.events import Effect

NeedsApproval = bool | Callable[[dict[str, Any]], object]


class ToolSpec(NamedTuple):
    """A function, and what was declared about it as a tool."""

    function: Callable[..., Any]  # as it was written, with no gate
    name: str
    effect: Effect
    timeout: timedelta
    needs_approval: NeedsApproval = False


def as_declared(function: Any) -> ToolSpec:
    """A function's declaration as a tool, or the defaults if it has none."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise TypeError(
            f"cannot make a tool of a {type(function).__name__}; put this decorator directly on "
            "a Python function, below any framework's own"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"cannot make a tool of the generator {function.__name__}, whose work would come "
            "after its result was recorded; return a list"
        )
    spec: ToolSpec | None = getattr(function, "haltledger_tool", None)
    if spec is None:
        return ToolSpec(function, function.__name__, "local_mutation", timedelta(seconds=60))
    # Another decorator copies the attribute along, but its gate cannot be taken off from here.
    if getattr(function, "__wrapped__", None) is not spec.function:
        raise TypeError(
            f"{spec.name} is already a tool below another decorator, and would count twice; "
            "declare it once, above that decorator"
        )
    if inspect.ismethod(function):
        return spec._replace(function=MethodType(spec.function, function.__self__))
    return spec
