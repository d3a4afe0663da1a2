from functools import partial

import click

from cli.options import by_option, filters, json_option, open_ledger
from cli.terminal import complain_of, paragraph, progress, say, say_json
from cli.views.formats import counted, outcome
from ledger.admin.cancel import cancel_run
from ledger.context import LedgerContext
from ledger.queries.rows import JsonRow
from ledger.queries.selection import UNFINISHED, RunFilter, choose_runs, for_each


@click.command("cancel")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@filters
@by_option
@click.option("--note", metavar="TEXT", help="Why. It is kept as content, beside the log.")
@json_option
def command(
    runs: tuple[str, ...], selection: RunFilter, by: str, note: str | None, as_json: bool
) -> int:
    """Stop runs, in whichever process they are.

    Name them, or give filters to stop each running, waiting and interrupted run that matches.
    It takes effect at a run's next step, model call or tool. A run that has already ended is
    left as it is.
    """
    if not runs and selection.is_everything:
        raise click.UsageError("name a RUN, or give a filter such as --tag deploy=v12")
    context = LedgerContext(open_ledger("write"))
    chosen = choose_runs(context.store, runs, selection, UNFINISHED)
    with progress("Cancelling", lambda: len(chosen)) as advance:
        cancel = partial(cancel_run, context, by=by, note=note)
        results, failures = for_each(chosen, cancel, advance)
    if not as_json:
        _say_cancelled(results)
        if not chosen:
            say("No running, waiting or interrupted run matches. Nothing changed.")
    else:
        say_json(results)
    return complain_of(failures)


def _say_cancelled(results: list[JsonRow]) -> None:
    for run in results:
        if run["cancelled"]:
            say(f"Cancelled run {run['id']}.")
        else:
            paragraph(f"Run {run['id']} had already ended as {outcome(run)}. Nothing changed.")
    if count := sum(run["cancelled"] for run in results):
        who = "It" if len(results) == 1 else f"The {counted(count, 'cancelled run')}"
        paragraph(f"{who} can start nothing more. Calls in flight still finish, and are charged.")
