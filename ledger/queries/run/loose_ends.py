"""What makes a run's figures less than certain."""

from datetime import datetime
from typing import TypedDict

from ledger.queries.rows import ms_between
from ledger.queries.run.calls import (
    ModelCallFigures,
    ToolCallItem,
    call_figures,
    describe_tool_call,
    is_overrun,
)
from ledger.queries.run.history import History


class OpenHold(ModelCallFigures):
    reply: None
    error: None
    age_ms: int


class UnknownTool(ToolCallItem):
    age_ms: int


class UnpricedFee(TypedDict):
    call: int
    unit: str
    count: int


class LooseEnds(TypedDict):
    open_holds: list[OpenHold]
    unknown_tools: list[UnknownTool]
    overruns: list[ModelCallFigures]
    tool_overruns: list[ToolCallItem]
    unbounded_calls: list[ModelCallFigures]
    unpriced_extras: list[UnpricedFee]


def loose_ends(history: History, now: datetime) -> LooseEnds:
    calls = [
        call_figures(call, history.state.started.limits) for call in history.calls.models.values()
    ]
    in_doubt = [
        describe_tool_call(history, t) for t in history.calls.tools.values() if t.is_in_doubt
    ]
    return {
        "open_holds": [
            {**call, "reply": None, "error": None, "age_ms": ms_between(call["at"], now)}
            for call in calls
            if call["basis"] == "held"
        ],
        "unknown_tools": [{**tool, "age_ms": ms_between(tool["at"], now)} for tool in in_doubt],
        "overruns": [call for call in calls if is_overrun(call)],
        "tool_overruns": [
            describe_tool_call(history, tool)
            for tool in history.calls.tools.values()
            if tool.bill and tool.bill.charge.overrun_micros
        ],
        "unbounded_calls": [call for call in calls if call["unbounded"]],
        "unpriced_extras": [
            {"call": call["call"], "unit": fee["unit"], "count": fee["count"]}
            for call in calls
            for fee in call["extras"]
            if fee["cost_micros"] is None
        ],
    }
