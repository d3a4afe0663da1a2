"""A run's model calls and tool calls, each joined with its outcome.

Charges are worked out again from the facts, as the fold does, so they add up to the run's totals.
"""

from collections.abc import Iterable
from datetime import datetime

from ledger.queries.rows import JsonRow, ms_between
from ledger.queries.run.history import History
from projections import events as ev
from projections.calls import Entry
from projections.charges import overrun, project
from projections.limits import Limits
from projections.money import Rates, cost_micros
from projections.state import OpenCall, charge_of

# Fields that hold a digest until `with_content` reads what it names.
_CONTENT_FIELDS = (
    "arguments",
    "result",
    "late_result",
    "reply",
    "error",
    "detail",
    "reason",
    "note",
    "calls",
)


def model_calls(entries: Iterable[Entry], limits: Limits) -> list[JsonRow]:
    calls: dict[int, JsonRow] = {}
    pending: dict[int, OpenCall] = {}
    for version, event in entries:
        if isinstance(event, ev.ModelDispatched):
            hold = project(event.request, limits)
            pending[event.call] = OpenCall(event, hold, hold)
            calls[event.call] = _begun("model_call", version, event) | {
                "attempt": event.attempt,
                "model": event.request.model,
                "unbounded": event.request.unbounded,
                "max_output_tokens": event.max_output_tokens,
                **vars(hold),
                "overrun_tokens": 0,
                "overrun_micros": 0,
                "extras": [],
                **dict.fromkeys(("status", "reply", "error")),
            }
        elif isinstance(event, ev.ModelCompleted | ev.ModelFailed):
            call, charge = calls[event.call], charge_of(pending[event.call], event)
            call |= _ended(call, version, event) | vars(charge) | {"error": event.error}
            if isinstance(event, ev.ModelFailed):
                call |= {"outcome": event.outcome, "status": event.status}
            else:
                call |= {"outcome": "answered", "status": None, "reply": event.reply}
                over = overrun(pending[event.call].hold, charge)
                call["overrun_tokens"], call["overrun_micros"] = over
                rates = event.rates or pending[event.call].dispatched.request.rates
                call["extras"] = _extras(event, rates, is_charged=charge.basis == "reported")
    return list(calls.values())


def stands_out_as_overrun(call: JsonRow) -> bool:
    """A call with no cap holds no output, so nearly every such call passes its hold."""
    is_over = call["overrun_tokens"] or call["overrun_micros"]
    return bool(is_over) and call["max_output_tokens"] is not None


def observations(entries: Iterable[Entry]) -> list[JsonRow]:
    """Tool calls, denials and invalid decisions, in the order that they started."""
    seen: list[JsonRow] = []
    tools: dict[int, JsonRow] = {}
    for version, event in entries:
        match event:
            case ev.ToolStarted():
                tools[event.call] = _begun("tool_call", version, event) | {
                    "name": event.name,
                    "observed": event.observed,
                    "arguments": event.arguments,
                    **event.model_dump(include={"effect", "approval", "timeout_ms"}),
                    **dict.fromkeys(("overdue", "late"), False),
                    **dict.fromkeys(("result", "fingerprint")),
                    **dict.fromkeys(("late_outcome", "late_result", "late_version", "late_ms")),
                }
                seen.append(tools[event.call])
            case ev.ToolEntered():
                tools[event.call] |= {"observed": False, "at": event.at}
            case ev.ToolFinished():
                tool = tools[event.call]
                tool |= _ended(tool, version, event) | {"outcome": event.outcome}
                tool |= {"result": event.result, "fingerprint": event.fingerprint}
                tool |= {"overdue": event.overdue, "late": event.late}
            case ev.ToolReturned():
                tool = tools[event.call]
                tool |= {"late_outcome": event.outcome, "late_result": event.result}
                tool |= {"late_version": version, "late_ms": ms_between(tool["at"], event.at)}
            case ev.PolicyDecided(decision="deny"):
                fields = {"at", "step", "name", "arguments", "effect", "reason", "fingerprint"}
                denial = event.model_dump(include=fields)
                seen.append({"kind": "policy_denied", "version": version, **denial})
            case ev.DecisionInvalid():
                place = {"version": version, "at": event.at, "step": event.step}
                seen.append({"kind": "invalid_decision", **place, "detail": event.detail})
    return seen


def with_content(history: History, item: JsonRow) -> JsonRow:
    return item | {name: history.content(item[name]) for name in _CONTENT_FIELDS if name in item}


def loose_ends(history: History, now: datetime) -> JsonRow:
    """What makes a run's figures less than certain."""
    calls = model_calls(history.entries, history.state.limits)

    def aged(item: JsonRow) -> JsonRow:
        return with_content(history, item) | {"age_ms": ms_between(item["at"], now)}

    def calls_with(*fields: str) -> list[JsonRow]:
        return [figures(call) for call in calls if any(call[field] for field in fields)]

    return {
        "open_holds": [aged(call) for call in calls if call["basis"] == "held"],
        "unknown_tools": [aged(seen) for seen in observations(history.entries) if _in_doubt(seen)],
        "overruns": calls_with("overrun_tokens", "overrun_micros"),
        "unbounded_calls": calls_with("unbounded"),
        "unpriced_extras": [
            {"call": call["call"], "unit": extra["unit"], "count": extra["count"]}
            for call in calls
            for extra in call["extras"]
            if extra["cost_micros"] is None
        ],
    }


def figures(call: JsonRow) -> JsonRow:
    return {name: value for name, value in call.items() if name not in _CONTENT_FIELDS}


def _extras(event: ev.ModelCompleted, rates: Rates | None, *, is_charged: bool) -> list[JsonRow]:
    """What is billed on top of tokens. One with no rate is no part of the call's cost."""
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


def _in_doubt(seen: JsonRow) -> bool:
    if seen["kind"] != "tool_call" or seen["late_outcome"]:
        return False
    was_given_up = seen["overdue"] or seen["outcome"] == "interrupted"
    return seen["outcome"] is None or (was_given_up and seen["effect"] != "read_only")


def _begun(kind: str, version: int, event: ev.ModelDispatched | ev.ToolStarted) -> JsonRow:
    begun = {"kind": kind, "version": version, "at": event.at, "step": event.step}
    return begun | {"call": event.call} | dict.fromkeys(("outcome", "outcome_version", "took_ms"))


def _ended(item: JsonRow, version: int, event: ev.Event) -> JsonRow:
    return {"outcome_version": version, "took_ms": ms_between(item["at"], event.at)}
