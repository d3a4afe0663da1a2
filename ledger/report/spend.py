"""Spend over time, and the calls that used more than was held for them.

A call counts at its dispatch, and only in its own run, so a sub-run's is not counted twice.
"""

from collections import Counter, defaultdict
from datetime import date, datetime, tzinfo
from typing import Literal, TypedDict, get_args

from ledger.queries.run.calls import is_overrun
from ledger.report.audited_run import AuditedRun, RunReference
from ledger.report.breakdown import Breakdown, Shares, SpendTotal, spend_total
from ledger.report.capped_list import CappedList, Listing
from projections.calls import ToolCall
from projections.tool_charges import TOOL_PREFIX

Period = Literal["hour", "day", "month", "year"]
_MOST_PERIODS = 62
_MOST_DAYS = 92  # a quarter
_MOST_TAGS = 12


class PeriodSpend(SpendTotal):
    start: datetime
    day: date  # of its start, in the chosen zone


class ImportedSpend(TypedDict):
    runs: int
    calls: int
    priced_micros: int
    unpriced_calls: int


class SpendSection(TypedDict):
    period: Period
    periods: list[PeriodSpend]
    by_day: Listing[PeriodSpend]
    by_route: Shares
    by_model: Shares
    by_tag: dict[str, Shares]
    has_more_tags: bool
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
    def __init__(self, most_rows: int | None, zone: tzinfo) -> None:
        self._most_rows, self._zone = most_rows, zone
        self._routes, self._models = Breakdown(most_rows), Breakdown(most_rows)
        self._tags: dict[str, Breakdown] = {}
        self._has_more_tags = False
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
        own = Counter[str]()
        for call in run.calls:
            sums = Counter(calls=1)
            if call["cost_micros"] is None:
                sums["unpriced_calls"] = 1
            else:
                sums[f"{call['basis']}_micros"] = call["cost_micros"]
            self._book(call["at"], call["model"], sums, own)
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
            self._add_tool(run, tool, own)
        self._routes.add(run.state.started.route, own)
        for key, value in run.state.started.tags.items() if own else ():
            if key in self._tags or not self._most_rows or len(self._tags) < _MOST_TAGS:
                self._tags.setdefault(key, Breakdown(self._most_rows)).add(value, own)
            else:
                self._has_more_tags = True

    def _add_tool(self, run: AuditedRun, tool: ToolCall, own: Counter[str]) -> None:
        if tool.bill is None or not tool.cost_micros:
            return
        at, charge = (tool.entered or tool.started).at, tool.bill.charge
        sums = Counter({f"{charge.basis}_micros": charge.cost_micros})
        self._book(at, TOOL_PREFIX + tool.started.name, sums, own)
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

    def _book(self, at: datetime, model: str, sums: Counter[str], own: Counter[str]) -> None:
        hour = at.astimezone(self._zone).replace(minute=0, second=0, microsecond=0)
        self._hours[hour].update(sums)
        self._models.add(model, sums)
        own.update(sums)

    def _by(self, period: Period) -> list[PeriodSpend]:
        periods: dict[datetime, Counter[str]] = defaultdict(Counter)
        for hour, figures in sorted(self._hours.items()):
            periods[_period_start(hour, period)].update(figures)
        return [
            {"start": start, "day": start.date(), **spend_total(sums)}
            for start, sums in periods.items()
        ]

    @property
    def section(self) -> SpendSection:
        period, days = self._period(), self._by("day")
        most_days = max(self._most_rows or len(days), _MOST_DAYS)
        total = sum(self._hours.values(), Counter[str]())
        return {
            "period": period,
            "periods": self._by(period),
            "by_day": {"count": len(days), "rows": days[-most_days:]},
            "by_route": self._routes.shares(total),
            "by_model": self._models.shares(total),
            "by_tag": {key: self._tags[key].shares(total) for key in sorted(self._tags)},
            "has_more_tags": self._has_more_tags,
            "total": spend_total(total),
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
