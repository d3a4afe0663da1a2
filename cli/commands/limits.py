from datetime import datetime, timedelta

import click

from cli.options import json_option, open_ledger
from cli.terminal import EXIT_FINDING, heading, paragraph, say, say_json, table, to_json
from cli.time_options import period_end, period_start
from cli.views.breaker import breaker_terms
from cli.views.budgets import budget_terms, say_overrides
from cli.views.limits_at import say_limits_at
from ledger.context import LedgerContext
from ledger.errors import NoLedger
from ledger.queries.limits import (
    ConfiguredLimits,
    LimitEntry,
    SharedLimits,
    configured_limits,
    shared_limits,
)
from ledger.report.limits_at import limits_at
from projections.halts import format_amount
from projections.zero import NOTHING


def _last_instant(
    context: click.Context, option: click.Parameter, text: str | None
) -> datetime | None:
    """The time that `text` names, or the last instant of the day or period."""
    start, end = period_start(context, option, text), period_end(context, option, text)
    return start and end and max(start, end - timedelta.resolution)


@click.command("limits")
@click.argument("route", required=False)
@click.option(
    "--at",
    metavar="DATE",
    callback=_last_instant,
    help="Show what the log says was in force at this time, or at the end of this day or period.",
)
@json_option
def command(route: str | None, at: datetime | None, as_json: bool) -> int:
    """Show the limits that apply, and where each comes from.

    It checks haltledger.toml, and needs no ledger. Limits that the application's code passes to
    a run override these. With --at it reads only the log, and ROUTE may be the name of runs that
    had no route.
    """
    if at is not None:
        then = limits_at(open_ledger("read"), at, route)
        if as_json:
            say_json(then)
        else:
            say_limits_at(then)
        return EXIT_FINDING if then["damaged_runs"] else 0
    configured = configured_limits(route)
    if as_json:
        say_json({**configured, **shared_limits(_ledger_if_any())})
    else:
        say_limits(configured)
        say_shared(shared_limits(_ledger_if_any()))
    return 0


def _ledger_if_any() -> LedgerContext | None:
    try:
        return LedgerContext(open_ledger("read"))
    except NoLedger:
        # A ledger that cannot be reached may well have budgets, so that stays an error.
        return None


def say_limits(configured: ConfiguredLimits) -> None:
    say(f"File:  {configured['file'] or 'none; there is no haltledger.toml in this folder'}")
    if configured["route"] is not None:
        say(f"Route: {configured['route']}")
        paragraph(
            configured["why"] or "No such route is defined, so the defaults apply.", "Why:   "
        )
    say()
    table([["LIMIT", "VALUE", "FROM"], *map(_row, configured["limits"])])
    if tools := [[tool, *_row(each)] for tool, own in configured["tools"].items() for each in own]:
        say()
        table([["TOOL", "SETTING", "VALUE", "FROM"], *tools])
    say()
    say("Limits that your code passes to a run override these.")
    if configured["route"] is None and configured["routes"]:
        heading("Routes (see each with: haltledger limits ROUTE)")
        for name, why in configured["routes"].items():
            paragraph(f"{name}: {why}", "  ")


def say_shared(shared: SharedLimits) -> None:
    if shared["ledger"] is None:
        say()
        say("There is no ledger yet, so no budget or breaker is in force.")
        return
    heading(f"Across runs, in {shared['ledger']}")
    for budget in shared["budgets"]:
        paragraph(f"budget {budget['name']}: {budget_terms(budget)}", "  ")
        say_overrides(budget, "    ")
    if not shared["budgets"]:
        say("  no budget")
    if (breaker := shared["breaker"]) is None:
        say("  no breaker")
    elif breaker["state"] == "open":
        paragraph(f"breaker, OPEN: {breaker_terms(breaker)}", "  ", "red")
    else:
        paragraph(f"breaker, closed: {breaker_terms(breaker)}", "  ")


def _row(entry: LimitEntry) -> list[str]:
    value = entry["value"]
    if isinstance(value, bool):
        text = "on" if value else "off"
    elif isinstance(value, int):
        text = format_amount(value, entry["unit"])
    elif value == NOTHING:
        text = NOTHING
    else:
        text = "off" if value is None else to_json(value)
    return [entry["limit"], text, entry["source"]]
