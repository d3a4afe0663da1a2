"""Spend over time, and the calls that used more than was held for them.

A call counts at its dispatch, and only in its own run, so a sub-run's is not counted twice.
"""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from typing import Literal, TypedDict, get_args

from ledger.queries.rows import SPEND_PARTS
from ledger.queries.run.calls import is_overrun
from ledger.report.audited_run import AuditedRun, RunReference
from ledger.report.capped_list import CappedList, Listing
from projections.calls import ToolCall
from projections.tool_charges import TOOL_PREFIX

Period = Literal["hour", "day", "month", "year"]
_MOST_PERIODS = 62


class SpendTotal(TypedDict):
    calls: int
    reported_micros: int
    estimated_micros: int
    held_micros: int
    unpriced_calls: int
    cost_micros: int | None


class PeriodSpend(SpendTotal):
    start: datetime


class ImportedSpend(TypedDict):
    runs: int
    calls: int
    priced_micros: int
    unpriced_calls: int


class SpendSection(TypedDict):
    period: Period
    periods: list[PeriodSpend]
    total: SpendTotal
    calls_with_unpriced_fees: int
    imported: ImportedSpend


class Overrun(RunReference):
    call: int
    at: datetime
    model: str
    cost_micros: int | None
    overrun_tokens: int
    overrun_micros: int


class OverrunsSection(Listing[Overrun]):
    overrun_tokens: int
    overrun_micros: int


def period_number(at: datetime, period: Period) -> int:
    """Number the periods, so that neighbours have neighbouring numbers."""
    day = at.toordinal()
    numbers = day * 24 + at.hour, day, at.year * 12 + at.month, at.year
    return dict(zip(get_args(Period), numbers, strict=True))[period]


def _period_start(hour: datetime, period: Period) -> datetime:
    day = hour.replace(hour=0)
    starts = {
        "hour": hour,
        "day": day,
        "month": day.replace(day=1),
        "year": day.replace(day=1, month=1),
    }
    return starts[period]


class Spend:
    def __init__(self, most_rows: int | None) -> None:
        self._hours: dict[datetime, Counter[str]] = defaultdict(Counter)
        self._imported: Counter[str] = Counter()
        self._overruns = CappedList[Overrun](most_rows)
        self._overrun_tokens = self._overrun_micros = 0
        self._calls_with_unpriced_fees = 0

    def add(self, run: AuditedRun) -> None:
        if run.imported is not None:
            self._imported.update(
                runs=1,
                calls=run.figures["model_calls"],
                priced_micros=run.figures["reported_micros"],
                unpriced_calls=run.figures["unpriced_calls"],
            )
        for call in run.calls:
            hour = self._hour_of(call["at"])
            hour["calls"] += 1
            if call["cost_micros"] is None:
                hour["unpriced_calls"] += 1
            else:
                hour[f"{call['basis']}_micros"] += call["cost_micros"]
            self._calls_with_unpriced_fees += any(e["cost_micros"] is None for e in call["extras"])
            if is_overrun(call):
                self._overrun_tokens += call["overrun_tokens"]
                self._overrun_micros += call["overrun_micros"]
                row: Overrun = {
                    **run.named,
                    "call": call["call"],
                    "at": call["at"],
                    "model": call["model"],
                    "cost_micros": call["cost_micros"],
                    "overrun_tokens": call["overrun_tokens"],
                    "overrun_micros": call["overrun_micros"],
                }
                self._overruns.add(row, (call["overrun_micros"], call["overrun_tokens"]))
        for tool in run.paid_tools:
            self._add_tool(run, tool)

    def _add_tool(self, run: AuditedRun, tool: ToolCall) -> None:
        if tool.bill is None or not tool.cost_micros:
            return
        at, charge = (tool.entered or tool.started).at, tool.bill.charge
        self._hour_of(at)[f"{charge.basis}_micros"] += charge.cost_micros
        if charge.overrun_micros:
            self._overrun_micros += charge.overrun_micros
            row: Overrun = {
                **run.named,
                "call": tool.started.call,
                "at": at,
                "model": TOOL_PREFIX + tool.started.name,
                "cost_micros": charge.cost_micros,
                "overrun_tokens": 0,
                "overrun_micros": charge.overrun_micros,
            }
            self._overruns.add(row, (charge.overrun_micros, 0))

    def _hour_of(self, at: datetime) -> Counter[str]:
        return self._hours[at.astimezone(UTC).replace(minute=0, second=0, microsecond=0)]

    @property
    def section(self) -> SpendSection:
        period = self._period()
        periods: dict[datetime, Counter[str]] = defaultdict(Counter)
        for hour, figures in sorted(self._hours.items()):
            periods[_period_start(hour, period)].update(figures)
        return {
            "period": period,
            "periods": [{"start": start, **_figures(sums)} for start, sums in periods.items()],
            "total": _figures(sum(periods.values(), Counter())),
            "calls_with_unpriced_fees": self._calls_with_unpriced_fees,
            "imported": {
                "runs": self._imported["runs"],
                "calls": self._imported["calls"],
                "priced_micros": self._imported["priced_micros"],
                "unpriced_calls": self._imported["unpriced_calls"],
            },
        }

    @property
    def overruns(self) -> OverrunsSection:
        return {
            "overrun_tokens": self._overrun_tokens,
            "overrun_micros": self._overrun_micros,
            **self._overruns.listing,
        }

    def _period(self) -> Period:
        """The shortest period that keeps the periods few enough to read."""
        if not self._hours:
            return "day"
        first, last = min(self._hours), max(self._hours)
        spans = ((p, period_number(last, p) - period_number(first, p)) for p in get_args(Period))
        return next((period for period, span in spans if span < _MOST_PERIODS), "year")


def _figures(sums: Counter[str]) -> SpendTotal:
    cost = None if sums["unpriced_calls"] else sum(sums[part] for part in SPEND_PARTS)
    return {
        "calls": sums["calls"],
        "reported_micros": sums["reported_micros"],
        "estimated_micros": sums["estimated_micros"],
        "held_micros": sums["held_micros"],
        "unpriced_calls": sums["unpriced_calls"],
        "cost_micros": cost,
    }
