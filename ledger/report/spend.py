"""Spend over time, and the calls that used more than was held for them.

A call counts at its dispatch, and only in its own run, so a sub-run's is not counted twice.
"""

from collections import Counter, defaultdict
from datetime import UTC, datetime

from ledger.queries.rows import SPEND_PARTS, JsonRow
from ledger.report.audited_run import AuditedRun
from ledger.report.capped_list import CappedList

_FIGURES = ("calls", *SPEND_PARTS, "unpriced_calls")
_IMPORTED_FIGURES = ("runs", "calls", "priced_micros", "unpriced_calls")
_OVERRUN_FIELDS = ("call", "at", "model", "cost_micros", "overrun_tokens", "overrun_micros")
_MOST_PERIODS = 62
# For each length of period, the fields that its start resets.
_STARTS: dict[str, JsonRow] = {
    "hour": {},
    "day": {"hour": 0},
    "month": {"hour": 0, "day": 1},
    "year": {"hour": 0, "day": 1, "month": 1},
}


def period_number(at: datetime, period: str) -> int:
    """Neighbouring periods have neighbouring numbers."""
    day = at.toordinal()
    numbers = day * 24 + at.hour, day, at.year * 12 + at.month, at.year
    return dict(zip(_STARTS, numbers, strict=True))[period]


class Spend:
    def __init__(self, most_rows: int | None) -> None:
        self._hours: dict[datetime, Counter[str]] = defaultdict(Counter)
        self._imported: Counter[str] = Counter()
        self._overruns = CappedList(most_rows)
        self._overrun_totals = Counter(overrun_tokens=0, overrun_micros=0)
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
            hour = self._hours[
                call["at"].astimezone(UTC).replace(minute=0, second=0, microsecond=0)
            ]
            hour["calls"] += 1
            if call["cost_micros"] is None:
                hour["unpriced_calls"] += 1
            else:
                hour[f"{call['basis']}_micros"] += call["cost_micros"]
            self._calls_with_unpriced_fees += any(e["cost_micros"] is None for e in call["extras"])
            if call["overrun_tokens"] or call["overrun_micros"]:
                self._overrun_totals.update({name: call[name] for name in self._overrun_totals})
                row = run.named | {name: call[name] for name in _OVERRUN_FIELDS}
                self._overruns.add(row, (call["overrun_micros"], call["overrun_tokens"]))

    @property
    def facts(self) -> JsonRow:
        period = self._period()
        periods: dict[datetime, Counter[str]] = defaultdict(Counter)
        for hour, figures in sorted(self._hours.items()):
            periods[hour.replace(**_STARTS[period])].update(figures)
        return {
            "period": period,
            "periods": [{"start": start, **_figures(sums)} for start, sums in periods.items()],
            "total": _figures(sum(periods.values(), Counter())),
            "calls_with_unpriced_fees": self._calls_with_unpriced_fees,
            "imported": {name: self._imported[name] for name in _IMPORTED_FIGURES},
        }

    @property
    def overruns(self) -> JsonRow:
        return {**self._overrun_totals, **self._overruns.facts}

    def _period(self) -> str:
        """The shortest that keeps the periods few enough to read."""
        if not self._hours:
            return "day"
        first, last = min(self._hours), max(self._hours)
        spans = ((p, period_number(last, p) - period_number(first, p)) for p in _STARTS)
        return next((period for period, span in spans if span < _MOST_PERIODS), "year")


def _figures(sums: Counter[str]) -> JsonRow:
    cost = None if sums["unpriced_calls"] else sum(sums[part] for part in SPEND_PARTS)
    return {name: sums[name] for name in _FIGURES} | {"cost_micros": cost}
