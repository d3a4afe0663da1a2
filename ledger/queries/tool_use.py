"""What became of the tools that agents asked for, whether or not they ran."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Literal, NamedTuple, TypedDict, get_args

from ledger.log.statements import read_time
from ledger.log.store import Store
from ledger.queries.rows import halves, joined
from ledger.queries.selection import RunFilter
from projections.calls import tool_result
from projections.values import saturate

Result = Literal["done", "failed", "refused", "unknown", "unmarked"]
RESULTS: tuple[Result, ...] = get_args(Result)
TOOL_COLUMNS = ("name", "effect", "calls", *RESULTS, "cost_micros", "paused", "observed")
CALL_COLUMNS = (
    "at",
    "step",
    "call",
    "name",
    "effect",
    "result",
    "cause",
    "cost_micros",
    "basis",
    "observed",
)

_OUTCOME = "effect, outcome, overdue, late_outcome, refusal, unconfirmed, paused, observed"
_CALLS = """(
    SELECT run_id, started_at AS at, step, call, name, effect, outcome, overdue, late_outcome,
        not_run AS refusal, unconfirmed, paused, observed,
        call AS after_call, 0 AS version, 0 AS place, cost_micros, basis
    FROM tool_calls
    UNION ALL
    SELECT run_id, refused_at, step, NULL, name, effect, NULL, NULL, NULL,
        cause, NULL, NULL, FALSE, after_call, version, place, 0, NULL
    FROM tool_refusals
) AS asked"""


class _Outcome(NamedTuple):
    """The columns `_OUTCOME` of one call."""

    effect: str | None
    outcome: str | None
    overdue: bool | None
    late_outcome: str | None
    refusal: str | None
    unconfirmed: bool | None
    paused: str | None
    observed: bool

    @property
    def result(self) -> Result | Literal["paused"]:
        if self.paused is not None or self.refusal == "approval":
            return "paused"
        if self.refusal is not None:
            return "refused"
        if self.unconfirmed:
            return "unknown"
        return tool_result(self.effect, self.outcome, bool(self.overdue), self.late_outcome)

    @property
    def cause(self) -> str | None:
        if self.refusal is not None:
            return self.refusal
        if self.paused is not None:
            return self.paused
        if self.unconfirmed:
            return "not_entered"
        if self.late_outcome is not None:
            return "returned_late"
        if self.outcome == "interrupted":
            return "interrupted"
        if self.overdue:
            return "timed_out"
        return "unanswered" if self.outcome is None else None


class ToolUse(TypedDict):
    name: str
    effect: str | None  # all that it was declared with, joined by commas
    calls: int
    done: int
    failed: int
    refused: int
    unknown: int
    unmarked: int
    cost_micros: int  # with holds and estimates
    paused: int  # not in `calls`: such a call counts in the run that resumes it
    observed: int  # of those done or failed, how many were only read from a model's traffic


def tools_by_name(store: Store, selection: RunFilter) -> list[ToolUse]:
    """Count each tool's calls by their result, the most used tool first."""
    condition, values = selection.where(store)
    sql = (
        f"SELECT name, COUNT(*), {halves('cost_micros')}, {_OUTCOME} FROM {_CALLS} "
        f"WHERE run_id IN (SELECT id FROM runs WHERE {condition}) GROUP BY name, {_OUTCOME}"
    )
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    effects: dict[str, set[str]] = defaultdict(set)
    costs: Counter[str] = Counter()
    observed: Counter[str] = Counter()
    for name, calls, high, low, *columns in store.select(sql, values):
        costs[name] += joined([high, low])[0]
        outcome = _Outcome(*columns)
        tallies[name][outcome.result] += calls
        if outcome.observed and outcome.result in ("done", "failed"):
            observed[name] += calls
        if outcome.effect is not None:
            effects[name].add(outcome.effect)
    return [
        {
            "name": name,
            "effect": ",".join(sorted(effects[name])) or None,
            "calls": tally.total() - tally["paused"],
            "done": tally["done"],
            "failed": tally["failed"],
            "refused": tally["refused"],
            "unknown": tally["unknown"],
            "unmarked": tally["unmarked"],
            "cost_micros": saturate(costs[name]),
            "paused": tally["paused"],
            "observed": observed[name],
        }
        for name, tally in sorted(tallies.items(), key=lambda item: (-item[1].total(), item[0]))
    ]


class ToolCallRow(TypedDict):
    at: datetime | None
    step: int | None
    call: int | None  # a refused call has no number
    name: str
    effect: str | None
    result: Result | Literal["paused"]
    cause: str | None
    cost_micros: int
    basis: str | None  # None for a free tool
    observed: bool


def tools_of_run(store: Store, run_id: str) -> list[ToolCallRow]:
    """Each tool call that a run asked for, in the order of the log."""
    sql = (
        f"SELECT at, step, call, name, cost_micros, basis, {_OUTCOME} FROM {_CALLS} "
        "WHERE run_id = ? ORDER BY after_call, version, place"
    )
    calls: list[ToolCallRow] = []
    for at, step, call, name, cost_micros, basis, *columns in store.select(sql, (run_id,)):
        outcome = _Outcome(*columns)
        calls.append(
            {
                "at": read_time(at) if at else None,
                "step": step,
                "call": call,
                "name": name,
                "effect": outcome.effect,
                "result": outcome.result,
                "cause": outcome.cause,
                "cost_micros": cost_micros,
                "basis": basis,
                "observed": bool(outcome.observed),
            }
        )
    return calls
