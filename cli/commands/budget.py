from collections.abc import Mapping

import click

from cli.options import by_option, command_line, from_flags, json_option, note_option, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, say_json
from cli.views.budgets import budget_terms, say_budgets
from ledger.admin import budgets as admin
from ledger.context import LedgerContext
from ledger.queries.budgets import budget_definitions, list_budgets
from projections.shared.settings import Budget

_COLUMNS = (
    *("name", "per", "value", "key", "window_ms", "max_cost_micros", "settled_micros"),
    *("held_micros", "left_micros", "max_runs", "runs", "left_runs"),
)


@click.group("budget")
def command() -> None:
    """Limit spend and runs across all processes."""


@command.command("set")
@click.argument("name")
@click.option(
    "--window", metavar="DURATION", required=True, help="It slides. Such as 15m, 1h or 7d."
)
@click.option("--max-cost", metavar="DOLLARS", help="The most to spend in the window.")
@click.option("--max-runs", metavar="N", help="The most runs to start in the window.")
@click.option("--per", metavar="user|route|tag:KEY", help="Give each value a budget of its own.")
@by_option
@note_option
@json_option
def set_budget(name: str, by: str, note: str | None, as_json: bool, **flags: str | None) -> None:
    """Define a budget, or replace the one of this name.

    It binds the runs that start from now on; with --per, only those that have a user, a route or
    that tag. The ledger is created if it is not there.
    """
    budget = from_flags(Budget, name=name, **flags)
    context = LedgerContext(open_ledger("create"))
    before = budget_definitions(context).get(name)
    changed = admin.set_budget(context, budget, by, note)
    after = budget_definitions(context)[name]
    if as_json:
        say_json({**after, "changed": changed})
    elif not changed:
        paragraph(f"Budget {name} is already {budget_terms(after)}. Nothing changed.")
    else:
        paragraph(f"Budget {name} is now {budget_terms(after)}.")
        if before is not None:
            paragraph(f"It was {budget_terms(before)}.")
        kept = before is not None and before["per"] == after["per"]
        paragraph(
            f"It {'keeps what it has counted' if kept else 'starts empty'}, and binds the runs "
            f"that start from now on in {context.store.location}."
        )


@command.command("list")
@table_options
def list_them(form: Form) -> None:
    """Show what is settled, held and left of each budget."""
    budgets = list_budgets(LedgerContext(open_ledger("read")))

    def say_text() -> None:
        if budgets:
            say_budgets(budgets)
        else:
            say("No budget is set. For example:")
            say(f"  {command_line('budget set hourly --window 1h --max-cost 12')}")

    rows: list[Mapping[str, object]] = []
    for budget in budgets:
        rows += [{**budget, **entry} for entry in budget["usage"]]
        if not budget["usage"]:
            rows.append({**dict.fromkeys(_COLUMNS), **budget})
    say_table(form, _COLUMNS, rows, say_text, document=budgets)


@command.command("remove")
@click.argument("name")
@by_option
@note_option
@json_option
def remove(name: str, by: str, note: str | None, as_json: bool) -> None:
    """Remove a budget. Set again, it starts empty."""
    admin.remove_budget(LedgerContext(open_ledger("write")), name, by, note)
    if as_json:
        say_json({"name": name, "changed": True})
    else:
        paragraph(f"Removed budget {name}. Runs that have already started stay bound by it.")
