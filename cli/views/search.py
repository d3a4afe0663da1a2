"""What a search of content found, and what it could not look at."""

from collections.abc import Iterator

from cli.views.formats import counted
from ledger.queries.content.search import GAPS, SearchTotals


def search_summary(totals: SearchTotals) -> Iterator[str]:
    runs = counted(totals.runs, "run")
    if totals.matched_runs:
        yield f"Found in {totals.matched_runs:,} of {runs}."
    else:
        yield f"Nothing matched in {runs}."
    if short := totals.gaps.total():
        causes = ", ".join(f"{totals.gaps[gap]:,} {gap}" for gap in GAPS if totals.gaps[gap])
        yield f"{counted(short, 'run')} could not be searched in full: {causes}."
    if totals.gaps["damaged"]:
        yield "To see what is damaged, run `haltledger audit`."
    if totals.imported_runs:
        imported = counted(totals.imported_runs, "imported run")
        yield f"Of the prompts of {imported}, only the user's first message was kept."
