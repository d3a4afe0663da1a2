"""How an event keeps limits, the breaker and a refused request: with their defaults spelled out.

So a run audits the same after a default has changed. But that goes only for the fields of format
1. A later field is left out while it has its default, which must therefore be "off" for good, so
that a release which does not know the field can read every event that does not use it.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

# By class. Never add to these. `kind`, which tells requests apart, is always written as well.
_FORMAT_1_FIELDS = {
    "Limits": {
        "max_steps",
        "max_consecutive_tool_failures",
        "loop_threshold",
        "cycle_threshold",
        "max_active_time",
        "max_elapsed_time",
        "max_model_calls",
        "max_total_tokens",
        "max_cost",
        "max_tool_calls",
        "max_output_tokens_per_call",
        "approval_ttl",
        "grant_ttl",
        "tools",
    },
    "ToolLimits": {"max_calls", "loop_threshold", "ignore_keys"},
    "Breaker": {"max_average_steps", "max_cost_per_hour", "window", "min_runs", "cool_down"},
    "ModelRequest": {
        "output_cap",
        "least_output_cap",
        "choices",
        "rates",
        "extras",
        "unbounded",
        "opaque",
    },
    "RetryRequest": {"max_retries", "retry_after_ms", "deadline_ms"},
    "ExitRequest": {"halted_run"},
    "Rates": {"cached_input", "cache_write", "extras"},
    "Tally": {"runs", "steps", "micros"},
}


def dump_in_full(value: BaseModel) -> dict[str, Any]:
    return value.model_dump(mode="json", exclude=_later_fields_that_are_off(value))


def _later_fields_that_are_off(value: object) -> dict[Any, Any]:
    """What to leave out at any depth, in the shape of pydantic's `exclude`."""
    off: dict[Any, Any] = {}
    inner: dict[Any, object] = {}
    if isinstance(value, BaseModel):
        always_written = {"kind", *_FORMAT_1_FIELDS.get(type(value).__name__, ())}
        for name, field in type(value).model_fields.items():
            held = getattr(value, name)
            if name not in always_written and held == field.get_default(call_default_factory=True):
                off[name] = True
            else:
                inner[name] = held
    elif isinstance(value, Mapping):
        inner = dict(value)
    elif isinstance(value, tuple):
        inner = dict(enumerate(value))
    return off | {key: found for key in inner if (found := _later_fields_that_are_off(inner[key]))}
