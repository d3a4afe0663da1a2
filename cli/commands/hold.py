import click

from cli.options import by_option, chosen_note, filters, json_option, note_options, open_ledger
from cli.terminal import complain, complain_of, progress, say_json
from cli.views.custody import say_hold_changes, say_holds
from cli.views.formats import counted
from ledger.admin.custody import signature
from ledger.admin.holds import change_holds, holds_in_force, unheld_sub_runs
from ledger.context import LedgerContext
from ledger.queries.selection import RunFilter, choose_runs

_REFUSALS = {
    "erased": "it was already erased, so there is nothing left to hold",
    "damaged": "the record of its holds is damaged; see: haltledger audit",
}


def _rename_reason_filter(command: click.Command) -> click.Command:
    """Spell the filter --ended-for, because here --reason is the older name of --note."""
    next(option for option in command.params if option.name == "reason").opts = ["--ended-for"]
    return command


@_rename_reason_filter
@click.command("hold")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@filters
@click.option("--release", is_flag=True, help="End the holds, so that the runs can be erased.")
@click.option("--list", "listing", is_flag=True, help="List the holds in force.")
@by_option
@note_options
@json_option
def command(
    runs: tuple[str, ...],
    selection: RunFilter,
    release: bool,
    listing: bool,
    by: str,
    note: str | None,
    older_note: str | None,
    as_json: bool,
) -> int:
    """Protect runs from erasure.

    Name them, or give filters to hold each run that matches now. A run has one hold at most,
    which lasts until it is released. Exits 2 if a run that you name was already erased.
    """
    note = chosen_note(note, older_note, "--ended-for")
    is_everything = not runs and selection.is_everything
    if listing and (release or note):
        raise click.UsageError("--list changes nothing, so it takes no --release or --note")
    if is_everything and not listing:
        raise click.UsageError("name a RUN, give a filter such as --user u-17, or give --list")
    store = open_ledger("read" if listing else "write")
    chosen = [] if is_everything else choose_runs(store, runs, selection, "TRUE")
    if listing:
        wanted = set(chosen)
        holds = [hold for hold in holds_in_force(store) if is_everything or hold["id"] in wanted]
        (say_json if as_json else say_holds)(holds)
        return 0

    signed = signature(store, chosen, by, note)
    with progress("Releasing" if release else "Holding", lambda: len(chosen)) as advance:
        results = change_holds(
            LedgerContext(store), chosen, signed, release=release, advance=advance
        )
    (say_json if as_json else say_hold_changes)(results)
    if not release and (left := unheld_sub_runs(store, chosen)):
        which = counted(len(left), "sub-run")
        complain(
            f"this leaves {which} with no hold, which `erase` can still reach: {' '.join(left)}"
        )
    refusals = _REFUSALS if runs else ["damaged"]
    return complain_of(
        {run["id"]: _REFUSALS[run["outcome"]] for run in results if run["outcome"] in refusals}
    )
