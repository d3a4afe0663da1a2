"""Calendar days, weeks and months in a time zone. Only this module reads time-zone data."""

from datetime import UTC, datetime, time, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import AwareDatetime

from projections.values import Value

Period = Literal["day", "week", "month"]

# No period is longer, whatever its zone's clocks do.
LONGEST = {"day": timedelta(days=2), "week": timedelta(days=8), "month": timedelta(days=32)}
# How far two editions of the time-zone data may disagree about a midnight.
_EDITIONS_DIFFER_BY = timedelta(hours=1)


class Span(Value):
    """One period, from its first instant up to that of the next."""

    starts: AwareDatetime
    ends: AwareDatetime

    def holds(self, at: datetime) -> bool:
        return self.starts <= at < self.ends


def known_zone(name: str | None) -> str | None:
    try:
        if name is None or (name != "localtime" and ZoneInfo(name)):
            return name
    except (KeyError, ValueError, OSError):
        pass
    raise ValueError(f'{name!r} is no time zone; give a name such as "Europe/Berlin" or "UTC"')


def span_at(period: Period, timezone: str | None, at: datetime) -> Span:
    """The period that holds `at`. A week begins on Monday."""
    zone = ZoneInfo(timezone) if timezone else UTC
    first = at.astimezone(zone).date()
    if period == "month":
        first = first.replace(day=1)
        following = (first + timedelta(days=31)).replace(day=1)
    elif period == "week":
        first -= timedelta(days=first.weekday())
        following = first + timedelta(days=7)
    else:
        following = first + timedelta(days=1)
    starts, ends = (datetime.combine(d, time(), zone).astimezone(UTC) for d in (first, following))
    if at >= ends:  # the clocks were put back over midnight
        return span_at(period, timezone, at + timedelta(hours=2))
    return Span(starts=starts, ends=ends)


def could_be(span: Span, period: Period, timezone: str | None, at: datetime) -> bool:
    """Whether a writer, with its own edition of the time-zone data, may have found this span."""
    if not span.holds(at) or span.ends - span.starts > LONGEST[period]:
        return False
    ours = span_at(period, timezone, span.starts + (span.ends - span.starts) / 2)
    return max(abs(span.starts - ours.starts), abs(span.ends - ours.ends)) <= _EDITIONS_DIFFER_BY
