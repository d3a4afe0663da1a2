"""Judge each day and model of a bill against what was booked."""

from datetime import date
from decimal import Decimal
from typing import Literal, NamedTuple, Self, TypedDict

from projections.money import EXACT, format_dollars, parse_dollars, to_micros
from projections.reconciliation.bill import Unit
from projections.reconciliation.rows import Matched, Sides

Result = Literal[
    "agrees", "explained", "unpriced", "billed_more", "booked_more", "only_billed", "only_booked"
]
DIFFERENCES = ("billed_more", "booked_more", "only_billed", "only_booked")


class Tolerance(NamedTuple):
    """The gap that still agrees. Dollars cannot judge tokens, so `percent` always has a value."""

    percent: Decimal = Decimal(1)
    micros: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        number = parse_dollars(text.strip().removesuffix("%"))
        return cls(percent=number) if "%" in text else cls(micros=to_micros(number))

    def __str__(self) -> str:
        return f"{self.percent:f}%" if self.micros is None else format_dollars(self.micros)

    def allowed_gap(self, billed: int, unit: Unit) -> int:
        if unit == "micros" and self.micros is not None:
            return self.micros
        return int(EXACT.multiply(abs(billed), self.percent)) // 100


class Figures(TypedDict):
    """A gap is billed less booked. A unit that the bill lacks is None."""

    billed_micros: int | None
    booked_micros: int | None
    gap_micros: int | None
    explained_micros: int | None
    billed_tokens: int | None
    booked_tokens: int | None
    gap_tokens: int | None
    explained_tokens: int | None


class ComparedRow(Figures):
    day: date
    model: str | None  # None where the bill does not tell models apart
    calls: int
    unpriced_calls: int
    result: Result


class Comparison(NamedTuple):
    rows: list[ComparedRow]
    total: Figures
    total_differs: bool  # though no row does


def compare(matched: Matched, tolerance: Tolerance) -> Comparison:
    rows: list[ComparedRow] = []
    kept: dict[Unit, list[Sides]] = {"micros": [], "tokens": []}
    for (day, name), units in sorted(matched.rows.items()):
        if not any(each.billed or each.booked or each.unpriced_calls for each in units.values()):
            continue
        for unit, sides in units.items():
            kept[unit].append(sides)
        cost, tokens = units.get("micros"), units.get("tokens")
        spellings = matched.billed_names.get(name, set())
        rows.append(
            {
                "day": day,
                "model": min(spellings) if len(spellings) == 1 else name or None,
                **_figures([cost] if cost else [], [tokens] if tokens else []),
                "calls": max(each.calls for each in units.values()),
                "unpriced_calls": cost.unpriced_calls if cost else 0,
                "result": _row_result(cost, tokens, tolerance),
            }
        )
    # A tolerance in dollars holds for the sum too, or many small gaps would pass.
    priced = [each for each in kept["micros"] if not each.unpriced_calls]
    total_differs = (
        tolerance.micros is not None
        and not any(row["result"] in DIFFERENCES for row in rows)
        and abs(sum(each.unexplained for each in priced))
        > tolerance.micros + sum(each.rounding + each.calls for each in priced)
    )
    return Comparison(rows, _figures(kept["micros"], kept["tokens"]), total_differs)


def _row_result(cost: Sides | None, tokens: Sides | None, tolerance: Tolerance) -> Result:
    """Cost decides. Tokens do where it is missing, unpriced, or rounded too far to tell."""
    by_tokens = _result(tokens, "tokens", tolerance, 0) if tokens else "agrees"
    if cost is None:
        return by_tokens
    by_cost = _result(cost, "micros", tolerance, cost.rounding)
    if cost.unpriced_calls and by_cost not in ("booked_more", "only_booked"):
        return by_tokens if by_tokens in DIFFERENCES else "unpriced"
    is_too_rounded = cost.rounding > tolerance.allowed_gap(cost.billed, "micros")
    if is_too_rounded and by_cost not in DIFFERENCES and by_tokens in DIFFERENCES:
        return by_tokens
    return by_cost


def _result(sides: Sides, unit: Unit, tolerance: Tolerance, rounding: int) -> Result:
    allowed = tolerance.allowed_gap(sides.billed, unit) + rounding
    # Each call's cost was rounded up to a micro-dollar.
    lowest = -allowed - (sides.calls if unit == "micros" else 0)
    if lowest <= sides.billed - sides.booked <= allowed:
        return "agrees"
    if lowest <= sides.unexplained <= allowed:
        return "explained"
    if sides.unexplained > 0:
        return "billed_more" if sides.calls else "only_billed"
    if not sides.calls:
        return "only_billed"  # a credit
    return "booked_more" if sides.billed else "only_booked"


def _figures(costs: list[Sides], tokens: list[Sides]) -> Figures:
    cost, count = _sums(costs), _sums(tokens)
    return {
        "billed_micros": cost[0],
        "booked_micros": cost[1],
        "gap_micros": cost[2],
        "explained_micros": cost[3],
        "billed_tokens": count[0],
        "booked_tokens": count[1],
        "gap_tokens": count[2],
        "explained_tokens": count[3],
    }


def _sums(rows: list[Sides]) -> tuple[int | None, ...]:
    if not rows:
        return (None,) * 4
    billed, booked = sum(row.billed for row in rows), sum(row.booked for row in rows)
    return billed, booked, billed - booked, sum(row.explained for row in rows)
