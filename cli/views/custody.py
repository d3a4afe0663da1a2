"""Holds, reviews and erasures, as `hold`, `show` and `why` print them."""

from cli.terminal import heading, paragraph
from cli.views.formats import at_length, moment
from ledger.queries.custody import Act, CustodyRecord, Review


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
