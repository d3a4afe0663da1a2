"""One run: why it stopped, what it did, its limits at any event, and another limit tried on it."""

from math import ceil
from typing import Any

from aiohttp import web

from cli.console import run_limits, run_text
from cli.console.routes import Route
from cli.console.visit import Problem, Visit
from cli.views import charges, decisions, imported, shared_halt, whatif, why
from cli.views import run as run_words
from cli.views.formats import level
from cli.views.loop_evidence import event_of
from ledger.errors import NoSuchRun
from ledger.queries.custody import describe_custody, read_custody
from ledger.queries.run.acts import possible_acts
from ledger.queries.run.approvals import stop_detail
from ledger.queries.run.conversation import Conversation
from ledger.queries.run.gauges import gauges_at
from ledger.queries.run.history import History, read_history
from ledger.queries.run.imported import explain_import
from ledger.queries.run.sub_runs import tree
from ledger.queries.run.why import explain_history
from ledger.queries.run_ids import resolve_run
from ledger.queries.selection import RunFilter
from ledger.queries.whatif import what_if

ITEMS_PER_PAGE, MOST_ROWS = 90, 20
_WORDS = {
    each.__name__: each
    for each in (
        why.rule_words, why.refused_words, why.has_arithmetic, run_words.standing_words,
        decisions.intervention_rule, decisions.waited_words, decisions.answer_words,
        imported.import_ending_words, imported.streak_words, imported.usage_words,
        charges.charge_grounds, event_of, run_text.excerpt,
        run_limits.gauge_name, level, run_limits.bar_parts,
    )
}  # fmt: skip


def run_id_of(visit: Visit) -> str:
    try:
        return resolve_run(visit.store, visit.path_values["run_id"])
    except NoSuchRun:
        raise Problem(404, "there is no run with this id; find it under Runs") from None


def show_run(visit: Visit, refusal: Problem | None = None) -> web.Response:
    """`refusal` is why the form that was sent here changed nothing."""
    history = read_history(visit.store, run_id_of(visit))
    custody, source = read_custody(visit.store, history.run_id), history.state.started.source
    now, last = visit.context.now(), history.entries[-1].version
    at = visit.whole_number("at", history.stop.version if history.stop else last, 1, last)
    trial = _trial(visit, history)
    return visit.page(
        "run.html",
        refusal.status if refusal else 400 if "mistake" in trial else 200,
        **_WORDS,
        run=explain_import(history, source)
        if source
        else explain_history(history, now, with_nearness=False),
        is_imported=source is not None,
        here=f"/runs/{history.run_id}",
        custody=describe_custody(visit.store, custody),
        acts=possible_acts(history, custody),
        recorded_detail=stop_detail(history),
        stop=history.stop.version if history.stop else None,
        has_refused_request=bool(history.halt and history.halt.body),
        last_event=last,
        refresh_seconds=None if refusal else _refresh_seconds(history),
        gauges=None if source else gauges_at(history, at),
        chat=_chat(visit, Conversation(history), None if source else at),
        tree=tree(history),
        choices=run_limits.limit_choices(history),
        halted_by=run_limits.field_behind(history.halt.halt if history.halt else None),
        trial=trial,
        refusal=refusal,
        sharers=shared_halt.SHARERS,
        most_rows=MOST_ROWS,
    )


def _refresh_seconds(history: History) -> int | None:
    """Each refresh replays the run, so a long one is refreshed less often."""
    if history.state.ended or history.state.started.is_imported:
        return None
    return max(5, len(history.entries) // 100)


def _chat(visit: Visit, conversation: Conversation, at: int | None) -> dict[str, Any]:
    """The page that was asked for, or else the one that holds the chosen event."""
    numbers = conversation.numbers
    picked = conversation.number_at(at) if at and "at" in visit.query else None
    pages = max(1, ceil(len(numbers) / ITEMS_PER_PAGE))
    first_choice = numbers.index(picked) // ITEMS_PER_PAGE + 1 if picked else 1
    page = visit.whole_number("page", first_choice, 1, pages)
    rows = conversation.items((page - 1) * ITEMS_PER_PAGE, ITEMS_PER_PAGE)
    return {"rows": rows, "page": page, "pages": pages, "picked": picked}


def _trial(visit: Visit, history: History) -> dict[str, Any]:
    if "limit" not in visit.query:
        return {}
    try:
        if (limits := run_limits.read_limit(visit.query)) is None:
            return {"mistake": "give a value to try"}
    except Problem as problem:
        return {"mistake": str(problem)}
    answer = what_if(visit.store, [history.run_id], RunFilter(), [limits])
    if not (rows := list(answer.runs)):
        return {"damage": answer.damaged.get(history.run_id, "it cannot be read")}
    notes = whatif.FIXES | whatif.CAVEATS
    return {
        "row": rows[0],
        "savings": whatif.savings(answer.totals[0].summary()),
        "notes": {note: notes[note] for note in rows[0]["notes"] if note in notes},
    }


ROUTES = [Route("GET", "/runs/{run_id}", "view", show_run)]
