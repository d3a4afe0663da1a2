"""The page of one run."""

from cli.pages.files import written_whole
from cli.pages.render import render
from ledger.queries.rows import JsonRow
from ledger.queries.run.history import History
from ledger.report.usage_series import climbs
from projections.events import ApprovalDecided

MOST_ROWS = 1_000


def write_run_page(path: str, history: History, run: JsonRow) -> None:
    """`run` is what `show` says of it."""
    stop, state = history.stop, history.state
    halt = state.halt and state.halt.halt
    if stop and isinstance(stop.event, ApprovalDecided):
        halt = stop.event.expiry
    is_imported = state.started.source is not None
    drawn = [] if is_imported else climbs(history)
    fired = halt and (halt.limit, halt.scope)
    drawn = [climb for climb in drawn if climb.peak or (climb.limit, climb.scope) == fired]
    page = render(
        "run.html",
        run=run,
        is_imported=is_imported,
        climbs=sorted(drawn, key=lambda climb: (climb.limit, climb.scope) != fired),
        halt=halt,
        stop=stop and stop.version,
        stopped_at=stop and stop.event.at,
        events=history.entries[-1].version,
        most_rows=MOST_ROWS,
    )
    with written_whole(path, history.store) as file:
        file.write(page)
