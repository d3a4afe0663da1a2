from datetime import timedelta
from functools import partial

import click

from cli.options import by_option, content_note_option, filters, json_option, open_ledger
from cli.terminal import complain_of, paragraph, progress, say, say_json
from cli.time_options import read_age
from cli.views.formats import outcome
from ledger.admin.finish import FinishedRun, finish_runs
from ledger.context import LedgerContext
from ledger.queries.selection import RunFilter


@click.command("finish")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@filters
@click.option(
    "--idle-for",
    metavar="AGE",
    callback=read_age,
    help="Only runs whose last event is older than this, such as 30d.",
)
@by_option
@content_note_option
@click.option("--dry-run", is_flag=True, help="List what would be finished, and change nothing.")
@json_option
def command(
    runs: tuple[str, ...],
    selection: RunFilter,
    idle_for: timedelta | None,
    by: str,
    note: str | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    """End idle runs, so that their keys start new ones.

    Name them, or give --idle-for or filters to finish each idle run that matches. A finished run
    can be erased. A named run that was halted or cancelled stays so, and gives up its key.
    """
    if not runs and selection.is_everything and idle_for is None:
        raise click.UsageError("name a RUN, or give --idle-for 30d or a filter such as --user ID")
    results, failures = finish_runs(
        LedgerContext(open_ledger("read" if dry_run else "write")),
        runs,
        selection,
        idle_for=idle_for,
        by=by,
        note=note,
        dry_run=dry_run,
        progress=partial(progress, "Checking" if dry_run else "Finishing"),
    )
    if as_json:
        say_json(results)
        return complain_of(failures)
    for run in results:
        paragraph(_outcome_words(run, dry_run=dry_run))
    if not (results or failures):
        say("No idle run matches. Nothing changed.")
    elif dry_run:
        say("This was a dry run. Nothing changed.")
    return complain_of(failures)


def _outcome_words(run: FinishedRun, *, dry_run: bool) -> str:
    if not run["finished"]:
        return f"Run {run['id']} stays {outcome(run)}. Nothing changed."
    if run["reason"]:
        verb = "would give" if dry_run else "has given"
        return f"Run {run['id']} stays {outcome(run)}, and {verb} up its key."
    return f"{'Would finish' if dry_run else 'Finished'} run {run['id']}."
