"""The runs whose content holds a text, as the command `search` finds them."""

from collections import deque
from itertools import groupby
from typing import NamedTuple

from aiohttp import web

from cli.console.background import in_background
from cli.console.jobs import Job
from cli.console.routes import Route
from cli.console.selection import selection_of
from cli.console.visit import Problem, Visit
from cli.views.search import search_summary
from ledger.queries.content.search import Hit, SearchTotals, search

MAX_RUNS, MAX_HITS_EACH = 200, 5


class _RunHits(NamedTuple):
    first: list[Hit]
    others: int


class _Found(NamedTuple):
    runs: list[_RunHits]  # the newest first
    totals: SearchTotals


def search_content(visit: Visit) -> web.StreamResponse:
    try:
        selection = selection_of(visit)
    except Problem as problem:
        return visit.page("search.html", problem.status, problem=problem, found=None)
    if not (text := visit.query.get("q", "").strip()):
        return visit.page("search.html", problem=None, found=None)

    def work(job: Job[_Found]) -> _Found:
        hits, totals = search(job.context.store, text, selection, job.progress)
        newest = deque[_RunHits](maxlen=MAX_RUNS)
        for _, of_one_run in groupby(hits, lambda hit: hit["run_id"]):
            listed = list(of_one_run)
            newest.appendleft(_RunHits(listed[:MAX_HITS_EACH], len(listed[MAX_HITS_EACH:])))
        return _Found(list(newest), totals)

    def answer(found: _Found) -> web.Response:
        summary = list(search_summary(found.totals))
        return visit.page("search.html", problem=None, found=found, summary=summary)

    return in_background(visit, "Searching content", work, answer)


ROUTES = [Route("GET", "/search", "read_content", search_content)]
