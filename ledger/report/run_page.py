"""What the page of one run shows."""

from datetime import datetime
from typing import Any, TypedDict, cast

from ledger.log.store import Store
from ledger.queries.rows import ShownContent
from ledger.queries.run.history import read_history
from ledger.queries.run.show import ShownImport, ShownRun, show_history
from ledger.queries.run_ids import resolve_run
from ledger.report.usage_series import UsageSeries, usage_series
from projections.events import ApprovalDecided
from projections.halts import Halt

_FREE_TEXT = {"tags", "note", "matter", "source_id"}


class RunPage(TypedDict):
    run: ShownRun | ShownImport
    is_imported: bool
    usage: list[UsageSeries]  # of the limits that it drew on, the one that stopped it first
    halt: Halt | None
    stop: int | None  # the event that stopped it
    stopped_at: datetime | None
    events: int
    has_content: bool


def run_page(store: Store, run: str, now: datetime, *, with_content: bool = True) -> RunPage:
    history = read_history(store, resolve_run(store, run))
    stop, state = history.stop, history.state
    halt = history.halt.halt if history.halt else None
    if stop and isinstance(stop.event, ApprovalDecided):
        halt = stop.event.expiry

    def has_fired(series: UsageSeries) -> bool:
        return halt is not None and (series.limit, series.scope) == (halt.limit, halt.scope)

    usage = [] if state.started.is_imported else usage_series(history)
    used = [series for series in usage if series.peak or has_fired(series)]
    shown = show_history(history, now)
    return {
        "run": shown if with_content else cast(ShownRun | ShownImport, _without_content(shown)),
        "has_content": with_content,
        "is_imported": state.started.is_imported,
        "usage": sorted(used, key=lambda series: not has_fired(series)),
        "halt": halt,
        "stop": stop.version if stop else None,
        "stopped_at": stop.event.at if stop else None,
        "events": history.entries[-1].version,
    }


def _without_content(value: Any) -> Any:
    """Drop content, tags and what people wrote, at any depth, so that no template can show them."""
    if isinstance(value, list):
        return [_without_content(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() >= ShownContent.__required_keys__:
        return None
    free_text = _FREE_TEXT | {"reason"} if "by" in value else _FREE_TEXT  # a run's reason is a code
    return {
        key: None if key in free_text else _without_content(item) for key, item in value.items()
    }
