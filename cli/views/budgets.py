"""Budgets: their terms in a phrase, and what is left of each."""

from cli.terminal import paragraph, say, table
from cli.views.actor import beside
from cli.views.formats import counted, dollars, dollars_cell, moment
from ledger.queries.budgets import (
    BudgetDefinition,
    BudgetSettings,
    BudgetStatus,
    BudgetUsage,
    OverrideSettings,
)
from projections.durations import format_duration


def budget_terms(budget: BudgetSettings) -> str:
    whose = f"for each {key_kind(budget)}" if budget["per"] else "for all runs together"
    if "=" in (per := budget["per"] or ""):
        whose = f"for the runs tagged {per.removeprefix('tag:')}"
    when = f"each {budget['period']} ({budget['timezone']})"
    if budget["window_ms"] is not None:
        when = f"in any {format_duration(budget['window_ms'])}"
    required = ", which every run must have" if budget["require_key"] else ""
    warning = f"; warns at {budget['warn_at'] * 100:g}%" if budget["warn_at"] else ""
    observed = "" if budget["enforce"] else "; only observed"
    return f"{_amounts(budget)} {when}, {whose}{required}{warning}{observed}"


def override_terms(override: OverrideSettings) -> str:
    until = f" until {moment(override['until'])}" if override["until"] else ""
    return ("blocked" if override["blocked"] else _amounts(override)) + until


def say_overrides(budget: BudgetDefinition, indent: str) -> None:
    for each in budget["overrides"]:
        whose = each["value"] or f"the user with key {each['key'][:8]}"
        signed = f"set by {each['set_by']} at {moment(each['set_at'])}"
        note = f"; note: {each['set_note']}" if each["set_note"] else ""
        paragraph(f"override for {whose}: {override_terms(each)}; {signed}{note}", indent)


def _amounts(limits: BudgetSettings | OverrideSettings) -> str:
    amounts = [dollars(limits["max_cost_micros"])] if limits["max_cost_micros"] else []
    if limits["max_runs"]:
        amounts.append(counted(limits["max_runs"], "run"))
    return " and ".join(amounts)


def say_budgets(budgets: list[BudgetStatus]) -> None:
    for number, budget in enumerate(budgets):
        if number:
            say()
        say(f"{budget['name']}: {budget_terms(budget)}", bold=True)
        when = moment(budget["set_at"])
        paragraph(f"set by {budget['set_by']} at {when}{beside(budget['set_actor'])}", "  ")
        if budget["set_note"]:
            paragraph(budget["set_note"], "  note: ")
        if budget["resets_at"]:
            say(f"  starts again at {moment(budget['resets_at'])}")
        say_overrides(budget, "  ")
        if not budget["usage"]:
            stretch = budget["period"] or "window"
            paragraph(f"No {key_kind(budget)} has anything in the {stretch}.", "  ")
            continue
        rows = [row for entry in budget["usage"] for row in _rows(entry)]
        # The value comes last, so that a long one moves no other column.
        header = ["", "LIMIT", "SETTLED", "HELD", "LEFT", (budget["per"] or "").upper()]
        colours = [None, *(None if left else "yellow" for left, _ in rows)]
        table([header, *(row for _, row in rows)], right={1, 2, 3, 4}, indent="  ", colours=colours)


def key_name(entry: BudgetUsage) -> str:
    if entry["value"] is None and entry["key"]:
        return f"(id not kept: {entry['key'][:8]})"
    return entry["value"] or ""


def _rows(entry: BudgetUsage) -> list[tuple[int | None, list[str]]]:
    """A row for each thing that the budget limits, beside how much of it is left."""
    value, rows = key_name(entry), []
    if (most := entry["limit_micros"]) is not None:
        amounts = most, entry["settled_micros"], entry["held_micros"], entry["left_micros"]
        rows.append((entry["left_micros"], ["cost", *map(dollars_cell, amounts), value]))
    if (most := entry["limit_runs"]) is not None:
        cells = [f"{most:,}", f"{entry['runs']:,}", "-", f"{entry['left_runs']:,}"]
        rows.append((entry["left_runs"], ["runs", *cells, value]))
    return rows


def key_kind(budget: BudgetSettings) -> str:
    return str(budget["per"]).replace("tag:", "value of the tag ", 1)
