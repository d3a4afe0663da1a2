from functools import partial

import click

from cli.limit_options import read_budget, read_changes, read_output_cap
from cli.options import filters, open_ledger
from cli.tables import Form, say_table, table_options
from cli.terminal import complain_of, progress
from cli.views.runs import say_none_selected, say_window
from cli.views.whatif import WhatIfPrinter
from cli.views.whatif_budget import say_budget_trial
from ledger.context import LedgerContext
from ledger.queries.selection import RunFilter
from ledger.queries.whatif import what_if
from ledger.queries.whatif_budget import RefusedRun, what_if_budget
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
    "--budget",
    metavar="FIELD=VALUE,...",
    multiple=True,
    help="A budget to try, with the fields of budget set: max_cost=5,period=day,per=user.",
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
    budget: tuple[str, ...],
    rules: int | None,
    selection: RunFilter,
    form: Form,
) -> int:
    """Try other limits on recorded runs.

    Shows which runs would halt, what that saves, and how many of them had succeeded. Each run
    keeps its own limits, except those that you set. With --budget the runs share that budget, and
    it shows who would have been refused, and when. Nothing is written.
    """
    # In `--set a=1 b=2`, click takes the second for a run.
    settings += tuple(word for word in runs if "=" in word)
    names = [word for word in runs if "=" not in word]
    if budget:
        return _try_budget(budget, read_output_cap(settings, rules), names, selection, form)
    changes = read_changes(settings, rules)
    store = open_ledger("read")
    answer = what_if(store, names, selection, changes.limits, partial(progress, "Trying"), rules)
    printer = WhatIfPrinter(changes, answer)
    printer.read(form)
    if form == "text" and printer.has_runs:
        printer.say()
        say_window(selection)
    elif form == "text" and not answer.damaged:
        say_none_selected(selection, store)
    printer.warn_of_unused_tools()
    return complain_of(answer.damaged)


def _try_budget(
    terms: tuple[str, ...], cap: int | None, names: list[str], selection: RunFilter, form: Form
) -> int:
    budget, context = read_budget(terms), LedgerContext(open_ledger("read"))
    answer = what_if_budget(context, names, selection, budget, cap, partial(progress, "Reading"))

    def say_text() -> None:
        say_budget_trial(",".join(terms), answer)
        say_window(selection)

    say_table(form, tuple(RefusedRun.__annotations__), answer["runs"], say_text, document=answer)
    return complain_of(answer["damaged"])
