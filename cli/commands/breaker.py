import click

from cli.options import by_option, from_flags, json_option, note_option, open_ledger
from cli.terminal import paragraph, say, say_json
from cli.views.breaker import breaker_terms, say_breaker
from ledger.admin import breaker as breaker_admin
from ledger.context import LedgerContext
from ledger.queries.budgets import breaker_status
from projections.shared.settings import Breaker

_UNSET = {"state": "unset"}


@click.group("breaker")
def command() -> None:
    """Refuse new runs while agents misbehave, or on your word."""


@command.command("set")
@click.option("--max-average-steps", metavar="N", help="Open above this many steps a run.")
@click.option("--max-cost-per-hour", metavar="DOLLARS", help="Open above this rate of spend.")
@click.option("--window", metavar="DURATION", help="How far back to look. Default: 15m.")
@click.option("--min-runs", metavar="N", help="Stay closed with fewer runs in it. Default: 10.")
@click.option(
    "--cool-down", metavar="DURATION", help="Close after this; 0 for never. Default: 15m."
)
@by_option
@note_option
@json_option
def set_breaker(by: str, note: str | None, as_json: bool, **flags: str | None) -> None:
    """Define the breaker, or replace all of its settings.

    An open breaker stays open. The ledger is created if it is not there.
    """
    breaker = from_flags(Breaker, **flags)
    if flags["max_average_steps"] is None and flags["max_cost_per_hour"] is None:
        raise click.UsageError("give --max-average-steps, --max-cost-per-hour or both")
    context = LedgerContext(open_ledger("create"))
    before = breaker_status(context)
    changed = breaker_admin.set_breaker(context, breaker, by, note)
    news = f"Set the breaker in {context.store.location}."
    if before is not None:
        news += f" Its settings were: {breaker_terms(before)}."
    _report(context, changed, as_json, news if changed else "It already has these settings.")


@command.command("status")
@json_option
def status(as_json: bool) -> None:
    """Show whether it is open, why, and what its window holds."""
    found = breaker_status(LedgerContext(open_ledger("read")))
    if as_json:
        say_json(found or _UNSET)
    else:
        say_breaker(found)


@command.command("open")
@by_option
@note_option
@json_option
def open_it(by: str, note: str | None, as_json: bool) -> None:
    """Refuse new runs until `breaker close`.

    It needs no `breaker set`. Runs that have started go on; `cancel` stops those.
    """
    context = LedgerContext(open_ledger("write"))
    changed = breaker_admin.open_breaker(context, by, note)
    news = "Opened the breaker. Runs that have started go on, unless you cancel them."
    _report(context, changed, as_json, news if changed else "An operator had already opened it.")


@command.command("close")
@by_option
@note_option
@json_option
def close(by: str, note: str | None, as_json: bool) -> None:
    """Admit new runs again, and start the window afresh."""
    context = LedgerContext(open_ledger("write"))
    changed = breaker_admin.close_breaker(context, by, note)
    _report(context, changed, as_json, "Closed the breaker." if changed else "It was not open.")


@command.command("remove")
@by_option
@note_option
@json_option
def remove(by: str, note: str | None, as_json: bool) -> None:
    """Remove the breaker, even an open one."""
    changed = breaker_admin.set_breaker(LedgerContext(open_ledger("write")), None, by, note)
    if as_json:
        say_json({**_UNSET, "changed": changed})
    elif changed:
        say("Removed the breaker. It refuses no more runs.")
    else:
        say("No breaker is set. Nothing changed.")


def _report(context: LedgerContext, changed: bool, as_json: bool, news: str) -> None:
    found = breaker_status(context)
    if as_json:
        say_json({**(found or _UNSET), "changed": changed})
    else:
        paragraph(news if changed else f"{news} Nothing changed.")
        say()
        say_breaker(found)
