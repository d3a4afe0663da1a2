"""Holds, reviews and erasures, as `hold`, `show` and `why` print them."""

from cli.terminal import heading, paragraph
from cli.views.actor import beside
from cli.views.formats import at_length, moment
from ledger.queries.custody import Act, CustodyRecord, Review


def signed(act: Act | Review) -> str:
    why = f": {reason}" if (reason := act.get("reason")) else ""
    return f"by {act['by']} at {moment(act['at'])}{why}{beside(act['actor'])}"


def say_custody(run: CustodyRecord) -> None:
    if run["erasure"] or run["holds"] or run["reviews"] or run["recoveries"]:
        heading("Custody")
    for recovery in run["recoveries"]:
        paragraph(f"Recovered {signed(recovery)}", "  ")
    for review in run["reviews"]:
        paragraph(f"Reviewed {signed(review)}", "  ")
        if review["note"]:
            paragraph(at_length(review["note"]), "    note: ")
    for hold in run["holds"]:
        paragraph(f"Held against erasure {signed(hold)}", "  ")
        paragraph(hold["matter"], "    matter: ")
    if run["erasure"]:
        paragraph(f"Its content was erased {signed(run['erasure'])}", "  ", "yellow")
    if run["notes_erasure"]:
        paragraph(f"Its review notes were erased {signed(run['notes_erasure'])}", "  ", "yellow")
