from collections.abc import Mapping
from typing import Any

import click

from cli.options import by_option, command_line, from_flags, json_option, note_option, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import paragraph, say, say_json
from cli.views.budgets import budget_terms, override_terms, say_budgets
from ledger.admin import budgets as admin
from ledger.context import LedgerContext
from ledger.queries.budgets import budget_definitions, list_budgets, override_settings
from projections.shared.settings import Budget, Override

_COLUMNS = (
    *("name", "per", "value", "key", "window_ms", "max_cost_micros", "settled_micros"),
    *("held_micros", "left_micros", "max_runs", "runs", "left_runs"),
    *("period", "timezone", "limit_micros", "limit_runs"),
)


@click.group("budget")
def command() -> None:
    """Limit spend and runs across all processes."""


@command.command("set")
@click.argument("name")
@click.option("--window", metavar="DURATION", help="It slides. Such as 15m, 1h or 7d.")
@click.option("--period", metavar="day|week|month", help="A calendar period, in place of --window.")
@click.option("--timezone", metavar="ZONE", help="Of the period, such as Europe/Berlin. Else UTC.")
@click.option("--max-cost", metavar="DOLLARS", help="The most to spend in that time.")
@click.option("--max-runs", metavar="N", help="The most runs to start in that time.")
@click.option("--per", metavar="user|route|tag:KEY", help="Give each value a budget of its own.")
@click.option("--enforce", metavar="on|off", help="With off, only record whom it would refuse.")
@click.option("--warn-at", metavar="SHARE", help="Record a warning at this share, such as 0.8.")
@click.option("--require-key", is_flag=True, help="Refuse a run that lacks what --per names.")
@click.option("--count-earlier", is_flag=True, help="Open with what the period already holds.")
@click.option("--if-missing", is_flag=True, help="Leave a budget of this name as it is.")
@by_option
@note_option
@json_option
def set_budget(
    name: str,
    count_earlier: bool,
    if_missing: bool,
    by: str,
    note: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Define a budget, or replace the one of this name.

    It binds every run from its next call; with --per, only those that have a user, a route or
    that tag. The ledger is created if it is not there.
    """
    budget = from_flags(Budget, name=name, **flags)
    context = LedgerContext(open_ledger("create"))
    before = budget_definitions(context).get(name)
    changed = admin.set_budget(
        context, budget, by, note, if_missing=if_missing, count_earlier=count_earlier
    )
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
        start = "opens with what its period holds" if count_earlier else "starts empty"
        paragraph(
            f"It {'keeps what it has counted' if kept else start}, and binds each run "
            f"from its next call in {context.store.location}."
        )


@command.command("override")
@click.argument("name")
@click.argument("key")
@click.option("--max-cost", metavar="DOLLARS", help="In place of the budget's.")
@click.option("--max-runs", metavar="N", help="In place of the budget's.")
@click.option("--blocked", is_flag=True, help="Allow it nothing.")
@click.option("--until", metavar="TIME", help="When it ends, such as 2027-01-01T00:00+01:00.")
@by_option
@note_option
@json_option
def override(name: str, key: str, by: str, note: str | None, as_json: bool, **flags: Any) -> None:
    """Give one user, route or tag value its own limit."""
    own = from_flags(Override, **flags)
    changed = admin.override_budget(LedgerContext(open_ledger("write")), name, key, own, by, note)
    settings = override_settings(own)
    if as_json:
        say_json({"name": name, **settings, "changed": changed})
    else:
        state = "now" if changed else "already"
        paragraph(f"For {key}, budget {name} is {state} {override_terms(settings)}.")


@command.command("remove-override")
@click.argument("name")
@click.argument("key")
@by_option
@note_option
@json_option
def remove_override(name: str, key: str, by: str, note: str | None, as_json: bool) -> None:
    """Put one user, route or tag value back under the budget's own limit."""
    changed = admin.override_budget(LedgerContext(open_ledger("write")), name, key, None, by, note)
    if as_json:
        say_json({"name": name, "changed": changed})
    elif changed:
        paragraph(f"Removed the override of budget {name} for {key}.")
    else:
        paragraph(f"Budget {name} has no override for {key}. Nothing changed.")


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
        paragraph(f"Removed budget {name}. Live runs are free of it from their next call.")
