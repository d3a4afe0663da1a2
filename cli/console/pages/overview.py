"""What is spending now, what waits for a person, and how the last days went."""

from collections.abc import Callable, Hashable
from datetime import datetime
from typing import TypeVar
from urllib.parse import urlencode

from aiohttp import web

from cli.console.kept_answers import Answer
from cli.console.routes import Route
from cli.console.visit import Problem, Visit
from cli.views.breaker import breaker_cause
from cli.views.formats import percent
from cli.views.runs import CAUSE_WORDS
from ledger.context import LedgerContext
from ledger.queries.overview import Unit, current_figures, recent_figures
from ledger.queries.run_ids import newest_run
from ledger.queries.run_pages import has_few_runs

T = TypeVar("T")

PERIODS: dict[str, tuple[int, Unit]] = {"24h": (24, "hour"), "7d": (7, "day"), "30d": (30, "day")}


def overview(visit: Visit) -> web.Response:
    if (period := visit.query.get("period", "30d")) not in PERIODS:
        raise Problem(400, f"period is {period!r:.40}; give one of {', '.join(PERIODS)}")
    (count, unit), now, is_small = PERIODS[period], visit.context.now(), has_few_runs(visit.store)

    def answer(question: Hashable, work: Callable[[LedgerContext], T]) -> Answer[T] | None:
        if is_small:
            return Answer(work(visit.context), now, now)
        return visit.jobs.kept_answers.get(question, now, work)

    zone = visit.zone
    current = answer("present", current_figures)
    history = answer(
        period, lambda context: recent_figures(context.store, context.now(), zone, count, unit)
    )
    return visit.page(
        "overview.html",
        200 if current and history else 202,
        now=now,
        present=current,
        past=history,
        period=period,
        periods=PERIODS,
        is_empty=is_small and newest_run(visit.store) is None,
        runs_link=_runs_link,
        breaker_cause=breaker_cause,
        percent=percent,
        cause_words=CAUSE_WORDS,
    )


def _runs_link(**filters: object) -> str:
    given = {
        name: value.isoformat(timespec="minutes") if isinstance(value, datetime) else value
        for name, value in filters.items()
        if value is not None
    }
    return f"/runs?{urlencode(given)}"


ROUTES = [Route("GET", "/", "view", overview)]
