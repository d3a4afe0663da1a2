from collections import Counter
from functools import partial

import click

from cli.options import by_option, chosen_note, filters, json_option, note_options, open_ledger
from cli.terminal import (
    EXIT_ERROR,
    complain,
    complain_of,
    paragraph,
    progress,
    say,
    say_json,
    table,
)
from cli.views.actor import actor_words
from cli.views.formats import counted, moment
from ledger.admin.holds import (
    HoldChange,
    HoldInForce,
    hold_runs,
    list_holds,
)
from ledger.context import LedgerContext
from ledger.queries.selection import RunFilter

_OUTCOMES = {
    "held": "Held {}. `erase` refuses a held run until it is released.",
    "released": "Released {}.",
    "already_held": "Left {} under an earlier hold for this matter; see `hold --list`.",
    "not_held": "Found no such hold on {}.",
    "erased": "Could not hold {}: already erased.",
    "damaged": "Could not change {}: the record of holds is damaged.",
}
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
@click.option("--matter", metavar="NAME", help="The name of the hold. Default: the note.")
@click.option("--release", is_flag=True, help="End one matter's holds, and leave any others.")
@click.option("--list", "listing", is_flag=True, help="List the holds in force.")
@by_option
@note_options
@json_option
def command(
    runs: tuple[str, ...],
    selection: RunFilter,
    matter: str | None,
    release: bool,
    listing: bool,
    by: str,
    note: str | None,
    older_note: str | None,
    as_json: bool,
) -> int:
    """Protect runs from erasure.

    Name them, or give filters to hold each run that matches now. A run has one hold for each
    matter, and can be erased once all are released. Exits 2 if a run that you name was
    already erased, or if no run matches.
    """
    note = chosen_note(note, older_note, "--ended-for")
    is_everything = not runs and selection.is_everything
    if listing and (release or note):
        raise click.UsageError("--list changes nothing, so it takes no --release or --note")
    if is_everything and not listing and not (release and matter):
        raise click.UsageError("name a RUN, give a filter such as --user u-17, or give --list")
    store = open_ledger("read" if listing else "write")
    if listing:
        every_hold, damaged = list_holds(store, runs, selection)
        holds = [h for h in every_hold if matter in (None, h["matter"])]
        if as_json:
            say_json(holds)
        else:
            _say_holds(holds)
        return complain_of(dict.fromkeys(damaged, _REFUSALS["damaged"]))

    results, left, doubtful = hold_runs(
        LedgerContext(store),
        runs,
        selection,
        by=by,
        note=note,
        matter=matter,
        release=release,
        progress=partial(progress, "Releasing" if release else "Holding"),
    )
    if as_json:
        say_json(results)
    else:
        _say_changes(results)
    if left:
        which = counted(len(left), "sub-run")
        complain(
            f"this leaves {which} with no hold, which `erase` can still reach: {' '.join(left)}"
        )
    for run_id in doubtful:
        done = "its holds stay" if release else "it is held in case it does"
        complain(f"run {run_id} is too damaged to tell whether it matches, so {done}")
    refusals = _REFUSALS if runs else ["damaged"]
    code = complain_of(
        {run["id"]: _REFUSALS[run["outcome"]] for run in results if run["outcome"] in refusals}
    )
    return EXIT_ERROR if doubtful or not (results or release) else code


def _say_changes(results: list[HoldChange]) -> None:
    if not results:
        say("No run matches. Nothing changed.")
    for outcome, count in Counter(run["outcome"] for run in results).items():
        which = f"run {results[0]['id']}" if len(results) == 1 else counted(count, "run")
        paragraph(_OUTCOMES[outcome].format(which))
    for matter in sorted({run["hold"]["matter"] for run in results if run["hold"]}):
        paragraph(matter, "Matter: ")


def _say_holds(holds: list[HoldInForce]) -> None:
    if not holds:
        say("No run is held.")
        return
    rows = [
        [
            hold["id"],
            moment(hold["at"]),
            hold["matter"],
            hold["by"],
            hold["reason"] or "",
            actor_words(hold["actor"]),
        ]
        for hold in holds
    ]
    table([["RUN", "SINCE", "MATTER", "BY", "REASON", "FROM"], *rows])
