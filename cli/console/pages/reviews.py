"""The halts that await review, and recording a review."""

from functools import partial

from aiohttp import web

from cli.console.background import in_background
from cli.console.form_fields import sent_count, sent_text
from cli.console.jobs import Job
from cli.console.routes import Route
from cli.console.selection import selection_of
from cli.console.visit import Problem, Visit, see_other
from ledger.admin.reviews import CountsSeen, review_run
from ledger.errors import ChangedMeanwhile
from ledger.queries.custody import read_custody
from ledger.queries.runs import runs_by_id
from ledger.queries.unreviewed import (
    HALTS_SEARCHED,
    UnreviewedPage,
    next_unreviewed_halts,
    unreviewed_halts,
)
from projections.values import label

PAGE_HALTS = 20


def awaiting(visit: Visit) -> web.StreamResponse:
    selection, before = selection_of(visit), label(visit.query.get("before", ""))
    answer = partial(_list, visit, not selection.is_everything)
    page = unreviewed_halts(visit.store, selection, PAGE_HALTS, before)
    if page.halts or not before or (last := page.last) is None:
        return answer(page)

    def work(job: Job[UnreviewedPage]) -> UnreviewedPage:
        return next_unreviewed_halts(job.context.store, selection, PAGE_HALTS, last, job.progress)

    return in_background(visit, "Searching older halts", work, answer)


def _list(visit: Visit, is_filtered: bool, page: UnreviewedPage) -> web.Response:
    reviewed = label(visit.query.get("reviewed", ""))
    reviews = read_custody(visit.store, reviewed).state.reviews if reviewed else ()
    return visit.page(
        "reviews.html",
        page=page,
        is_filtered=is_filtered,
        searched=HALTS_SEARCHED,
        last_review=reviews[-1] if reviews else None,
    )


def review(visit: Visit) -> web.Response:
    if not (found := runs_by_id(visit.store, [label(visit.path_values["run_id"])])):
        raise Problem(404, "there is no run with this id; choose one under Reviews")
    run, seen = found[0], CountsSeen(sent_count(visit, "reviews"), sent_count(visit, "reopenings"))
    try:
        review_run(visit.context, run["id"], visit.person.name, sent_text(visit, "note"), seen)
    except ChangedMeanwhile as error:
        reviews = len(read_custody(visit.store, run["id"]).state.reviews)
        return visit.page("review_refused.html", 409, run=run, reviews=reviews, cause=str(error))
    if "back_to_list" in visit.form:
        return see_other(visit.link("/reviews", reviewed=run["id"]))
    return see_other(f"/runs/{run['id']}")


ROUTES = [
    Route("GET", "/reviews", "view", awaiting),
    Route("POST", "/reviews/{run_id}", "review", review),
]
