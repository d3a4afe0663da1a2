"""Why a run stopped, or how near it came. Every figure is replayed, not copied from the halt."""

from datetime import datetime

from ledger.queries.rows import JsonRow
from ledger.queries.run.approvals import intervention, waiting_for
from ledger.queries.run.calls import figures, loose_ends, model_calls, observations, with_content
from ledger.queries.run.history import History
from ledger.queries.run.shared_refusal import breaker_behind, budget_behind, shares
from ledger.queries.run.sub_runs import ancestors
from projections.charges import output_cap
from projections.events import HaltEvent
from projections.halts import Halt, describe
from projections.nearness import nearness
from projections.requests import ModelRequest
from projections.rules import decide
from projections.shared.audit import UnreadableStream, shared_state_of
from projections.state import RunState

_COUNT_CALLS = ("limit_cost", "limit_tokens", "limit_model_calls")


def explain_run(history: History, now: datetime) -> JsonRow:
    halt, before = history.state.halt, history.before_stop
    events = (event for _, event in history.entries)
    peaks = [] if history.stop else nearness(events, history.streams, now)
    explained = _explain_halt(history, halt, before) if halt and before else None
    return {
        **history.summary(),
        "ancestors": ancestors(history),
        "confirmed": not history.findings and not (explained and explained["unreadable"]),
        "halt": explained,
        "intervention": intervention(history),
        "waiting_for": waiting_for(history, now),
        "nearness": [peak._asdict() for peak in peaks],
        **loose_ends(history, now),
    }


def _replay(history: History, event: HaltEvent, before: RunState) -> tuple[Halt | None, JsonRow]:
    """The verdict, and what other streams add to it."""
    beyond: JsonRow = {"budget": None, "breaker": None, "shares": [], "unreadable": None}
    try:
        shared_state = shared_state_of(before.started, event, history.streams)
        if (halt := decide(before, event.request, event.at, shared_state)) is None or halt.via:
            return halt, beyond
        return halt, beyond | {
            "budget": budget_behind(history, before, event, halt, shared_state),
            "breaker": breaker_behind(history, halt, shared_state),
            "shares": shares(history, before, halt, shared_state),
        }
    except UnreadableStream as error:
        return None, beyond | {"unreadable": str(error)}


def _explain_halt(history: History, event: HaltEvent, before: RunState) -> JsonRow:
    request, (replayed, beyond) = event.request, _replay(history, event, before)
    halt = replayed or event.halt
    # An outcome that arrived after the halt was no part of its arithmetic.
    earlier = [entry for entry in history.entries if entry.version <= before.version]
    calls, seen = model_calls(earlier, before.limits), observations(earlier)

    if halt.reason == "limit_tool_calls":
        tools = [item for item in seen if item["kind"] == "tool_call"]
        seen = [tool for tool in tools if halt.scope in ("run", f"tool:{tool['name']}")]
    else:
        by_version = {item.get("outcome_version") or item["version"]: item for item in seen}
        seen = [by_version[version] for version in halt.events if version in by_version]

    if request.kind == "retry":
        calls = calls[max(0, request.call - 1) : request.call]
    elif halt.cause == "impossible_usage":
        calls = [call for call in calls if call["outcome_version"] in halt.events]
    elif halt.reason not in _COUNT_CALLS or halt.cause == "ancestor_ended":
        calls = []

    return {
        "version": before.version + 1,
        "at": event.at,
        "request": event.request.model_dump(mode="json"),
        "max_output_tokens": (
            output_cap(request, before.limits) if isinstance(request, ModelRequest) else None
        ),
        "recorded": event.halt.model_dump(mode="json"),
        "replayed": replayed and replayed.model_dump(mode="json"),
        "detail": replayed and describe(replayed, event.request),
        "observations": [with_content(history, item) for item in seen],
        "calls": [figures(call) for call in calls],
        **beyond,
    }
