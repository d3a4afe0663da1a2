"""What observed limits would have stopped, and the warnings of one run."""

from cli.terminal import heading, paragraph, table
from cli.views.formats import dollars, tally
from ledger.queries.observed_limits import ObservedLimit
from ledger.queries.run.notices import Notice

_HEADINGS = {
    "limit.observed": "Limits that are only observed would have stopped it",
    "limit.approached": "Warnings",
}


def say_observed_limits(limits: list[ObservedLimit]) -> None:
    if not limits:
        return
    heading("What observed limits would have stopped")
    rows = [["LIMIT", "OF", "RUNS", "COMPLETED", "LATER CALLS", "THEIR COST"]]
    for row in limits:
        name = (row["limit"] or row["reason"]) + (f" ({row['cause']})" if row["cause"] else "")
        counts = map(tally, (row["runs"], row["completed_runs"], row["later_calls"]))
        cost = row["later_cost_micros"]
        rows.append([name, row["scope"], *counts, "unknown" if cost is None else dollars(cost)])
    table(rows, right={2, 3, 4, 5})
    paragraph("A run counts under each limit that it met. Later calls are its own model calls.")


def say_notices(notices: list[Notice]) -> None:
    for kind, title in _HEADINGS.items():
        if alike := [notice for notice in notices if notice["type"] == kind]:
            heading(title)
            for notice in alike:
                paragraph(notice["detail"], f"  event {notice['version']}: ")
