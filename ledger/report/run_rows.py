"""The report's row for each run, which its CSV lists."""

from datetime import datetime
from typing import Literal, TypedDict

from ledger.queries.run.calls import is_overrun
from ledger.report.audited_run import AuditedRun, Bound
from projections.custody import is_reviewed


class RunRow(TypedDict):
    run_id: str
    name: str
    verdict: Literal["confirmed", "integrity_only", "findings"]
    findings: int
    status: str
    reason: str | None
    is_halt: bool
    reviewed: bool
    erased: bool
    started_at: datetime | None
    route: str | None
    cost_limit: Bound | None
    time_limit: Bound | None
    steps: int
    model_calls: int
    tool_calls: int
    cost_micros: int | None
    reported_micros: int
    estimated_micros: int
    held_micros: int
    unpriced_calls: int
    overruns: int
    approvals: int


class UnreadableRunRow(TypedDict):
    """A run whose first event is gone or unreadable. Its other columns are empty."""

    run_id: str
    verdict: Literal["findings"]
    findings: int


RUN_COLUMNS = tuple(RunRow.__annotations__)


def run_row(run: AuditedRun, findings: int) -> RunRow:
    return {
        **run.named,
        "verdict": "findings" if findings else "integrity_only" if run.imported else "confirmed",
        "findings": findings,
        "status": run.status,
        "reason": run.reason,
        "is_halt": run.is_halt,
        "reviewed": is_reviewed(run.state, run.custody),
        "erased": run.custody.erasure is not None,
        "started_at": run.started_at,
        "route": run.state.started.route,
        "cost_limit": run.cost_limit,
        "time_limit": run.time_limit,
        "steps": run.figures["steps"],
        "model_calls": run.figures["model_calls"],
        "tool_calls": run.figures["tool_calls"],
        "cost_micros": run.figures["cost_micros"],
        "reported_micros": run.figures["reported_micros"],
        "estimated_micros": run.figures["estimated_micros"],
        "held_micros": run.figures["held_micros"],
        "unpriced_calls": run.figures["unpriced_calls"],
        "overruns": sum(map(is_overrun, run.calls))
        + sum(1 for tool in run.paid_tools if tool.bill and tool.bill.charge.overrun_micros),
        "approvals": run.state.approval_state.approvals,
    }
