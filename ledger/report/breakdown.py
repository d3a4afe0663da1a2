"""Spend split by one thing, such as the route, in memory that does not grow with its values."""

from collections import Counter
from typing import TypedDict

from ledger.queries.rows import SPEND_PARTS
from ledger.report.capped_list import Listing

_MOST_VALUES = 1_000


class SpendTotal(TypedDict):
    calls: int
    reported_micros: int
    estimated_micros: int
    held_micros: int
    unpriced_calls: int
    cost_micros: int | None


class Share(SpendTotal):
    value: str | None  # None for runs with no such route or tag


class Shares(Listing[Share]):
    others: SpendTotal | None  # what the rows leave of the total
    has_uncounted_values: bool


class Breakdown:
    def __init__(self, most_rows: int | None) -> None:
        self._most_rows = most_rows
        self._most_values = most_rows and max(most_rows, _MOST_VALUES)
        self._values: dict[str, Counter[str]] = {}
        self._uncounted = Counter[str]()

    def add(self, value: str | None, sums: Counter[str]) -> None:
        if value is None or not sums:
            return
        if value in self._values or len(self._values) != self._most_values:
            self._values.setdefault(value, Counter()).update(sums)
        else:
            self._uncounted.update(sums)

    def shares(self, total: Counter[str]) -> Shares:
        """The dearest first. With `others`, they add up to `total`."""
        values: list[tuple[str | None, Counter[str]]] = list(self._values.items())
        if without := total - sum(self._values.values(), self._uncounted):
            values.append((None, without))
        values.sort(key=lambda each: (-_known(each[1]), -each[1]["calls"], each[0] or ""))
        kept = values[: self._most_rows]
        others = total - sum((sums for _, sums in kept), Counter[str]())
        return {
            "count": len(values),
            "rows": [{"value": value, **spend_total(sums)} for value, sums in kept],
            "others": spend_total(others) if others else None,
            "has_uncounted_values": bool(self._uncounted),
        }


def spend_total(sums: Counter[str]) -> SpendTotal:
    return {
        "calls": sums["calls"],
        "reported_micros": sums["reported_micros"],
        "estimated_micros": sums["estimated_micros"],
        "held_micros": sums["held_micros"],
        "unpriced_calls": sums["unpriced_calls"],
        "cost_micros": None if sums["unpriced_calls"] else _known(sums),
    }


def _known(sums: Counter[str]) -> int:
    return sum(sums[part] for part in SPEND_PARTS)
