"""Budgets, their keys and the breaker, and the forms that change them.

A form carries the version of the definitions that its page showed, as `seen`.
"""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from urllib.parse import quote, urlencode

from aiohttp import web

from cli.console import budget_forms as forms
from cli.console.background import in_background
from cli.console.form_fields import sent_count, sent_text
from cli.console.jobs import Job
from cli.console.routes import Route
from cli.console.visit import Problem, Visit, see_other
from cli.terminal import as_text
from cli.views.breaker import breaker_cause
from cli.views.budgets import key_kind, key_name
from ledger.admin import breaker as breaker_admin
from ledger.admin import budgets as admin
from ledger.errors import ChangedMeanwhile, LedgerError, StoreUnavailable
from ledger.queries import budget_keys as keys
from ledger.queries.budgets import breaker_status, budget_settings, definitions_in_force
from projections.shared.budget_periods import span_of
from projections.shared.definitions import DefinedBudget, Definitions
from projections.shared.settings import Breaker, Override
from projections.values import label

PAGE_KEYS, FIRST_KEYS, NEAREST_KEYS = 20, 5, 50
_DONE = {
    "saved": "Saved. It binds each run from its next call.",
    "removed": "Removed.",
    "unchanged": "It was already so. Nothing changed.",
    "breaker": "Saved the breaker's settings.",
    "opened": "Opened the breaker. Runs that have started go on, unless you cancel them.",
    "closed": "Closed the breaker.",
}
_STALE = "Nothing was changed: {}. This page shows it as it is now."


def all_budgets(visit: Visit, status: int = 200, **values: object) -> web.Response:
    definitions = definitions_in_force(visit.context)
    budgets = [
        (defined, keys.page_of_keys(visit.context, defined, FIRST_KEYS))
        for _, defined in sorted(definitions.budgets.items())
    ]
    settings = definitions.breaker.breaker if definitions.breaker else Breaker()
    values |= {"breaker": breaker_status(visit.context), "budgets": budgets}
    values |= {"breaker_fields": forms.fields_of(settings), "breaker_cause": breaker_cause}
    return _page(visit, "budgets.html", status, definitions, values)


def one_budget(visit: Visit, status: int = 200, **values: object) -> web.Response:
    definitions, context = definitions_in_force(visit.context), visit.context
    defined, key = _named(visit, definitions), visit.query.get("key")
    values |= {"defined": defined, "budget_fields": forms.fields_of(defined.budget)}
    if key is not None and defined.budget.per:
        if keys.use_of(context, defined, key) is None:
            key = key.strip() or key  # a pasted name often has a space, and would match no run
        values |= {"key": key, "use": keys.use_of(context, defined, key)}
        values |= {"override_fields": forms.override_fields(_override(visit, defined, key))}
        return _page(visit, "budget_key.html", status, definitions, values)
    after, overrides_after = (
        label(visit.query[name]) if name in visit.query else None
        for name in ("after", "overrides_after")
    )
    values["page"] = keys.page_of_keys(context, defined, PAGE_KEYS, after)
    values["overrides"] = keys.page_of_overrides(context, defined, FIRST_KEYS * 2, overrides_after)
    return _page(visit, "budget.html", status, definitions, values)


def nearest(visit: Visit) -> web.StreamResponse:
    definitions = definitions_in_force(visit.context)
    defined = _named(visit, definitions)

    def work(job: Job[dict[str, object]]) -> dict[str, object]:
        at = job.context.now()
        uses = keys.nearest_keys(job.context, defined, NEAREST_KEYS, job.progress)
        return {"defined": defined, "uses": uses, "counted_at": at, "most": NEAREST_KEYS}

    answer = partial(_page, visit, "budget_nearest.html", 200, definitions)
    return in_background(visit, f"Reading every key of {defined.budget.name}", work, answer)


def add_budget(visit: Visit) -> web.Response:
    def act() -> str:
        budget, earlier = forms.budget_from(visit.form, None), "count_earlier" in visit.form
        is_new = admin.set_budget(
            visit.context, budget, *_signed(visit), if_missing=True, count_earlier=earlier
        )
        there = definitions_in_force(visit.context).budgets.get(budget.name)
        if not is_new and there and there.budget != budget:
            raise ValueError(f"there is already a budget {budget.name}; choose another name")
        return _address(budget.name, "saved" if is_new else "unchanged")

    return _attempt(visit, all_budgets, "budget", act)


def change_budget(visit: Visit) -> web.Response:
    old, seen = _named(visit).budget, sent_count(visit, "seen")

    def act() -> str:
        budget = forms.budget_from(visit.form, old)
        changed = admin.set_budget(visit.context, budget, *_signed(visit), seen=seen)
        return _address(old.name, "saved" if changed else "unchanged")

    return _attempt(visit, one_budget, "budget", act)


def remove_budget(visit: Visit) -> web.Response:
    name, seen = visit.path_values["name"], sent_count(visit, "seen")
    if name not in definitions_in_force(visit.context).budgets:
        return see_other("/budgets?done=unchanged")

    def act() -> str:
        admin.remove_budget(visit.context, name, *_signed(visit), seen=seen)
        return "/budgets?done=removed"

    return _attempt(visit, one_budget, "removal", act)


