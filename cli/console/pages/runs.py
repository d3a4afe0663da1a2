"""The list of runs. Its filters, search, order and page are all in the address."""

from datetime import datetime
from typing import NamedTuple

from aiohttp import web

from cli.console.routes import Route
from cli.console.selection import selection_of
from cli.console.visit import Problem, Visit
from cli.views.runs import CAUSE_WORDS, marked_cost
from ledger.queries.run_ids import newest_run
from ledger.queries.run_pages import (
    PageOfIds,
    Place,
    RunSearch,
    all_ids,
    all_ids_if_few,
    count_runs,
    page_if_near,
    page_of,
)
from ledger.queries.runs import SORT_KEYS, runs_by_id

PAGE_SIZE = 50


class _Found(NamedTuple):
    page: PageOfIds | None  # None until every run has been read
    total: int | None
    listed_at: datetime | None = None  # where the list is older than this request
    counted_at: datetime | None = None


def runs(visit: Visit) -> web.Response:
    values = {"cause_words": CAUSE_WORDS, "marked_cost": marked_cost, "now": visit.context.now()}
    try:
        search = _search_of(visit)
    except Problem as problem:
        return visit.page("runs.html", problem.status, problem=problem, **values)
    found = _find(visit, search)
    return visit.page(
        "runs.html",
        200 if found.page else 202,
        problem=None,
        search=search,
        found=found,
        runs=runs_by_id(visit.store, found.page.ids if found.page else []),
        is_empty=found.total == 0 and newest_run(visit.store) is None,
        **values,
    )


def _search_of(visit: Visit) -> RunSearch:
    sort, order = visit.query.get("sort"), visit.query.get("order", "desc")
    if sort is not None and sort not in SORT_KEYS:
        raise Problem(400, f"sort is {sort!r:.40}; give one of {', '.join(SORT_KEYS)}")
    if order not in ("asc", "desc"):
        raise Problem(400, f"order is {order!r:.40}; give asc or desc")
    return RunSearch(selection_of(visit), visit.query.get("q", "").strip(), sort, order == "asc")


def _find(visit: Visit, search: RunSearch) -> _Found:
    """Answer from an index or from the nearest runs, or else from a list of all that match."""
    place = Place(visit.query.get("after"), visit.query.get("before"))
    if (ids := all_ids_if_few(visit.store, search)) is not None:
        return _Found(page_of(ids, search, place, PAGE_SIZE), len(ids))
    # By its address, since "7d" stands for another time at each request.
    question = visit.link(after=None, before=None)
    kept, now = visit.jobs.kept_answers, visit.context.now()
    if page := page_if_near(visit.store, search, place, PAGE_SIZE):
        count = kept.get(("count", question), now, lambda own: count_runs(own.store, search))
        return _Found(page, count.value, None, count.began_at) if count else _Found(page, None)
    if listed := kept.get(("ids", question), now, lambda own: all_ids(own.store, search)):
        page = page_of(listed.value, search, place, PAGE_SIZE)
        return _Found(page, len(listed.value), listed.began_at)
    return _Found(None, None)


ROUTES = [Route("GET", "/runs", "view", runs)]
