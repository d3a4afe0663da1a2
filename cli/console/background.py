"""How a page hands long work to a job, and shows its progress meanwhile."""

from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import web

from cli.console.jobs import Job, TooManyJobs
from cli.console.visit import Problem, Visit, json_response
from cli.time_options import shown_in

T = TypeVar("T")

QUICK_SECONDS = 1.0
_BUSY = "too much long work is under way; stop some, or try again when it has finished"


def in_background(
    visit: Visit,
    label: str,
    work: Callable[[Job[T]], T],
    answer: Callable[[T], web.StreamResponse],
    *,
    keep: bool = False,
) -> web.StreamResponse:
    """`answer` to what `work` returns, or status 202 until a visit to this address finds it done.

    `work` reads `job.context.store`, never the visit's, and passes `job.progress` to its query.
    It reads all that it needs, and returns something of bounded size. A result is used once,
    unless `keep` is set and it was slow to make. The page must then show its age.
    """

    def work_as_the_visitor(job: Job[T]) -> T:
        with shown_in(visit.zone), visit.content_in(job.context):
            return work(job)

    for kept in visit.jobs.of(visit.person, visit.context.now()):
        if kept.address == visit.link() and kept.is_void(visit.context):
            visit.jobs.drop(kept)
    try:
        job, is_new = visit.jobs.find_or_start(
            visit.person, visit.link(), label, visit.context.now(), work_as_the_visitor
        )
    except TooManyJobs:
        return _busy(visit)
    if is_new:
        visit.jobs.stop_giving_way()
        job.finished.wait(QUICK_SECONDS)
    if not job.finished.is_set():
        return progress_of(visit, job)
    if job.stopped.is_set():
        raise Problem(409, "that work was stopped; ask again to start it anew")
    try:
        result = job.result()
    except Exception:
        visit.jobs.drop(job)
        raise
    job.is_reusable = keep and not is_new
    if not job.is_reusable and job.file is None:
        visit.jobs.drop(job)
    return answer(result)


def progress_of(visit: Visit, job: Job[Any]) -> web.Response:
    if not visit.path.startswith("/api/"):
        return visit.page("progress.html", 202, job=job)
    response = json_response({"working": job.label, "done": job.done, "total": job.total}, 202)
    response.headers["Retry-After"] = "1"
    return response


def _busy(visit: Visit) -> web.Response:
    if visit.path.startswith("/api/"):
        raise Problem(429, _BUSY)
    jobs = visit.jobs.of(visit.person, visit.context.now())
    running = [job for job in jobs if not job.finished.is_set()]
    return visit.page("busy.html", 429, message=_BUSY, jobs=running)
