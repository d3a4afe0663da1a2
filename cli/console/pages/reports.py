"""A period's report and bundle, made as `report` and `export` make them."""

from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from cli.console.background import in_background
from cli.console.jobs import MAX_UNWATCHED, Job
from cli.console.routes import Route
from cli.console.selection import selection_of
from cli.console.unnamed_file import size_bytes
from cli.console.visit import Problem, Visit
from cli.pages.render import render
from cli.time_options import chosen_zone
from cli.views import evidence
from cli.views.formats import counted
from cli.views.report import verdict_words
from cli.views.runs import window
from ledger.evidence.export import NoRunSelected, export_runs
from ledger.evidence.scope import scope
from ledger.evidence.summaries import bundle_gaps
from ledger.queries.run_ids import count_streams
from ledger.queries.selection import RunFilter
from ledger.report.build import LIST_ROWS, ReportBuilder

_PERIODS = (
    "today",
    "yesterday",
    "this week",
    "last week",
    "this month",
    "last month",
    "last quarter",
)


class WrittenFile(NamedTuple):
    """A file, and what its page says of it."""

    job: "Job[WrittenFile]"
    kind: str
    size_bytes: int
    has_findings: bool
    verdict: str
    remarks: list[str]
    contents: list[str]
    not_checked: list[str]


def page(visit: Visit, status: int = 200, **values: object) -> web.Response:
    kept_minutes = MAX_UNWATCHED // timedelta(minutes=1)
    return visit.page("reports.html", status, periods=_PERIODS, kept_minutes=kept_minutes, **values)


def _make(
    label: str, write: Callable[[RunFilter, Job[WrittenFile]], WrittenFile], visit: Visit
) -> web.StreamResponse:
    try:
        selection = selection_of(visit)
    except Problem as mistake:
        return page(visit, 400, mistake=str(mistake))

    def answer(made: WrittenFile) -> web.Response:
        return page(visit, made=made, window=window(selection))

    try:
        return in_background(visit, label, partial(write, selection), answer, keep=True)
    except NoRunSelected:
        return page(
            visit, 404, mistake="no run is selected; choose a longer period, or fewer filters"
        )


def _write_report(selection: RunFilter, job: Job[WrittenFile]) -> WrittenFile:
    store, zone = job.context.store, chosen_zone()
    builder = ReportBuilder(store, selection, LIST_ROWS, job.started_at, None, zone=zone)
    with job.progress(lambda: count_streams(store) if selection.is_everything else None) as advance:
        deque(builder.read(advance), maxlen=0)
    report, file = builder.report, job.new_file(_file_name("report", job, "html"))
    file.write(render("report.html", **report))
    verdict = report["verdict"]
    remarks = ["It was not compared with a checkpoint."]
    return WrittenFile(
        job,
        "report",
        size_bytes(file),
        not verdict["passed"],
        verdict_words(verdict),
        remarks,
        [],
        report["not_checked"],
    )


def _write_bundle(
    selection: RunFilter, job: Job[WrittenFile], *, content: bool = False
) -> WrittenFile:
    file = job.new_file(_file_name("bundle-with-content" if content else "bundle", job, "jsonl"))
    runs, check = export_runs(
        job.context.store,
        (),
        selection,
        Path(job.file_name),
        None,
        content=content,
        into=file,
        writing=partial(job.progress, stage="Writing"),
        checking=partial(job.progress, stage="Checking"),
    )
    verdict = f"The bundle has {counted(runs, 'run')}, with {evidence.held_words(check)}."
    findings = counted(len(check.findings) + len(check.audit_findings), "finding")
    remarks = [
        scope(check) if check.is_clean else f"It will not verify: its check had {findings}.",
        *filter(None, [evidence.other_tenants_words(check)]),
    ]
    contents = list(evidence.contents_words(check, content=content))
    gaps = bundle_gaps(check) if check.is_clean else []
    return WrittenFile(
        job, "bundle", size_bytes(file), not check.is_clean, verdict, remarks, contents, gaps
    )


def _file_name(kind: str, job: Job[WrittenFile], ending: str) -> str:
    return f"haltledger-{kind}-{job.started_at.astimezone(chosen_zone()):%Y%m%d-%H%M%S}.{ending}"


ROUTES = [
    Route("GET", "/reports", "view", page),
    Route("GET", "/reports/report", "view", partial(_make, "Making the report", _write_report)),
    Route("GET", "/reports/bundle", "view", partial(_make, "Making the bundle", _write_bundle)),
    Route(
        "GET",
        "/reports/bundle-with-content",
        "read_content",
        partial(_make, "Making the bundle", partial(_write_bundle, content=True)),
    ),
]
