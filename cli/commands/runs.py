import click

from cli.options import filters, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import say
from cli.views.runs import say_none_selected, say_runs, say_window, warn_none_selected
from ledger.queries.runs import RUN_COLUMNS, SORT_KEYS, list_runs
from ledger.queries.selection import RunFilter


@click.command("runs")
@filters
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    default=50,
    metavar="N",
    show_default=True,
    help="How many to list; 0 for all.",
)
@click.option(
    "--sort",
    type=click.Choice(list(SORT_KEYS)),
    help="Put the greatest first, so that --limit takes the top.",
)
@table_options
def command(selection: RunFilter, limit: int, sort: str | None, form: Form) -> None:
    """List runs, newest first."""
    store = open_ledger("read")
    found = list_runs(store, selection, limit + 1 if limit else None, sort)
    runs = found[: limit or None]
    if not runs:
        warn_none_selected(selection, form)

    def say_text() -> None:
        if not runs:
            say_none_selected(selection, store)
            return
        say_runs(runs, sort)
        say_window(selection)
        if len(found) > len(runs):
            which = f"top {limit:,} by {sort}" if sort else f"newest {limit:,}"
            say(f"These are the {which}. For all, add --limit 0.")

    say_table(form, RUN_COLUMNS, runs, say_text)
