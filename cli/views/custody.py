"""Holds, reviews and erasures, as `hold`, `show` and `why` print them."""

from collections import Counter
from collections.abc import Callable

from cli.terminal import heading, paragraph, say, say_json, table
from cli.views.formats import at_length, counted, moment
from ledger.queries.rows import JsonRow

_HOLD_OUTCOMES = {
    "held": "Held {}. `erase` refuses a held run until it is released.",
    "released": "Released {}.",
    "already_held": "Left {} under an earlier hold; see `hold --list`.",
    "not_held": "Found no hold on {}.",
    "erased": "Could not hold {}: already erased.",
    "damaged": "Could not change {}: the record of holds is damaged.",
}


def signed(act: JsonRow) -> str:
    why = f": {act['reason']}" if act.get("reason") else ""
    return f"by {act['by']} at {moment(act['at'])}{why}"


def say_with_custody(run: JsonRow, say_run: Callable[[JsonRow], None], as_json: bool) -> None:
    if as_json:
        say_json(run)
        return
    say_run(run)
    if run["erasure"] or run["hold"] or run["reviews"]:
        heading("Custody")
    for review in run["reviews"]:
        paragraph(f"Reviewed {signed(review)}", "  ")
        if review["note"]:
            paragraph(at_length(review["note"]), "    note: ")
    if run["hold"]:
        paragraph(f"Held against erasure {signed(run['hold'])}", "  ")
    if run["erasure"]:
        paragraph(f"Its content was erased {signed(run['erasure'])}", "  ", "yellow")


def say_hold_changes(results: list[JsonRow]) -> None:
    if not results:
        say("No run matches. Nothing changed.")
    for outcome, count in Counter(run["outcome"] for run in results).items():
        which = f"run {results[0]['id']}" if len(results) == 1 else counted(count, "run")
        paragraph(_HOLD_OUTCOMES[outcome].format(which))


def say_holds(holds: list[JsonRow]) -> None:
    if not holds:
        say("No run is held.")
        return
    rows = [[hold["id"], moment(hold["at"]), hold["by"], hold["reason"] or ""] for hold in holds]
    table([["RUN", "SINCE", "BY", "REASON"], *rows])
