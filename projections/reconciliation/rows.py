"""Put each billed line and each booked call in the row of its day and model."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import NamedTuple

from projections.model_names import family, undated
from projections.money import EXACT
from projections.reconciliation.bill import Bucket, Unit

_SEARCH_FEE = re.compile(r"(web|file)[-_]search")
RowKey = tuple[date, str]  # a day and an undated model, or "" for all models


class Booked(NamedTuple):
    """The sum of some calls that fall in the same bucket."""

    at: datetime
    model: str
    served_model: str | None
    is_estimate: bool
    calls: int
    unpriced_calls: int
    micros: int
    tokens: int
    provider: str | None = None


@dataclass
class Sides:
    """Both sides of one row, in one unit."""

    exact_billed: Decimal = Decimal(0)
    rounding: int = 0
    booked: int = 0
    estimated: int = 0
    calls: int = 0
    unpriced_calls: int = 0

    @property
    def billed(self) -> int:
        return round(self.exact_billed)

    @property
    def explained(self) -> int:
        """An estimate is a call's worst case, so it explains only a bill that is lower."""
        return min(self.estimated, max(0, self.booked - self.billed))

    @property
    def unexplained(self) -> int:
        return self.billed - self.booked + self.explained


@dataclass
class Matched:
    rows: dict[RowKey, dict[Unit, Sides]] = field(default_factory=dict)
    billed_names: dict[str, set[str]] = field(default_factory=dict)  # by undated name
    models: set[str] = field(default_factory=set)  # of the calls that are in a row
    left_out: Counter[str] = field(default_factory=Counter)  # calls in the period, by model

    def sides(self, key: RowKey, unit: Unit) -> Sides:
        return self.rows.setdefault(key, {}).setdefault(unit, Sides())


def match(buckets: Sequence[Bucket], booked: Sequence[Booked], only: Iterable[str] = ()) -> Matched:
    """Match a bill whose buckets do not overlap. `only` keeps some models, on both sides."""
    matched, wanted = Matched(), set(map(undated, only))
    names = _row_names(buckets, booked)
    wanted |= {name for (asked, _), name in names.items() if undated(asked) in wanted}
    series: dict[tuple[Unit, frozenset[str]], list[Bucket]] = defaultdict(list)
    for bucket in sorted(buckets, key=lambda bucket: bucket.start):
        series[bucket.unit, bucket.families].append(bucket)
    lumped = {
        (bucket.unit, bucket.families, bucket.start.date())
        for bucket in buckets
        if any(line.item is None and line.amount for line in bucket.lines)
    }

    def key(bucket: Bucket, name: str) -> RowKey:
        day = bucket.start.date()
        return day, "" if (bucket.unit, bucket.families, day) in lumped else name

    billed_in: dict[tuple[Unit, frozenset[str]], set[str]] = defaultdict(set)
    for bucket in buckets:
        for line in bucket.lines:
            name = undated(line.item or "")
            if line.item:
                matched.billed_names.setdefault(name, set()).add(line.item)
                billed_in[bucket.unit, bucket.families].add(name)
            if not (wanted and name) or name in wanted:
                sides = matched.sides(key(bucket, name), bucket.unit)
                sides.exact_billed = EXACT.add(sides.exact_billed, line.amount)
                sides.rounding += line.rounding

    for calls in booked:
        name = names[calls.model, calls.served_model]
        if wanted and name not in wanted:
            continue
        around = [found for each in series.values() if (found := _bucket_at(each, calls.at))]
        on_bill = {each.unit: each for each in around if _covers(each, name)}
        on_bill |= {
            each.unit: each for each in around if name in billed_in[each.unit, each.families]
        }
        if wanted and not on_bill:  # the caller says that this model is on the bill
            on_bill = {each.unit: each for each in around}
        for unit, bucket in on_bill.items():
            _book(matched.sides(key(bucket, name), unit), calls, unit)
        if on_bill:
            matched.models.add(calls.model)
        elif around:
            matched.left_out[calls.model] += calls.calls
    _share_search_fees(matched)
    return matched


def _row_names(
    buckets: Sequence[Bucket], booked: Sequence[Booked]
) -> dict[tuple[str, str | None], str]:
    """The row for each pair of a requested and a served model. Providers bill the served one."""
    billed = {undated(line.item) for bucket in buckets for line in bucket.lines if line.item}
    served_as = defaultdict(set)
    for calls in booked:
        if calls.served_model:
            served_as[calls.model].add(undated(calls.served_model))
    names = {}
    for asked, served in {(calls.model, calls.served_model) for calls in booked}:
        # A call with no reply was most likely served as the others of its name were.
        known = {undated(served)} if served else served_as[asked]
        choices = [*known, undated(asked)] if len(known) == 1 else [undated(asked)]
        names[asked, served] = next((name for name in choices if name in billed), choices[0])
    return names


def _covers(bucket: Bucket, name: str) -> bool:
    return not bucket.families or family(name) in bucket.families


def _bucket_at(in_order: Sequence[Bucket], at: datetime) -> Bucket | None:
    place = bisect_right(in_order, at, key=lambda bucket: bucket.start)
    return in_order[place - 1] if place and at < in_order[place - 1].end else None


def _book(sides: Sides, calls: Booked, unit: Unit) -> None:
    amount = calls.micros if unit == "micros" else calls.tokens
    sides.booked += amount
    sides.estimated += amount if calls.is_estimate else 0
    sides.calls += calls.calls
    sides.unpriced_calls += calls.unpriced_calls if unit == "micros" else 0


def _share_search_fees(matched: Matched) -> None:
    """Providers bill searches apart, and we book them with their call. So move them there.

    A fee goes to that day's models that reported more than their own lines. The rest keeps its row.
    """
    days: dict[date, dict[str, Sides]] = defaultdict(dict)
    for (day, name), units in sorted(matched.rows.items()):
        if "micros" in units:
            days[day][name] = units["micros"]
    for rows in days.values():
        fees = [row for name, row in rows.items() if _SEARCH_FEE.search(name) and not row.calls]
        for fee in fees:
            for row in rows.values():
                surplus = row.booked - row.estimated - row.billed
                if row.calls and surplus > row.calls:  # more than our rounding
                    share = max(0, min(fee.billed, surplus))
                    row.exact_billed = EXACT.add(row.exact_billed, share)
                    fee.exact_billed = EXACT.subtract(fee.exact_billed, share)
