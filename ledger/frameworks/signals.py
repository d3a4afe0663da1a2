"""Exceptions by which a tool steers its framework. They are not failures."""

import dataclasses
import sys
from typing import Any, Literal, NamedTuple


class Signal(NamedTuple):
    """What such an exception means, and what it carries."""

    type: str
    means: Literal["paused", "deferred", "returned"]
    value: Any


def signal_of(error: Any) -> Signal | None:
    """None for any other exception. A subclass counts as the framework's own class."""
    for kind in type(error).__mro__:
        match kind.__module__, name := kind.__name__:
            case "langgraph.errors", "GraphInterrupt":
                asked = [{"value": each.value, "id": each.id} for each in error.args[0]]
                return Signal(name, "paused", asked)
            case "langgraph.errors", "ParentCommand":
                command = error.args[0]
                fields = {f.name: getattr(command, f.name) for f in dataclasses.fields(command)}
                return Signal(name, "returned", fields)
            case "langgraph.errors", "GraphBubbleUp":
                return Signal(name, "paused", str(error))
            case "pydantic_ai.exceptions", "ApprovalRequired":
                return Signal(name, "paused", error.metadata)
            case "pydantic_ai.exceptions", "CallDeferred":
                return Signal(name, "deferred", error.metadata)
            case "pydantic_ai.exceptions", "SkipToolExecution":
                return Signal(name, "returned", error.result)
    return None


def raised_again(type_name: str, value: Any) -> Exception | None:
    """A recorded signal as an exception, for a replay. None if its framework is not loaded."""
    errors: Any = sys.modules.get("langgraph.errors")
    types: Any = sys.modules.get("langgraph.types")
    pydantic_ai = sys.modules.get("pydantic_ai.exceptions")
    error: Exception | None = None
    match type_name:
        case "GraphInterrupt" if errors:
            error = errors.GraphInterrupt(tuple(types.Interrupt(**each) for each in value))
        case "ParentCommand" if errors:
            error = errors.ParentCommand(types.Command(**value))
        case "GraphBubbleUp" if errors:
            error = errors.GraphBubbleUp(value)
        case "ApprovalRequired" | "CallDeferred" | "SkipToolExecution" if pydantic_ai:
            error = getattr(pydantic_ai, type_name)(value)
    return error
