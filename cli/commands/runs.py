import click

from cli.options import filters, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import say
from cli.views.runs import say_none_selected, say_runs, say_window
from ledger.queries.run_ids import newest_run
from ledger.queries.runs import RUN_COLUMNS, list_runs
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
@table_options
def command(selection: RunFilter, limit: int, form: Form) -> None:
    """List runs, newest first."""
    store = open_ledger("read")
    found = list_runs(store, selection, limit + 1 if limit else None)
    runs = found[: limit or None]

    def say_text() -> None:
        if not runs:
            say_none_selected(selection, store.location, log_is_empty=newest_run(store) is None)
            return
        say_runs(runs)
        say_window(selection)
        if len(found) > len(runs):
            say(f"These are the newest {limit:,}. For all, add --limit 0.")

    say_table(form, RUN_COLUMNS, runs, say_text)
