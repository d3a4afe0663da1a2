"""What the page of one run shows."""

from datetime import datetime
from typing import TypedDict

from ledger.log.store import Store
from ledger.queries.run.history import read_history
from ledger.queries.run.show import ShownImport, ShownRun, show_history
from ledger.queries.run_ids import resolve_run
from ledger.report.usage_series import UsageSeries, usage_series
from projections.events import ApprovalDecided
from projections.halts import Halt


class RunPage(TypedDict):
    run: ShownRun | ShownImport
    is_imported: bool
    usage: list[UsageSeries]  # of the limits that it drew on, the one that stopped it first
    halt: Halt | None
    stop: int | None  # the event that stopped it
    stopped_at: datetime | None
    events: int


def run_page(store: Store, run: str, now: datetime) -> RunPage:
    history = read_history(store, resolve_run(store, run))
    stop, state = history.stop, history.state
    halt = state.halt.halt if state.halt else None
    if stop and isinstance(stop.event, ApprovalDecided):
        halt = stop.event.expiry

    def has_fired(series: UsageSeries) -> bool:
        return halt is not None and (series.limit, series.scope) == (halt.limit, halt.scope)

    usage = [] if state.started.is_imported else usage_series(history)
    used = [series for series in usage if series.peak or has_fired(series)]
    return {
        "run": show_history(history, now),
        "is_imported": state.started.is_imported,
        "usage": sorted(used, key=lambda series: not has_fired(series)),
        "halt": halt,
        "stop": stop.version if stop else None,
        "stopped_at": stop.event.at if stop else None,
        "events": history.entries[-1].version,
    }
