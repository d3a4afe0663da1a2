"""Describe a run's model calls and observations.

Charges are worked out again from usage and rates, as the fold does, so they add up to the run's
totals.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal, TypedDict

from ledger.providers.base import parsed_arguments
from ledger.queries.rows import ShownContent, ms_between
from ledger.queries.run.history import History
from projections import events as ev
from projections.calls import Entry, ModelCall, ToolCall, pair_calls
from projections.charges import overrun, project
from projections.limits import Limits
from projections.money import Rates, cost_micros
from projections.reply_charge import RestsOn, listed_micros, rests_on
from projections.run_state import OpenCall
from projections.state import charge_of


class Place(TypedDict):
    version: int
    at: datetime
    step: int | None


class Fee(TypedDict):
    """What is billed on top of tokens. One with no rate is no part of the call's cost."""

    unit: str
    count: int
    cost_micros: int | None


class ModelCallFigures(Place):
    kind: Literal["model_call"]
    call: int
    outcome: Literal["answered", "refused", "ambiguous"] | None
    outcome_version: int | None
    took_ms: int | None
    attempt: int
    model: str
    unbounded: bool
    max_output_tokens: int | None
    basis: Literal["held", "reported", "estimated", "refused"]
    input_tokens: int
    output_tokens: int
    cost_micros: int | None
    cached_input_tokens: int
    cache_write_tokens: int
    overrun_tokens: int
    overrun_micros: int
    extras: list[Fee]
    rests_on: RestsOn
    served_model: str | None
    stated_micros: int | None
    listed_micros: int | None
    usage_came_later: bool
    status: int | None


def call_figures(call: ModelCall, first_limits: Limits) -> ModelCallFigures:
    sent, outcome = call.dispatched, call.outcome
    hold = project(sent.request, call.sent_under(first_limits))
    charge = hold if outcome is None else charge_of(OpenCall(sent, hold, hold), outcome)
    figures: ModelCallFigures = {
        "kind": "model_call",
        "version": call.version,
        "at": sent.at,
        "step": sent.step,
        "call": sent.call,
        "outcome": None,
        "outcome_version": call.outcome_version,
        "took_ms": ms_between(sent.at, outcome.at) if outcome else None,
        "attempt": sent.attempt,
        "model": sent.request.model,
        "unbounded": sent.request.unbounded,
        "max_output_tokens": sent.max_output_tokens,
        "basis": charge.basis,
        "input_tokens": charge.input_tokens,
        "output_tokens": charge.output_tokens,
        "cost_micros": charge.cost_micros,
        "cached_input_tokens": charge.cached_input_tokens,
        "cache_write_tokens": charge.cache_write_tokens,
        "overrun_tokens": 0,
        "overrun_micros": 0,
        "extras": [],
        "rests_on": rests_on(outcome),
        "served_model": None,
        "stated_micros": None,
        "listed_micros": None,
        "usage_came_later": False,
        "status": None,
    }
    if isinstance(outcome, ev.ModelFailed):
        figures["outcome"], figures["status"] = outcome.outcome, outcome.status
    elif outcome is not None:
        figures["outcome"] = "answered"
        figures["overrun_tokens"], figures["overrun_micros"] = overrun(hold, charge)
        figures["served_model"], figures["stated_micros"] = (
            outcome.served_model,
            outcome.stated_micros,
        )
        figures["listed_micros"] = listed_micros(sent.request, hold, outcome)
        figures["usage_came_later"] = call.pending is not None and not outcome.provisional
        rates = None if outcome.served_unpriced else outcome.rates or sent.request.rates
        if figures["rests_on"] != "stated_cost":  # which includes every fee
            is_charged = figures["rests_on"] in ("usage", "partial_usage")
            figures["extras"] = _fees(outcome, rates, is_charged=is_charged)
    if call.correction is not None:
        figures["cost_micros"] = call.correction.cost_micros
    return figures


def _fees(event: ev.ModelCompleted, rates: Rates | None, *, is_charged: bool) -> list[Fee]:
    known = rates.extras if rates else {}
    return [
        {
            "unit": unit,
            "count": count,
            "cost_micros": cost_micros([(count, known[unit])]) if unit in known else None,
        }
        for unit, count in event.extras.items()
        if is_charged or unit not in known
    ]


def model_calls(entries: Iterable[Entry], first_limits: Limits) -> list[ModelCallFigures]:
    return [call_figures(call, first_limits) for call in pair_calls(entries).models.values()]


