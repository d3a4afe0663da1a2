"""Budgets: their terms in a phrase, and what is left of each."""

from cli.terminal import paragraph, say, table
from cli.views.actor import beside
from cli.views.formats import counted, dollars, dollars_cell, moment
from ledger.queries.budgets import BudgetSettings, BudgetStatus, BudgetUsage
from projections.durations import format_duration


def budget_terms(budget: BudgetSettings) -> str:
    limits = [dollars(budget["max_cost_micros"])] if budget["max_cost_micros"] else []
    if budget["max_runs"]:
        limits.append(counted(budget["max_runs"], "run"))
    whose = f"for each {_kind(budget)}" if budget["per"] else "for all runs together"
    return f"{' and '.join(limits)} in any {format_duration(budget['window_ms'])}, {whose}"


def say_budgets(budgets: list[BudgetStatus]) -> None:
    for number, budget in enumerate(budgets):
        if number:
            say()
        say(f"{budget['name']}: {budget_terms(budget)}", bold=True)
        when = moment(budget["set_at"])
        paragraph(f"set by {budget['set_by']} at {when}{beside(budget['set_actor'])}", "  ")
        if budget["set_note"]:
            paragraph(budget["set_note"], "  note: ")
        if not budget["usage"]:
            paragraph(f"No {_kind(budget)} has anything in the window.", "  ")
            continue
        rows = [row for entry in budget["usage"] for row in _rows(budget, entry)]
        # The value comes last, so that a long one moves no other column.
        header = ["", "LIMIT", "SETTLED", "HELD", "LEFT", (budget["per"] or "").upper()]
        colours = [None, *(None if left else "yellow" for left, _ in rows)]
        table([header, *(row for _, row in rows)], right={1, 2, 3, 4}, indent="  ", colours=colours)


def _rows(budget: BudgetSettings, entry: BudgetUsage) -> list[tuple[int | None, list[str]]]:
    """A row for each thing that the budget limits, beside how much of it is left."""
    value = entry["value"] or ""
    if budget["per"] == "user" and entry["value"] is None and entry["key"]:
        value = f"(id not kept: {entry['key'][:8]})"
    rows = []
    if most := budget["max_cost_micros"]:
        amounts = most, entry["settled_micros"], entry["held_micros"], entry["left_micros"]
        rows.append((entry["left_micros"], ["cost", *map(dollars_cell, amounts), value]))
    if most := budget["max_runs"]:
        cells = [f"{most:,}", f"{entry['runs']:,}", "-", f"{entry['left_runs']:,}"]
        rows.append((entry["left_runs"], ["runs", *cells, value]))
    return rows


def _kind(budget: BudgetSettings) -> str:
    return str(budget["per"]).replace("tag:", "value of the tag ", 1)
