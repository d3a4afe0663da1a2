from functools import partial

import click

from cli.limit_options import read_changes
from cli.options import filters, open_ledger
from cli.tables import Form, table_options
from cli.terminal import complain_of, progress
from cli.views.runs import say_none_selected, say_window
from cli.views.whatif import WhatIfPrinter
from ledger.queries.run_ids import newest_run
from ledger.queries.selection import RunFilter
from ledger.queries.whatif import what_if
from projections.rules import RULES_VERSION


@click.command("whatif")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option(
    "--set",
    "settings",
    metavar="FIELD=VALUE",
    multiple=True,
    help="A limit to try, such as max_cost=0.40, max_active_time=off or "
    "tools.search.max_calls=5. To compare values of one field: max_steps=10,20,40.",
)
@click.option(
    "--rules",
    metavar="VERSION",
    type=click.IntRange(1, RULES_VERSION),
    help="Count loops and failures by this version of the rules, in place of each run's own.",
)
@filters
@table_options
def command(
    runs: tuple[str, ...],
    settings: tuple[str, ...],
    rules: int | None,
    selection: RunFilter,
    form: Form,
) -> int:
    """Try other limits on recorded runs.

    Shows which runs would halt, what that saves, and how many of them had succeeded. Each run
    keeps its own limits, except those that you set. Nothing is written.
    """
    # In `--set a=1 b=2`, click takes the second for a run.
    changes = read_changes([*settings, *(word for word in runs if "=" in word)], rules)
    store = open_ledger("read")
    names = [word for word in runs if "=" not in word]
    answer = what_if(store, names, selection, changes.limits, partial(progress, "Trying"), rules)
    printer = WhatIfPrinter(changes, answer)
    printer.read(form)
    if form == "text" and printer.has_runs:
        printer.say()
        say_window(selection)
    elif form == "text" and not answer.damaged:
        say_none_selected(selection, store.location, log_is_empty=newest_run(store) is None)
    printer.warn_of_unused_tools()
    return complain_of(answer.damaged)
