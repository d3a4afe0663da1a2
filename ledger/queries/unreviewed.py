"""The halts that nobody has reviewed, a page at a time."""

from typing import NamedTuple

from ledger.log.run_state import read_state
from ledger.log.schema import ENDED_IN_A_HALT
from ledger.log.statements import placeholders
from ledger.log.store import Store
from ledger.queries.custody import read_custodies
from ledger.queries.progress import Progress
from ledger.queries.runs import RunRow, runs_by_id
from ledger.queries.selection import RunFilter
from projections.custody import CUSTODY_PREFIX, Reviewed, is_reviewed

# So that a page costs no more where most halts are reviewed, or few pass the filters.
HALTS_SEARCHED = 300

_HALTS = f"SELECT id FROM run_rows WHERE {ENDED_IN_A_HALT} AND id < ? ORDER BY id DESC LIMIT ?"
# Not NOT EXISTS, for which PostgreSQL may read the whole log.
_HAS_NO_REVIEW = (
    f"(SELECT 1 FROM events WHERE originator_id = '{CUSTODY_PREFIX}' || runs.id "
    f"AND topic = '{Reviewed.type}' LIMIT 1) IS NULL"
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
    condition, values = selection.where(store)
    halted = [run_id for (run_id,) in store.select(_HALTS, (before or "~", HALTS_SEARCHED + 1))]
    if not (searched := halted[:HALTS_SEARCHED]):
        return UnreviewedPage([], None)
    # The ids are spelled out, because PostgreSQL reads all of this view for a subquery.
    rows = store.select(
        f"SELECT id FROM runs WHERE id IN ({placeholders(len(searched))}) AND {condition} "
        f"AND (reopenings > 0 OR {_HAS_NO_REVIEW}) ORDER BY id DESC LIMIT {most + 1:d}",
        (*searched, *values),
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
    return UnreviewedPage(halts, searched[-1] if len(halted) > len(searched) else None)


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
