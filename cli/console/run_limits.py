"""One run's limits in plain words, and the form that names another value for one of them."""

from collections.abc import Mapping

import click

from cli.console.visit import Problem
from cli.limit_options import read_amendment
from cli.views.limit_pairs import limit_pairs
from ledger.queries.run.gauges import GaugeReading
from ledger.queries.run.history import History
from projections.gauge import Gauge
from projections.halts import Halt
from projections.limits import Limits
from projections.zero import zero_warnings

_CAP = "max_output_tokens_per_call"
_CHOICES = {
    "max_cost": "Cost",
    "max_steps": "Steps",
    "loop_threshold": "Repeats in a row",
    "cycle_threshold": "Cycles in a row",
    "max_consecutive_tool_failures": "Tool failures in a row",
    "max_model_calls": "Model calls",
    "max_tool_calls": "Tool calls",
    "max_total_tokens": "Tokens",
    "max_active_time": "Working time",
    "max_elapsed_time": "Total time",
    _CAP: "Output tokens per call",
    "approval_ttl": "Wait for an approval",
    "grant_ttl": "Wait after an approval",
}
_NAMES = _CHOICES | {
    "max_calls": "Calls",
    "max_runs": "Runs",
    "max_retries": "Retries",
    "max_retry_after": "Wait for a retry",
    "deadline": "Deadline",
    "wrap_up_cost": "Cost of the last call",
}


def gauge_name(gauge: Gauge) -> str:
    kind, _, owner = gauge.scope.partition(":")
    name = _NAMES.get(gauge.limit, gauge.limit)
    if kind == "budget" and gauge.limit == "max_cost":
        return f"Budget {owner}"
    return name if kind == "run" else f"{name}, {kind} {owner}"


def bar_parts(reading: GaugeReading) -> list[tuple[str, float, float]]:
    """The class, start and width of each part, in percent. The limit stands at 80."""
    gauge, start, parts = reading.gauge, 0.0, []
    asked = "refused" if reading.refuses else "estimated"
    used = "refused" if reading.refuses and gauge.requested == 0 else "reported"
    for kind, number in (used, gauge.settled), ("held", gauge.held), (asked, gauge.requested):
        if number and start < 100:
            width = min(100 - start, number * 80 / gauge.value if gauge.value else 100)
            parts.append((kind, round(start, 2), round(width, 2)))
            start += width
    return parts


def limit_choices(history: History) -> dict[str, str]:
    """The label of each field that a form offers, with its value now."""
    limits, now = history.state.limits, dict(limit_pairs(history.state.limits))
    choices = {field: (name, now.get(field, "off")) for field, name in _CHOICES.items()}
    for tool in limits.tools:
        for field in "max_calls", "loop_threshold":
            if value := now.get(f"{tool}.{field}"):
                choices[f"tools.{tool}.{field}"] = f"{_NAMES[field]}, tool {tool}", value
    if history.state.started.is_imported:
        return _CHOICES
    return {
        field: f"{name.removesuffix(' in a row')} (now {value})"
        for field, (name, value) in choices.items()
    }


def field_behind(halt: Halt | None) -> str | None:
    """The run's own setting that gave this halt, as a form names it."""
    kind, _, tool = halt.scope.partition(":") if halt else ("", "", "")
    if halt is None or kind not in ("run", "tool"):
        return None
    return f"tools.{tool}.{halt.limit}" if tool else halt.limit


def read_limit(fields: Mapping[str, str]) -> Limits | None:
    """What the fields `limit`, `value` and `cap` set, or None if they were left empty."""
    given = [(fields.get("limit", ""), fields.get("value", "")), (_CAP, fields.get("cap", ""))]
    given = [(field, value.strip()) for field, value in given if value.strip()]
    if next(zero_warnings(given), None):
        raise Problem(400, '0 is unclear; give "off" for no limit, or "nothing" to allow none')
    try:
        return read_amendment([f"{field}={value}" for field, value in given])
    except click.UsageError as error:
        field, colon, said = error.message.removeprefix("--set").lstrip(": ").partition(":")
        name = _NAMES.get(field.rpartition(".")[2], field)
        raise Problem(400, f"{name}{colon}{said}"[:300]) from None
