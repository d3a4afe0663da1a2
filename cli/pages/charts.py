"""The geometry of the charts, in SVG user units. The templates draw it."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import count
from math import ceil
from typing import TypedDict

from cli.pages.money import cents
from cli.pages.phrases import period_name
from cli.views.formats import dollars
from ledger.queries.rows import SpendParts, known_micros
from ledger.report.spend import Period, period_number
from ledger.report.usage_series import Level, UsageSeries
from projections.halts import Halt

_SPEND_LEFT, _SPEND_WIDTH, _SPEND_BASE, _SPEND_HEIGHT = 72, 640, 160, 148
_WIDEST_BAR, _LABEL_WIDTH = 44, 104
_USAGE_WIDTH, _USAGE_BASE, _USAGE_HEIGHT = 320, 82, 76


Box = dict[str, float]  # the attributes of a <rect>


class DatedSpend(SpendParts):
    start: datetime


class Bar(TypedDict):
    box: Box
    basis: str
    start: datetime
    title: str


class SpendChart(TypedDict):
    bars: list[Bar]
    labels: list[tuple[int, str]]
    ticks: list[tuple[int, str]]


class UsageChart(TypedDict):
    settled: str
    with_holds: str
    limit_y: float
    fired: Halt | None
    refused: Box | None


def spend_chart(periods: Sequence[DatedSpend], period: Period) -> SpendChart:
    """Stacked bars on a true time axis, so a period with no calls is a gap."""
    step = _round_step(max(map(known_micros, periods)) / 4)
    steps = max(1, ceil(max(map(known_micros, periods)) / step))
    scale = _SPEND_HEIGHT / (step * steps)
    first, last = (period_number(periods[end]["start"], period) for end in (0, -1))
    slot = _SPEND_WIDTH / (last - first + 1)
    width = max(1, min(slot * 0.75, _WIDEST_BAR))
    bars: list[Bar] = []
    labels, free_from = [], 0.0
    for each in periods:
        middle = _SPEND_LEFT + slot * (period_number(each["start"], period) - first + 0.5)
        name, top = period_name(each["start"], period), float(_SPEND_BASE)
        parts = {
            "reported": each["reported_micros"],
            "estimated": each["estimated_micros"],
            "held": each["held_micros"],
        }
        for basis, micros in parts.items():
            if not micros:
                continue
            height = micros * scale
            top -= height
            box = {"x": middle - width / 2, "y": top, "width": width, "height": height}
            title = f"{name}: {cents(micros)} {basis}"
            bars.append(Bar(box=_rounded(box), basis=basis, start=each["start"], title=title))
        if free_from <= middle <= _SPEND_LEFT + _SPEND_WIDTH - _LABEL_WIDTH / 3:
            labels.append((round(middle), name))
            free_from = middle + _LABEL_WIDTH
    ticks = [(round(_SPEND_BASE - n * step * scale), dollars(n * step)) for n in range(steps + 1)]
    return {"bars": bars, "labels": labels, "ticks": ticks}


def usage_chart(
    series: UsageSeries, last_version: int, halt: Halt | None, stop: int | None
) -> UsageChart:
    """Levels as steps over the run's events. `halt` is what stopped the run, at event `stop`."""
    fired = halt if halt and (halt.limit, halt.scope) == (series.limit, series.scope) else None
    asked = fired.settled + fired.held + (fired.requested or 0) if fired else 0
    scale = _USAGE_HEIGHT / max(series.value, series.peak, asked, 1)

    def x(version: int) -> int:
        return round(_USAGE_WIDTH * (version - 1) / max(last_version, 1))

    def y(amount: int) -> float:
        return round(_USAGE_BASE - amount * scale, 1)

    def area(amount: Callable[[Level], int]) -> str:
        # Levels that share a column are drawn as their highest, and then the last.
        columns: dict[int, tuple[int, int]] = {}
        for level in series.levels:
            highest, _ = columns.get(x(level.version), (0, 0))
            columns[x(level.version)] = max(highest, amount(level)), amount(level)
        steps = "".join(f"H{at}V{y(most)}h0.5V{y(last)}" for at, (most, last) in columns.items())
        return f"M0 {_USAGE_BASE}{steps}H{_USAGE_WIDTH}V{_USAGE_BASE}Z"

    refused = None
    if fired and fired.requested and stop:
        box = {"x": min(x(stop), _USAGE_WIDTH - 8), "y": y(asked), "width": 8}
        refused = _rounded(box | {"height": max(1, fired.requested * scale)})
    return {
        "settled": area(lambda level: level.settled),
        "with_holds": area(lambda level: level.settled + level.held),
        "limit_y": y(series.value),
        "fired": fired,
        "refused": refused,
    }


def _round_step(least: float) -> int:
    steps: Iterator[int] = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return next(step for step in steps if step >= least)


def _rounded(box: Box) -> Box:
    return {name: round(value, 2) for name, value in box.items()}
