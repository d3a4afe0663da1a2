"""A provider's bill, in one shape whatever file it came from."""

from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Literal, NamedTuple

Unit = Literal["micros", "tokens"]


class BilledLine(NamedTuple):
    item: str | None  # a model, or something else that is billed; None for all models together
    amount: Decimal
    group: str = ""  # what tells it from the bucket's other lines, such as a project
    rounding: int = 0  # how far the export's own rounding can have moved the amount


class Bucket(NamedTuple):
    """All that was billed in one unit, for some families of models, in a day or less."""

    unit: Unit
    families: frozenset[str]  # empty for every model
    start: datetime
    end: datetime  # exclusive
    lines: tuple[BilledLine, ...] = ()
    grouped_by: frozenset[str] = frozenset()
    has_more: bool = False  # its page says that another follows
    is_from_maker: bool = True  # from OpenAI's or Anthropic's API; a CSV can be anybody's


def periods_of(buckets: Iterable[Bucket]) -> list[tuple[datetime, datetime]]:
    """The stretches of time that the buckets cover, with those that touch joined."""
    periods: list[tuple[datetime, datetime]] = []
    for start, end in sorted((bucket.start, bucket.end) for bucket in buckets):
        if periods and start <= periods[-1][1]:
            periods[-1] = periods[-1][0], max(end, periods[-1][1])
        else:
            periods.append((start, end))
    return periods
