"""Cancel, amend and reopen one run. A form that is sent twice, or too late, changes nothing."""

from collections.abc import Callable
from functools import partial

from aiohttp import web

from cli.console.form_fields import sent_count, sent_text
from cli.console.pages.run import run_id_of, show_run
from cli.console.routes import Route
from cli.console.run_limits import read_limit
from cli.console.visit import Problem, Visit, see_other
from cli.views.formats import outcome
from ledger.admin.amend import amend_run
from ledger.admin.cancel import cancel_run
from ledger.admin.reopen import reopen_run
from ledger.errors import LedgerError, StoreUnavailable


def _cancel(visit: Visit, run_id: str) -> None:
    run = cancel_run(visit.context, run_id, visit.person.name, sent_text(visit, "note"))
    if not run["cancelled"]:
        raise Problem(409, f"the run had already ended as {outcome(run)}")


def _amend(visit: Visit, run_id: str) -> None:
    if (limits := read_limit(visit.form)) is None:
        raise Problem(400, "give the limit a new value")
    note, seen = sent_text(visit, "note"), sent_count(visit, "amendments")
    amended = amend_run(visit.context, run_id, limits, visit.person.name, note, seen)
    if not amended["changes"] and not amended["capped_sub_runs"]:
        raise Problem(409, "the run has that limit already")


def _reopen(visit: Visit, run_id: str) -> None:
    note, seen = sent_text(visit, "note"), sent_count(visit, "amendments")
    reopen_run(visit.context, run_id, read_limit(visit.form), visit.person.name, note, seen)


def _act(act: Callable[[Visit, str], None], visit: Visit) -> web.Response:
    run_id = run_id_of(visit)
    try:
        act(visit, run_id)
    except StoreUnavailable:
        raise
    except Problem as problem:
        return show_run(visit, problem)
    except LedgerError as error:
        return show_run(visit, Problem(409, str(error)))
    return see_other(f"/runs/{run_id}")


ROUTES = [
    Route("POST", "/runs/{run_id}/cancel", "operate", partial(_act, _cancel)),
    Route("POST", "/runs/{run_id}/amend", "operate", partial(_act, _amend)),
    Route("POST", "/runs/{run_id}/reopen", "operate", partial(_act, _reopen)),
]
