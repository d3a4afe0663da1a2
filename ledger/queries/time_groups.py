"""Group times by the calendar of a zone.

SQLite knows no zones. So SQL adds up short slices of UTC time, each of which lies within one local
hour, and Python puts the slices together. Both stores thus give the same answer.
"""

from datetime import UTC, datetime, tzinfo
from typing import Literal

TIME_GROUPINGS = ("hour", "day", "week", "month")
Slice = Literal["day", "hour", "quarter_hour", "minute"]
_CHARS = {"day": 10, "hour": 13, "minute": 16}


def slice_sql(time: str, length: Slice) -> str:
    """SQL for the start of the slice that a time is in, as text that `read_slice` takes."""
    text = f"CAST({time} AS TEXT)"  # both stores write it in UTC
    if length != "quarter_hour":
        return f"substr({text}, 1, {_CHARS[length]})"
    minute = f"substr({text}, 15, 2)"
    earlier = " ".join(f"WHEN {minute} < '{at + 15}' THEN '{at:02}'" for at in (0, 15, 30))
    return f"substr({text}, 1, 14) || CASE {earlier} ELSE '45' END"


def read_slice(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def in_zone(at: datetime, zone: tzinfo) -> datetime:
    try:
        return at.astimezone(zone)
    except OverflowError:  # an imported time in year 1 or 9999
        return at


def period_name(at: datetime, grouping: str) -> str:
    """The hour, day, week or month of a local time, as --since reads it."""
    if grouping == "hour":  # with its offset, as an hour comes twice when summer time ends
        return at.replace(minute=0).isoformat(timespec="minutes").replace("+00:00", "Z")
    if grouping == "week":
        year, week, _ = at.isocalendar()
        return f"{year:04}-W{week:02}"
    return at.date().isoformat()[: 7 if grouping == "month" else None]
