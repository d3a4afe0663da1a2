"""What waits for a person, and their decision. Each form names its request by its digest."""

from datetime import UTC, datetime
from functools import partial

from aiohttp import web

from cli.console import argument_fields as arguments
from cli.console.form_fields import sent_text
from cli.console.routes import Route
from cli.console.visit import Problem, Visit, see_other
from cli.terminal import as_text, to_json
from cli.views import approvals as words
from cli.views.formats import recorded
from ledger.admin.approvals import Answer, Decision, answer, preview_edit
from ledger.errors import ChangedMeanwhile, LedgerError, StoreUnavailable
from ledger.queries.approvals import Place, approval_outcomes, latest_approvals, waiting_request
from ledger.queries.runs import runs_by_id
from projections.values import label

PAGE_REQUESTS = 10
_CHOICES: dict[str, tuple[Decision, bool]] = {
    "approve": ("approved", False),
    "skip": ("skipped", False),
    "reject": ("rejected", False),
    "reject_and_go_on": ("rejected", True),
}


def waiting(visit: Visit) -> web.Response:
    (requests, failures), last = latest_approvals(visit.context, PAGE_REQUESTS, _place(visit))
    earlier = last and visit.link(before=f"{as_text(last.last_event_at)} {last.run_id}")
    return _page(visit, "approvals.html", requests=requests, failures=failures, earlier=earlier)


def _place(visit: Visit) -> Place | None:
    if "before" not in visit.query:
        return None
    at, _, run_id = visit.query["before"].partition(" ")
    try:
        return Place(datetime.fromisoformat(at).astimezone(UTC), label(run_id))
    except (ValueError, OverflowError):
        raise Problem(400, "this is no page of the list; start again under Approvals") from None


def one(visit: Visit) -> web.Response:
    return _request_page(visit, visit.query.get("request"), is_edited="edit" in visit.query)


def check_edit(visit: Visit) -> web.Response:
    """Show what would run. An edit is approved only from there."""
    digest, fields = _digest(visit), arguments.fields_sent(visit.form)
    if "edit" in visit.query:  # a form begins the edit, so that its note comes along
        return _request_page(visit, digest, is_edited=True)
    if "back" in visit.form:
        return _request_page(visit, digest, fields=fields)
    try:
        edit = preview_edit(visit.context, _run_id(visit), digest, arguments.arguments_in(fields))
    except (ValueError, LedgerError) as error:
        return _refused(visit, error, fields)
    return _request_page(visit, digest, fields=fields, edit=edit)


def decide(visit: Visit) -> web.Response:
    run_id, digest = _run_id(visit), _digest(visit)
    if (choice := _CHOICES.get(visit.form.get("choice", ""))) is None:
        raise Problem(400, f"the form has no choice; give one of {', '.join(_CHOICES)}")
    given = Answer(choice[0], visit.person.name, sent_text(visit, "note"), digest, go_on=choice[1])
    try:
        if "arguments" in visit.form:
            edit = arguments.exact_json(visit.form["arguments"], "arguments")
            if not isinstance(edit, dict):
                raise ValueError("the arguments must be a JSON object")
            given = given._replace(arguments=edit)
        answer(visit.context, run_id, given)
    except (ValueError, LedgerError) as error:
        return _refused(visit, error, arguments.fields_sent(visit.form) or None)
    return see_other(f"/approvals/{run_id}?request={digest}")


def _refused(
    visit: Visit, error: Exception, fields: list[arguments.ArgumentField] | None
) -> web.Response:
    if isinstance(error, StoreUnavailable):
        raise error
    if isinstance(error, ChangedMeanwhile):
        return _request_page(visit, _digest(visit), 409)
    return _request_page(visit, _digest(visit), 400, mistake=str(error), fields=fields)


def _request_page(
    visit: Visit,
    digest: str | None,
    status: int = 200,
    *,
    mistake: str | None = None,
    is_edited: bool = False,
    fields: list[arguments.ArgumentField] | None = None,
    edit: object = None,
) -> web.Response:
    """That request, or with None the latest. It never offers a form for another in its place."""
    run_id = _run_id(visit)
    outcomes = approval_outcomes(visit.store, run_id)
    named = [each for each in outcomes if digest in (None, each["digest"])]
    if not named:
        raise Problem(404, "this run has made no such request; see what waits under Approvals")
    outcome, is_latest = named[-1], named[-1] is outcomes[-1]
    request = waiting_request(visit.context, run_id) if is_latest else None
    if request and request["digest"] != outcome["digest"]:
        request, is_latest = None, False
    if request and is_edited and isinstance(asked := request["arguments"]["value"], dict):
        fields = arguments.fields_for(asked, all_as_json=visit.query["edit"] == "json")
    return _page(
        visit,
        "approval.html",
        status,
        run=runs_by_id(visit.store, [run_id])[0],
        request=request,
        outcome=outcome,
        is_latest=is_latest,
        was_too_late=status == 409,
        mistake=mistake,
        fields=fields,
        edit=edit,
    )


def _page(visit: Visit, template: str, status: int = 200, **values: object) -> web.Response:
    return visit.page(
        template,
        status,
        words=words,
        from_now=partial(words.from_now, now=visit.context.now()),
        shown_arguments=arguments.shown_arguments,
        to_json=to_json,
        recorded=recorded,
        **values,
    )


def _run_id(visit: Visit) -> str:
    if not (found := runs_by_id(visit.store, [label(visit.path_values["run_id"])])):
        raise Problem(404, "there is no run with this id; see what waits under Approvals")
    return found[0]["id"]


def _digest(visit: Visit) -> str:
    if (digest := sent_text(visit, "request")) is None:
        raise Problem(400, "the form does not name the request that you saw; open the page again")
    return digest


ROUTES = [
    Route("GET", "/approvals", "approve", waiting),
    Route("GET", "/approvals/{run_id}", "approve", one),
    Route("POST", "/approvals/{run_id}", "approve", decide),
    Route("POST", "/approvals/{run_id}/edit", "approve", check_edit),
]
