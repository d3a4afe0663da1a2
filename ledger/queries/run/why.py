"""Why a run stopped, or how near it came. Every figure is replayed, not copied from the halt."""

from datetime import datetime
from typing import TypedDict, final

from ledger.log.store import Store
from ledger.queries.custody import CustodyRecord, describe_custody, read_custody
from ledger.queries.run.approvals import ApprovalRequest, Intervention, intervention, waiting_for
from ledger.queries.run.calls import (
    ModelCallFigures,
    ObservationItem,
    Observed,
    ToolCallItem,
    call_figures,
    describe_observation,
    describe_tool_call,
)
from ledger.queries.run.history import History, read_history
from ledger.queries.run.imported import ImportExplanation, explain_import
from ledger.queries.run.loop_evidence import LoopEvidence, loop_evidence
from ledger.queries.run.loose_ends import LooseEnds, loose_ends
from ledger.queries.run.notices import Notice, notices_of
from ledger.queries.run.shared_refusal import (
    REASONS_OF_SPEND,
    SharedCauses,
    breaker_behind,
    budget_behind,
    shares,
)
from ledger.queries.run.sub_runs import NamedRun, ancestors
from ledger.queries.run.summary import RunSummary, summarise
from ledger.queries.run_ids import resolve_run
from projections.approval_expiry import expired_at
from projections.calls import Calls, Entry, pair_calls
from projections.charges import output_cap
from projections.events import DecisionInvalid, HaltEvent, PolicyDecided
from projections.halts import Halt, Unit, describe
from projections.nearness import Nearness, nearness
from projections.requests import ModelRequest, Request
from projections.rules import decide
from projections.run_state import RunState
from projections.shared.audit import UnreadableStream, shared_state_of


class HaltExplanation(SharedCauses):
    version: int
    at: datetime
    request: Request
    max_output_tokens: int | None
    recorded: Halt
    replayed: Halt | None
    detail: str | None
    observations: list[ObservationItem]
    loop: LoopEvidence | None
    calls: list[ModelCallFigures]
    paid_tools: list[ToolCallItem]


class Peak(TypedDict):
    """How near one limit came. `projections.nearness.Nearness` explains the fields."""

    limit: str
    scope: str
    unit: Unit
    value: int | None
    peak: int | None
    version: int
    per: str | None
    window_ms: int | None
    calendar: str | None


class RunExplanation(RunSummary, LooseEnds):
    ancestors: list[NamedRun]
    confirmed: bool
    halt: HaltExplanation | None
    intervention: Intervention | None
    waiting_for: ApprovalRequest | None
    nearness: list[Peak]
    notices: list[Notice]


@final
class ExplainedRun(RunExplanation, CustodyRecord):
    """A run that went through the gate."""


@final
class ExplainedImport(ImportExplanation, CustodyRecord):
    """Only an imported run has the key `format`."""


def explain_run(store: Store, run: str, now: datetime) -> ExplainedRun | ExplainedImport:
    """Explain the run that `run` names, in any way that the command line accepts."""
    history = read_history(store, resolve_run(store, run))
    custody = describe_custody(store, read_custody(store, history.run_id))
    if source := history.state.started.source:
        imported: ExplainedImport = {**explain_import(history, source), **custody}
        return imported
    explained: ExplainedRun = {**explain_history(history, now), **custody}
    return explained


def explain_history(
    history: History, now: datetime, *, with_nearness: bool = True
) -> RunExplanation:
    """Explain a run that went through the gate, from its events and without its custody."""
    halt, before = history.halt, history.before_stop
    events = (event for _, event in history.entries)
    end = expired_at(history.state, now) or now
    peaks = [] if history.stop or not with_nearness else nearness(events, history.streams, end)
    explained = _explain_halt(history, halt, before) if halt and before else None
    return {
        **summarise(history),
        "ancestors": ancestors(history),
        "confirmed": not history.all_findings and not (explained and explained["unreadable"]),
        "halt": explained,
        "intervention": intervention(history),
        "waiting_for": waiting_for(history, now),
        "nearness": [_peak(near) for near in peaks],
        "notices": notices_of(history),
        **loose_ends(history, now),
    }


def _peak(near: Nearness) -> Peak:
    return {
        "limit": near.limit,
        "scope": near.scope,
        "unit": near.unit,
        "value": near.value,
        "peak": near.peak,
        "version": near.version,
        "per": near.per,
        "window_ms": near.window_ms,
        "calendar": near.calendar,
    }


def _replay(
    history: History, event: HaltEvent, before: RunState
) -> tuple[Halt | None, SharedCauses]:
    """The verdict, and what other streams add to it."""
    none: SharedCauses = {"budget": None, "breaker": None, "shares": [], "unreadable": None}
    try:
        shared_state = shared_state_of(before.started, event, history.streams)
        if (halt := decide(before, event.request, event.at, shared_state)) is None or halt.via:
            return halt, none
        return halt, {
            "budget": budget_behind(history, before, event, halt, shared_state),
            "breaker": breaker_behind(history, halt, shared_state),
            "shares": shares(history, before, halt, shared_state),
            "unreadable": None,
        }
    except UnreadableStream as error:
        return None, {**none, "unreadable": str(error)}


def _explain_halt(history: History, event: HaltEvent, before: RunState) -> HaltExplanation:
    request, (replayed, shared_causes) = event.request, _replay(history, event, before)
    halt = replayed or event.halt
    # An outcome that arrived after the halt was no part of its arithmetic.
    earlier = [entry for entry in history.entries if entry.version <= before.version]
    paired = pair_calls(earlier)

    calls = list(paired.models.values())
    if request.kind == "retry":
        calls = calls[max(0, request.call - 1) : request.call]
    elif halt.cause == "impossible_usage":
        calls = [call for call in calls if call.outcome_version in halt.events]
    elif halt.reason not in REASONS_OF_SPEND or halt.cause == "ancestor_ended":
        calls = []

    return {
        "version": before.version + 1,
        "at": event.at,
        "request": request,
        "max_output_tokens": (
            output_cap(request, before.limits) if isinstance(request, ModelRequest) else None
        ),
        "recorded": event.halt,
        "replayed": replayed,
        "detail": describe(replayed, request) if replayed else None,
        "observations": _observations_behind(history, halt, earlier, paired),
        "loop": loop_evidence(history, halt, request, before, _by_event(earlier, paired)),
        "calls": [call_figures(call, before.started.limits) for call in calls],
        "paid_tools": [
            describe_tool_call(history, tool)
            for tool in paired.tools.values()
            if tool.bill and halt.reason == "limit_cost" and halt.cause != "ancestor_ended"
        ],
        **shared_causes,
    }


def _observations_behind(
    history: History, halt: Halt, earlier: list[Entry], paired: Calls
) -> list[ObservationItem]:
    tools = paired.tools.values()
    if halt.reason == "limit_tool_calls":
        counted = (tool for tool in tools if halt.scope in ("run", f"tool:{tool.started.name}"))
        return [describe_tool_call(history, tool) for tool in counted]
    seen = _by_event(earlier, paired)
    return [describe_observation(history, v, seen[v]) for v in halt.events if v in seen]


def _by_event(earlier: list[Entry], paired: Calls) -> dict[int, Observed]:
    tools = paired.tools.values()
    seen: dict[int, Observed] = {tool.finished_version or tool.version: tool for tool in tools}
    for version, event in earlier:
        match event:
            case DecisionInvalid() | PolicyDecided(decision="deny"):
                seen[version] = event
    return seen
