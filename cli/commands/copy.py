import os
from contextlib import closing

import click

from cli.options import given_db, json_option
from cli.terminal import EXIT_FINDING, paragraph, progress, say, say_json
from cli.views.formats import counted
from ledger.copy.outcome import Copied
from ledger.copy.whole_ledger import copy_ledger
from ledger.errors import LedgerError, NoLedger
from ledger.log.connect import IsBundle, open_store, open_unmigrated
from ledger.log.migration import migrate
from ledger.log.store import Store
from ledger.queries.run_ids import count_streams


@click.command("copy")
@click.argument("source")
@click.option(
    "--with-budgets",
    is_flag=True,
    help="In a merge, let the source's budgets and breaker bind the target's runs from now on.",
)
@json_option
def command(source: str, with_budgets: bool, as_json: bool) -> int:
    """Copy or merge another ledger into this one.

    SOURCE is an SQLite file or a postgresql:// URL. The ledger that --db names is made if it is
    not there. It is safe to repeat or interrupt. What either side has erased is erased in the
    other too. Exits 1 if something could not be copied, and names it.
    """
    with (
        closing(_open_source(source)) as store,
        closing(open_unmigrated(given_db(), "create")) as target,
    ):
        if os.path.realpath(target.location) == os.path.realpath(store.location):
            raise click.UsageError("SOURCE is the ledger that --db names; give --db the target")
        migrate(target)
        with progress("Copying", lambda: count_streams(store)) as advance:
            copied = copy_ledger(
                store,
                target,
                lambda: open_store(source, "write"),
                with_budgets=with_budgets,
                advance=advance,
            )
    if as_json:
        say_json(copied)
    else:
        _say_copied(copied)
    return EXIT_FINDING if copied["problems"] else 0


def _open_source(source: str) -> Store:
    if not source:
        raise click.UsageError("SOURCE is empty; give a file's path or a postgresql:// URL")
    try:
        return open_store(source, "read")
    except IsBundle as found:
        raise LedgerError(f"{found.path} is a bundle; copy the ledger that it came from") from None
    except NoLedger as error:
        raise LedgerError(f"{str(error).rpartition('; ')[0]}; check SOURCE") from None


def _say_copied(copied: Copied) -> None:
    paragraph(
        f"Copied {counted(copied['events'], 'event')} to {copied['target']}: "
        f"{counted(copied['new'], 'new run')}, {copied['extended']:,} extended, "
        f"{copied['unchanged']:,} already there."
    )
    for side, runs in (
        ("target", copied["erased_in_target"]),
        ("source", copied["erased_in_source"]),
    ):
        if runs:
            paragraph(f"Erased {counted(len(runs), 'run')} in the {side}, as the other side had.")
    if changed := copied["limits_changed"]:
        paragraph(
            f"Changed in the target, to match the source: {', '.join(changed)}.", "", "yellow"
        )
    if left := copied["streams_left"]:
        paragraph(f"The target keeps its own, and did not take the source's: {', '.join(left)}.")
    if problems := copied["problems"]:
        say()
        say(f"The copy is not complete: {counted(len(problems), 'problem')}.", "red")
        for problem in problems:
            say(f"  {problem['id']}  {problem['cause']}", bold=True)
            paragraph(problem["detail"], "    ")