def is_overrun(call: ModelCallFigures) -> bool:
    return bool(call["overrun_tokens"] or call["overrun_micros"])


def stands_out_as_overrun(call: ModelCallFigures) -> bool:
    """Whether to point an overrun out. A call with no cap holds no output, so most pass it."""
    return is_overrun(call) and call["max_output_tokens"] is not None


class ToolCallItem(Place):
    kind: Literal["tool_call"]
    call: int
    outcome: ev.ToolOutcome | None
    outcome_version: int | None
    took_ms: int | None
    name: str
    observed: bool
    arguments: ShownContent  # as the function got them
    asked_arguments: ShownContent | None  # the model's, where they differ
    not_run: ev.NotRun | None
    unconfirmed: bool
    paused: Literal["approval", "deferred"] | None
    effect: ev.Effect | None
    approval: int | None
    timeout_ms: int | None
    overdue: bool
    late: bool
    result: ShownContent | None
    fingerprint: str | None
    ignored: list[str]
    late_outcome: ev.ToolOutcome | None
    late_result: ShownContent | None
    late_version: int | None
    late_ms: int | None
    basis: Literal["held", "reported", "estimated", "refused"] | None  # None for a free tool
    cost_micros: int
    overrun_micros: int


def describe_tool_call(history: History, call: ToolCall) -> ToolCallItem:
    started, finished, returned = call.started, call.finished, call.returned
    at = (call.entered or started).at
    asked, given = history.content(started.arguments), history.content(call.arguments)
    was_changed = parsed_arguments(asked["value"]) != parsed_arguments(given["value"])
    pause = None if finished else call.paused
    return {
        "kind": "tool_call",
        "version": call.version,
        "at": at,
        "step": started.step,
        "call": started.call,
        "outcome": finished.outcome if finished else None,
        "outcome_version": call.finished_version,
        "took_ms": ms_between(at, finished.at) if finished else None,
        "name": started.name,
        "observed": call.is_observed,
        "arguments": given if was_changed else asked,
        "asked_arguments": asked if was_changed else None,
        "not_run": finished.not_run if finished else None,
        "unconfirmed": finished is not None and finished.unconfirmed,
        "paused": None if pause is None else "deferred" if pause.deferred else "approval",
        "effect": started.effect,
        "approval": (call.entered or started).approval,
        "timeout_ms": started.timeout_ms,
        "overdue": finished is not None and finished.overdue,
        "late": finished is not None and finished.late,
        "result": history.content(finished.result) if finished else None,
        "fingerprint": finished.fingerprint if finished else None,
        "ignored": list(finished.ignored) if finished else [],
        "late_outcome": returned.outcome if returned else None,
        "late_result": history.content(returned.result) if returned else None,
        "late_version": call.returned_version,
        "late_ms": ms_between(at, returned.at) if returned else None,
        "basis": call.bill.charge.basis if call.bill else None,
        "cost_micros": call.cost_micros,
        "overrun_micros": call.bill.charge.overrun_micros if call.bill else 0,
    }


class Proposal(TypedDict):
    """A tool call that an agent chose, and the policy's reason for not simply allowing it."""

    name: str
    arguments: ShownContent
    effect: ev.Effect
    reason: ShownContent | None


def describe_proposal(history: History, event: ev.ProposedCall) -> Proposal:
    return {
        "name": event.name,
        "arguments": history.content(event.arguments),
        "effect": event.effect,
        "reason": history.content(event.reason),
    }


class DenialItem(Place, Proposal):
    kind: Literal["policy_denied"]
    fingerprint: str | None
    ignored: list[str]


class InvalidDecisionItem(Place):
    kind: Literal["invalid_decision"]
    detail: ShownContent


ObservationItem = ToolCallItem | DenialItem | InvalidDecisionItem
Observed = ToolCall | ev.PolicyDecided | ev.DecisionInvalid  # the policy's only if it denied


def describe_observation(history: History, version: int, seen: Observed) -> ObservationItem:
    if isinstance(seen, ToolCall):
        return describe_tool_call(history, seen)
    place: Place = {"version": version, "at": seen.at, "step": seen.step}
    if isinstance(seen, ev.DecisionInvalid):
        return {"kind": "invalid_decision", **place, "detail": history.content(seen.detail)}
    proposal = describe_proposal(history, seen)
    return {
        "kind": "policy_denied",
        **place,
        **proposal,
        "fingerprint": seen.fingerprint,
        "ignored": list(seen.ignored),
    }
