"""The progress of a job, its file, and the ways to stop or repeat it."""

from typing import Any

from aiohttp import web

from cli.console.background import progress_of
from cli.console.jobs import Job
from cli.console.routes import Route
from cli.console.unnamed_file import file_response
from cli.console.visit import Problem, Visit, see_other


def watch(visit: Visit) -> web.Response:
    if (job := _job(visit)) is None:
        raise Problem(404, "that work was stopped, or its result was already given; start it again")
    job.watch(visit.context.now())
    return see_other(job.address) if job.finished.is_set() else progress_of(visit, job)


def stop(visit: Visit) -> web.Response:
    if (job := _job(visit)) is None:
        raise Problem(404, "that work has already ended, so there is nothing to stop")
    visit.jobs.drop(job)
    # Its own address would start it again.
    page = job.address.partition("?")[0].split("/")[1]
    return see_other("/" if page == "api" else f"/{page}")


def again(visit: Visit) -> web.Response:
    if (job := _job(visit)) is None:
        raise Problem(404, "that result is no longer kept; go back and reload the page")
    visit.jobs.drop(job)
    return see_other(job.address)


def download(visit: Visit) -> web.Response:
    job = _job(visit)
    if job is None or job.file is None or not job.finished.is_set() or job.is_void(visit.context):
        raise Problem(404, "that file is no longer kept; make it again under Reports")
    job.result()  # work that failed may have left a part of one
    disposition = f'attachment; filename="{job.file_name}"'
    headers = {"Content-Disposition": disposition, "Content-Type": "application/octet-stream"}
    return file_response(job.file, headers)


def _job(visit: Visit) -> Job[Any] | None:
    jobs = visit.jobs.of(visit.person, visit.context.now())
    return next((job for job in jobs if job.id == visit.path_values["job"]), None)


ROUTES = [
    Route("GET", "/jobs/{job}", "view", watch),
    Route("POST", "/jobs/{job}/stop", "view", stop),
    Route("POST", "/jobs/{job}/again", "view", again),
    Route("GET", "/jobs/{job}/file", "view", download),
]
