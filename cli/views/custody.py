"""Holds, reviews and erasures, as `hold`, `show` and `why` print them."""

from collections import Counter

from cli.terminal import heading, paragraph, say, table
from cli.views.formats import at_length, counted, moment
from ledger.queries.custody import Act, CustodyRecord, Review
from ledger.queries.rows import JsonRow

_HOLD_OUTCOMES = {
    "held": "Held {}. `erase` refuses a held run until it is released.",
    "released": "Released {}.",
    "already_held": "Left {} under an earlier hold; see `hold --list`.",
    "not_held": "Found no hold on {}.",
    "erased": "Could not hold {}: already erased.",
    "damaged": "Could not change {}: the record of holds is damaged.",
}


def signed(act: Act | Review) -> str:
    why = f": {reason}" if (reason := act.get("reason")) else ""
    return f"by {act['by']} at {moment(act['at'])}{why}"


def say_custody(run: CustodyRecord) -> None:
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
