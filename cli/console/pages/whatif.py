"""Try other limits on recorded runs, as `whatif` does, or on those that `advise` proposes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from heapq import nlargest
from itertools import islice
from typing import NamedTuple

import click
from aiohttp import web

from cli.console.background import in_background
from cli.console.jobs import Job
from cli.console.routes import Route
from cli.console.selection import selection_of
from cli.console.visit import Problem, Visit
from cli.limit_options import Changes, read_changes
from cli.views import whatif as words
from cli.views.runs import window
from ledger.queries.advice import Advice, advise_limits
from ledger.queries.selection import RunFilter
from ledger.queries.whatif import WhatIfRow, what_if
from projections.advice import LEAST_RUNS, Targets
from projections.whatif.totals import WhatIfSummary

_MOST_HALTS, _MOST_UNKNOWN, _MOST_DAMAGED, _MOST_ROUTES = 500, 10, 10, 25


class LimitField(NamedTuple):
    name: str
    label: str
    stops: str = ""  # of its slider


_COUNTS = "1 2 3 4 5 6 7 8 10 12 15 20 25 30 40 50 75 100 200"
_DOLLARS = "0.005 0.01 0.02 0.03 0.05 0.08 0.10 0.15 0.20 0.30 0.40 0.50 0.75 1 2 5 10 20"
_MAIN_FIELDS = (
    LimitField("max_cost", "Dollars a run", _DOLLARS),
    LimitField("max_steps", "Steps", _COUNTS),
    LimitField("max_tool_calls", "Tool calls", _COUNTS),
    LimitField("loop_threshold", "Repeats that make a loop", "2 3 4 5 6 7 8 9 10"),
)
_OTHER_FIELDS = (
    LimitField("max_total_tokens", "Tokens"),
    LimitField("max_model_calls", "Model calls"),
    LimitField("max_consecutive_tool_failures", "Tool failures in a row"),
    LimitField("cycle_threshold", "Repeats of a cycle"),
    LimitField("max_active_time", "Working time, such as 90s"),
    LimitField("max_elapsed_time", "Total time, such as 1h"),
    LimitField("max_output_tokens_per_call", "Output tokens a call"),
)
_NAMES = [field.name for field in (*_MAIN_FIELDS, *_OTHER_FIELDS)]


class Trial(NamedTuple):
    job: "Job[Trial]"
    totals: list[WhatIfSummary]  # one for each value
    halts: list[WhatIfRow]  # the good runs first, and then by what is saved
    unknown: list[WhatIfRow]
    damaged: dict[str, str]
    damaged_runs: int
    warnings: list[str]


def page(visit: Visit) -> web.StreamResponse:
    settings = [f"{name}={value}" for name in _NAMES for value in visit.query.getall(name, [])]
    settings += visit.query.getall("set", [])
    warnings: list[str] = []
    try:
        selection = selection_of(visit)
        changes = read_changes(settings, warn=warnings.append) if settings else None
    except (Problem, click.UsageError) as mistake:
        return _show(visit, 400, mistake=_without_flags(str(mistake)))
    if changes is None:
        return _show(visit, 200)

    def answer(trial: Trial) -> web.Response:
        notes = words.note_words(words.FIXES | words.CAVEATS, trial.totals)
        return _show(
            visit,
            200,
            trial=trial,
            changes=changes,
            window=window(selection),
            notes=[*warnings, *trial.warnings, *map(_without_flags, notes)],
            link_to_value=partial(_link_to_value, visit, changes),
        )

    return in_background(
        visit, "Trying the limits", partial(_try, selection, changes), answer, keep=True
    )


def _try(selection: RunFilter, changes: Changes, job: Job[Trial]) -> Trial:
    answer = what_if(job.context.store, (), selection, changes.limits, job.progress)
    unknown: list[WhatIfRow] = []

    def halts() -> Iterator[WhatIfRow]:
        for run in answer.runs:
            if run["verdict"] == "halts":
                yield run
            elif run["verdict"] == "unknown" and len(unknown) < _MOST_UNKNOWN:
                unknown.append(run)

    weightiest = nlargest(_MOST_HALTS, halts(), key=words.importance)
    return Trial(
        job,
        [totals.summary() for totals in answer.totals],
        weightiest,
        unknown,
        dict(islice(answer.damaged.items(), _MOST_DAMAGED)),
        len(answer.damaged),
        list(words.unused_tool_warnings(changes, answer)),
    )


class Suggestions(NamedTuple):
    job: "Job[Suggestions]"
    routes: list[Advice]
    left_out: int
    damaged_runs: int


def suggest(visit: Visit) -> web.StreamResponse:
    try:
        selection = selection_of(visit)
    except Problem as mistake:
        return _show(visit, 400, mistake=str(mistake))

    def work(job: Job[Suggestions]) -> Suggestions:
        advice = advise_limits(job.context.store, selection, Targets(), job.progress)
        routes = [each for each in advice.routes if each.limits]
        return Suggestions(
            job, routes[:_MOST_ROUTES], len(routes[_MOST_ROUTES:]), len(advice.damaged)
        )

    def link_to_trial(advice: Advice) -> str:
        chosen = {"route" if advice.is_route else "name": advice.name}
        return visit.link("/whatif", **dict.fromkeys([*_NAMES, "set"]) | advice.limits | chosen)

    def answer(suggestions: Suggestions) -> web.Response:
        return _show(
            visit, 200, suggestions=suggestions, link_to_trial=link_to_trial, least_runs=LEAST_RUNS
        )

    return in_background(visit, "Looking for limits that fit", work, answer, keep=True)


def _link_to_value(visit: Visit, changes: Changes, value: str) -> str:
    """The address that tries one value of those that are compared."""
    query = visit.query.copy()
    for name in *_NAMES, "set":
        query.popall(name, None)
    for name, given in (changes.fixed | {str(changes.swept): value}).items():
        query.add(*((name, given) if name in _NAMES else ("set", f"{name}={given}")))
    return replace(visit, query=query).link()


def _without_flags(text: str) -> str:
    return re.sub(r"--set:? ", "", text)


def _show(visit: Visit, status: int, **values: object) -> web.Response:
    return visit.page(
        "whatif.html",
        status,
        main_fields=_MAIN_FIELDS,
        other_fields=_OTHER_FIELDS,
        words=words,
        **values,
    )


ROUTES = [Route("GET", "/whatif", "view", page), Route("GET", "/whatif/advice", "view", suggest)]
