"""The commands' filters, read from an address."""

from typing import Any

from cli.console.visit import Problem, Visit
from cli.options import tag_filter
from ledger.queries.keywords import run_filter
from ledger.queries.selection import RunFilter

_REPEATABLE = ("status", "reason", "name", "user", "route", "model", "tool")


def selection_of(visit: Visit) -> RunFilter:
    query = visit.query
    given: Any = {name: query.getall(name) for name in _REPEATABLE if name in query}
    given |= {name: query[name] for name in ("since", "until") if name in query}
    try:
        selection = run_filter(given, visit.zone, visit.context.now())
    except ValueError as error:
        raise Problem(400, str(error)) from None
    return selection._replace(tag=tuple(map(tag_filter, query.getall("tag", []))))
