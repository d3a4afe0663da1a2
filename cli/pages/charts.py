"""The geometry of the charts, in SVG user units. The templates draw it."""

from collections.abc import Callable, Iterator
from itertools import count
from math import ceil

from cli.pages.phrases import period_name
from cli.views.formats import dollars
from ledger.queries.rows import SPEND_PARTS, JsonRow, known_micros
from ledger.report.spend import period_number
from ledger.report.usage_series import Level, UsageSeries
from projections.halts import Halt

_SPEND_LEFT, _SPEND_WIDTH, _SPEND_BASE, _SPEND_HEIGHT = 72, 640, 160, 148
_WIDEST_BAR, _LABEL_WIDTH = 44, 104
_CLIMB_WIDTH, _CLIMB_BASE, _CLIMB_HEIGHT = 320, 82, 76


def spend_chart(spend: JsonRow) -> JsonRow:
    """Stacked bars on a true time axis, so a period with no calls is a gap."""
    periods, period = spend["periods"], spend["period"]
    step = _round_step(max(map(known_micros, periods)) / 4)
    steps = max(1, ceil(max(map(known_micros, periods)) / step))
    scale = _SPEND_HEIGHT / (step * steps)
    first, last = (period_number(periods[end]["start"], period) for end in (0, -1))
    slot = _SPEND_WIDTH / (last - first + 1)
    width = max(1, min(slot * 0.75, _WIDEST_BAR))
    bars, labels, free_from = [], [], 0.0
    for each in periods:
        middle = _SPEND_LEFT + slot * (period_number(each["start"], period) - first + 0.5)
        name, top = period_name(each["start"], period), float(_SPEND_BASE)
        for part in filter(each.get, SPEND_PARTS):
            height, basis = each[part] * scale, part.removesuffix("_micros")
            top -= height
            box = {"x": middle - width / 2, "y": top, "width": width, "height": height}
            title = f"{name}: {dollars(each[part])} {basis}"
            bars.append({"box": _rounded(box), "basis": basis, "title": title})
        if free_from <= middle <= _SPEND_LEFT + _SPEND_WIDTH - _LABEL_WIDTH / 3:
            labels.append((round(middle), name))
            free_from = middle + _LABEL_WIDTH
    ticks = [(round(_SPEND_BASE - n * step * scale), dollars(n * step)) for n in range(steps + 1)]
    return {"bars": bars, "labels": labels, "ticks": ticks}


def climb_chart(
    climb: UsageSeries, last_version: int, halt: Halt | None, stop: int | None
) -> JsonRow:
    """Levels as steps over the run's events. `halt` is what stopped the run, at event `stop`."""
    fired = halt if halt and (halt.limit, halt.scope) == (climb.limit, climb.scope) else None
    asked = fired.settled + fired.held + (fired.requested or 0) if fired else 0
    scale = _CLIMB_HEIGHT / max(climb.value, climb.peak, asked, 1)

    def x(version: int) -> int:
        return round(_CLIMB_WIDTH * (version - 1) / max(last_version, 1))

    def y(amount: int) -> float:
        return round(_CLIMB_BASE - amount * scale, 1)

    def area(amount: Callable[[Level], int]) -> str:
        # Levels that share a column are drawn as their highest, and then the last.
        columns: dict[int, tuple[int, int]] = {}
        for level in climb.levels:
            highest, _ = columns.get(x(level.version), (0, 0))
            columns[x(level.version)] = max(highest, amount(level)), amount(level)
        steps = "".join(f"H{at}V{y(most)}h0.5V{y(last)}" for at, (most, last) in columns.items())
        return f"M0 {_CLIMB_BASE}{steps}H{_CLIMB_WIDTH}V{_CLIMB_BASE}Z"

    refused = None
    if fired and fired.requested and stop:
        box = {"x": min(x(stop), _CLIMB_WIDTH - 8), "y": y(asked), "width": 8}
        refused = _rounded(box | {"height": max(1, fired.requested * scale)})
    return {
        "settled": area(lambda level: level.settled),
        "with_holds": area(lambda level: level.settled + level.held),
        "limit_y": y(climb.value),
        "fired": fired,
        "refused": refused,
    }


def _round_step(least: float) -> int:
    steps: Iterator[int] = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return next(step for step in steps if step >= least)


def _rounded(box: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 2) for name, value in box.items()}
