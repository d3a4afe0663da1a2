"""The halts that nobody has reviewed, a page at a time."""

from typing import NamedTuple

from ledger.log.run_state import read_state
from ledger.log.schema import ENDED_IN_A_HALT
from ledger.log.store import Store
from ledger.queries.custody import read_custodies
from ledger.queries.progress import Progress
from ledger.queries.runs import RunRow, runs_by_id
from ledger.queries.selection import RunFilter
from projections.custody import CUSTODY_PREFIX, Reviewed, is_reviewed

# So that a page costs no more where most halts are reviewed, or few pass the filters.
HALTS_SEARCHED = 300

_HALTS = f"FROM run_rows WHERE {ENDED_IN_A_HALT} AND id < ? ORDER BY id DESC"
_HAS_REVIEW = (
    f"EXISTS (SELECT 1 FROM events WHERE originator_id = '{CUSTODY_PREFIX}' || runs.id "
    f"AND topic = '{Reviewed.type}')"
)


class UnreviewedHalt(NamedTuple):
    run: RunRow
    reviews: int  # of its earlier halts


class UnreviewedPage(NamedTuple):
    halts: list[UnreviewedHalt]
    last: str | None  # the run before which to search on, if there may be more


def unreviewed_halts(
    store: Store, selection: RunFilter, most: int, before: str | None = None
) -> UnreviewedPage:
    """The newest first, from among the next `HALTS_SEARCHED`."""
    before, (condition, values) = before or "~", selection.where(store)
    rows = store.select(
        f"SELECT id FROM runs WHERE id IN (SELECT id {_HALTS} LIMIT {HALTS_SEARCHED}) "
        f"AND {condition} AND (reopenings > 0 OR NOT {_HAS_REVIEW}) "
        f"ORDER BY id DESC LIMIT {most + 1:d}",
        (before, *values),
    )
    runs = runs_by_id(store, [run_id for (run_id,) in rows[:most]])
    custodies = read_custodies(store, [run["id"] for run in runs]) if runs else []
    halts = [
        UnreviewedHalt(run, len(custody.state.reviews))
        for run, custody in zip(runs, custodies, strict=True)
        if not (custody.state.reviews and is_reviewed(read_state(store, run["id"]), custody.state))
    ]
    if len(rows) > most:
        return UnreviewedPage(halts, runs[-1]["id"])
    edge = store.select(f"SELECT id {_HALTS} LIMIT 2 OFFSET {HALTS_SEARCHED - 1}", (before,))
    return UnreviewedPage(halts, edge[0][0] if len(edge) == 2 else None)


def next_unreviewed_halts(
    store: Store, selection: RunFilter, most: int, before: str, progress: Progress
) -> UnreviewedPage:
    """Search on until some are found, however far back that is."""
    page = UnreviewedPage([], before)
    with progress(lambda: None) as advance:
        while not page.halts and page.last is not None:
            page = unreviewed_halts(store, selection, most, page.last)
            advance(HALTS_SEARCHED)
    return page