def set_override(visit: Visit) -> web.Response:
    defined, seen, key = _named(visit), sent_count(visit, "seen"), _key(visit)

    def act() -> str:
        name = defined.budget.name
        own = forms.override_from(visit.form, _override(visit, defined, key), visit.zone)
        changed = admin.override_budget(visit.context, name, key, own, *_signed(visit), seen=seen)
        return _address(name, "saved" if changed else "unchanged", key=key)

    return _attempt(visit, one_budget, "override", act)


def remove_override(visit: Visit) -> web.Response:
    name, seen = _named(visit).budget.name, sent_count(visit, "seen")
    stored, by = visit.query.get("stored", ""), visit.person.name

    def act() -> str:
        changed = admin.remove_listed_override(visit.context, name, stored, by, seen=seen)
        return _address(name, "removed" if changed else "unchanged")

    return _attempt(visit, one_budget, "removal", act)


def set_breaker(visit: Visit) -> web.Response:
    old, seen = definitions_in_force(visit.context).breaker, sent_count(visit, "seen")

    def act() -> str:
        breaker = forms.breaker_from(visit.form, old.breaker if old else None)
        changed = breaker_admin.set_breaker(visit.context, breaker, *_signed(visit), seen=seen)
        return f"/budgets?done={'breaker' if changed else 'unchanged'}"

    return _attempt(visit, all_budgets, "breaker", act)


def open_breaker(visit: Visit) -> web.Response:
    changed = breaker_admin.open_breaker(visit.context, *_signed(visit))
    return see_other(f"/budgets?done={'opened' if changed else 'unchanged'}")


def close_breaker(visit: Visit) -> web.Response:
    try:
        opened_at = datetime.fromisoformat(visit.form.get("opened_at", ""))
    except ValueError:
        raise Problem(400, "the form lacks its field opened_at; open the page again") from None

    def act() -> str:
        changed = breaker_admin.close_breaker(visit.context, *_signed(visit), opened_at=opened_at)
        return f"/budgets?done={'closed' if changed else 'unchanged'}"

    return _attempt(visit, all_budgets, "closing", act)


def _attempt(
    visit: Visit, page: Callable[..., web.Response], form: str, act: Callable[[], str]
) -> web.Response:
    """A form with a mistake comes back as it was typed, and a stale one as things now are."""
    try:
        return see_other(act())
    except StoreUnavailable:
        raise
    except ChangedMeanwhile as error:
        return page(visit, 409, mistake=_STALE.format(error))
    except (ValueError, LedgerError) as error:
        return page(visit, 400, mistake=f"{error}.", retyped=form)


def _page(
    visit: Visit, template: str, status: int, definitions: Definitions, values: dict[str, object]
) -> web.Response:
    shared: dict[str, object] = {
        "version": definitions.version,
        "now": visit.context.now(),
        "done": _DONE.get(visit.query.get("done", "")),
        "mistake": None,
        "retyped": None,
        "labels": forms.LABELS,
    }
    functions = (as_text, budget_settings, key_kind, key_name, span_of)
    shared |= {each.__name__: each for each in functions}
    return visit.page(template, status, **shared | values)


def _named(visit: Visit, definitions: Definitions | None = None) -> DefinedBudget:
    budgets = (definitions or definitions_in_force(visit.context)).budgets
    if (defined := budgets.get(visit.path_values["name"])) is None:
        raise Problem(404, "there is no budget of this name, or no longer; see Budgets")
    return defined


def _override(visit: Visit, defined: DefinedBudget, key: str) -> Override | None:
    use = keys.use_of(visit.context, defined, key)
    return defined.overrides[use.override["key"]].override if use and use.override else None


def _key(visit: Visit) -> str:
    if "key" not in visit.query:
        raise Problem(400, "the address names no user, route or tag value; look one up first")
    return visit.query["key"]


def _signed(visit: Visit) -> tuple[str, str | None]:
    return visit.person.name, sent_text(visit, "note")


def _address(name: str, done: str, **query: str) -> str:
    return f"/budgets/{quote(name)}?{urlencode(query | {'done': done}, errors='backslashreplace')}"


ROUTES = [
    Route("GET", "/budgets", "view", all_budgets),
    Route("GET", "/budgets/{name}", "view", one_budget),
    Route("GET", "/budgets/{name}/nearest", "view", nearest),
    Route("POST", "/budgets", "operate", add_budget),
    Route("POST", "/budgets/{name}", "operate", change_budget),
    Route("POST", "/budgets/{name}/remove", "operate", remove_budget),
    Route("POST", "/budgets/{name}/override", "operate", set_override),
    Route("POST", "/budgets/{name}/remove-override", "operate", remove_override),
    Route("POST", "/breaker", "operate", set_breaker),
    Route("POST", "/breaker/open", "operate", open_breaker),
    Route("POST", "/breaker/close", "operate", close_breaker),
]
