"""Find and order runs for a reader who takes them a page at a time.

Few filters and no sort have an index, since each index slows every write. So this tells the cases
that read a bounded number of rows from those that read them all.
"""

from bisect import bisect_left
from typing import NamedTuple

from ledger.log.statements import Statement
from ledger.log.store import Store
from ledger.queries.content.matcher import folded
from ledger.queries.runs import SORT_KEYS
from ledger.queries.selection import RunFilter
from projections.values import label

FEW_RUNS = 1_000
_FEW_RUNS_BY_TEXT = 200  # which Python compares, as the stores fold case differently
_UNFINISHED_STATUSES = {"running", "idle", "waiting", "interrupted", "expired"}
_ALL = Statement("TRUE")


class RunSearch(NamedTuple):
    """Some runs in some order. With the defaults, it is the order of `list_runs`."""

    selection: RunFilter
    text: str = ""  # the start of an id, or any part of a name, route, user, tag or source's id
    sort: str | None = None
    is_ascending: bool = False


class PageOfIds(NamedTuple):
    ids: list[str]
    has_previous: bool
    has_next: bool


class Place(NamedTuple):
    """The run that a page comes after, or else before. With neither, it is the first page."""

    after: str | None = None
    before: str | None = None


def has_few_runs(store: Store) -> bool:
    return _are_few(store, _ALL)


def all_ids(store: Store, search: RunSearch) -> list[str]:
    """The ids of all that match, in order. This may read every run."""
    return _ids(store, search, _ALL)


def count_runs(store: Store, search: RunSearch) -> int:
    """How many match. This may read every run."""
    if search.text:
        return len(all_ids(store, search))
    condition, values = search.selection.where(store)
    return int(store.select(f"SELECT COUNT(*) FROM runs WHERE {condition}", values)[0][0])


def all_ids_if_few(store: Store, search: RunSearch) -> list[str] | None:
    """As `all_ids`, if an index leaves few runs to read."""
    selection = search.selection
    indexed = [
        part.where(store)
        for part in (RunFilter(selection.since, selection.until), RunFilter(user=selection.user))
        if not part.is_everything
    ]
    if selection.status and _UNFINISHED_STATUSES.issuperset(selection.status):
        indexed.append(Statement("finished_at IS NULL"))
    for sql, values in indexed or [_ALL]:
        if _are_few(store, Statement(sql, values)):
            among = Statement(f"id IN (SELECT id FROM run_rows WHERE {sql})", values)
            return _ids(store, search, among)
    return None


def page_if_near(store: Store, search: RunSearch, place: Place, size: int) -> PageOfIds | None:
    """A page in the order of ids, if the few runs that are next in that order settle it."""
    if search.sort:
        return None
    is_backward, start = place.after is None and place.before is not None, _start(place)
    upward = search.is_ascending != is_backward
    beyond, within, order = (">", "<=", "ASC") if upward else ("<", ">=", "DESC")
    sql, values = ("TRUE", []) if start is None else (f"id {beyond} ?", [label(start)])
    reach = _FEW_RUNS_BY_TEXT if search.text else FEW_RUNS
    edge = store.select(
        f"SELECT id FROM run_rows WHERE {sql} ORDER BY id {order} LIMIT 2 OFFSET {reach}", values
    )
    reaches_the_end = len(edge) < 2
    near = Statement(sql, values)
    if not reaches_the_end:
        near = Statement(f"{sql} AND id {within} ?", [*values, *edge[0]])
    ids = _ids(store, search._replace(is_ascending=upward), near, size + 1)
    has_more = len(ids) > size
    if not (has_more or reaches_the_end):
        return None
    if not is_backward:
        return PageOfIds(ids[:size], start is not None, has_more)
    if not has_more:
        return page_if_near(store, search, Place(), size)
    return PageOfIds(ids[:size][::-1], has_previous=True, has_next=True)


def page_of(ids: list[str], search: RunSearch, place: Place, size: int) -> PageOfIds:
    """Cut a page from `all_ids`. A sorted list that has lost the place's run starts again."""
    first = 0
    if (start := _start(place)) is not None:
        if search.sort:
            position, is_listed = _position_by_value(ids, start)
        else:
            position = bisect_left(
                ids, True, key=start.__le__ if search.is_ascending else start.__ge__
            )
            is_listed = ids[position : position + 1] == [start]
        first = max(0, position - size) if place.after is None else position + is_listed
    return PageOfIds(ids[first : first + size], first > 0, first + size < len(ids))


def _position_by_value(ids: list[str], run_id: str) -> tuple[int, bool]:
    try:
        return ids.index(run_id), True
    except ValueError:
        return 0, False


def _start(place: Place) -> str | None:
    return place.before if place.after is None else place.after


def _are_few(store: Store, among: Statement) -> bool:
    sql = f"SELECT 1 FROM run_rows WHERE {among.sql} LIMIT 1 OFFSET {FEW_RUNS}"
    return not store.select(sql, among.parameters)


def _ids(store: Store, search: RunSearch, among: Statement, most: int | None = None) -> list[str]:
    condition, values = search.selection.where(store)
    values = [*among.parameters, *values]
    way = "ASC" if search.is_ascending else "DESC"
    order = f"{SORT_KEYS[search.sort]} {way} NULLS LAST, id {way}" if search.sort else f"id {way}"
    clauses = f"WHERE {among.sql} AND {condition} ORDER BY {order}"
    if not search.text:
        limit = "" if most is None else f" LIMIT {most:d}"
        rows = store.select(f"SELECT id FROM runs {clauses}{limit}", values)
        return [run_id for (run_id,) in rows]
    wanted = folded(label(search.text))
    sql = (
        "SELECT id, name, route, user_id, source_id, tags.key || '=' || tags.value "
        f"FROM runs LEFT JOIN run_tags AS tags ON tags.run_id = runs.id {clauses}"
    )
    found = (
        run_id
        for run_id, *labels in store.select(sql, values)
        if run_id.startswith(wanted) or wanted in folded("\0".join(filter(None, labels)))
    )
    return list(dict.fromkeys(found))[:most]
