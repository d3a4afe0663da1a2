from functools import partial

import click

from cli.options import by_option, content_note_option, filters, json_option, open_ledger
from cli.terminal import complain_of, paragraph, progress, say, say_json
from cli.views.formats import counted, outcome
from ledger.admin.cancel import Cancellation, cancel_runs
from ledger.context import LedgerContext
from ledger.queries.selection import RunFilter


@click.command("cancel")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@filters
@by_option
@content_note_option
@click.option("--dry-run", is_flag=True, help="List what would be cancelled, and change nothing.")
@json_option
def command(
    runs: tuple[str, ...],
    selection: RunFilter,
    by: str,
    note: str | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Stop runs, in whichever process they are.

    Name them, or give filters to stop each unfinished run that matches, idle ones included.
    It takes effect at a run's next step, model call or tool. A run that has already ended is
    left as it is.
    """
    if not runs and selection.is_everything:
        raise click.UsageError("name a RUN, or give a filter such as --tag deploy=v12")
    results, failures = cancel_runs(
        LedgerContext(open_ledger("read" if dry_run else "write")),
        runs,
        selection,
        by=by,
        note=note,
        dry_run=dry_run,
        progress=partial(progress, "Checking" if dry_run else "Cancelling"),
    )
    if as_json:
        say_json(results)
    elif results or failures:
        _say_cancelled(results, dry_run=dry_run)
    else:
        say("No running, idle, waiting or interrupted run matches. Nothing changed.")
    return complain_of(failures)


def _say_cancelled(results: list[Cancellation], *, dry_run: bool) -> None:
    for run in results:
        if run["cancelled"]:
            say(f"Cancelled run {run['id']}.")
        elif run.get("would_cancel"):
            say(f"Would cancel run {run['id']}, which is {run['status']}.")
        else:
            paragraph(f"Run {run['id']} had already ended as {outcome(run)}. Nothing changed.")
    if count := sum(run["cancelled"] for run in results):
        who = "It" if len(results) == 1 else f"The {counted(count, 'cancelled run')}"
        paragraph(f"{who} can start nothing more. Calls in flight still finish, and are charged.")
    if dry_run:
        say("This was a dry run. Nothing changed.")
