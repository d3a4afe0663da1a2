"""Read a date, a period or an age as people write it, or refuse it."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from difflib import get_close_matches
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from dateutil.relativedelta import relativedelta

from projections.durations import parse_duration

_DAY, _WEEK = relativedelta(days=1), relativedelta(weeks=1)
_MONTH, _QUARTER, _YEAR = (relativedelta(months=months) for months in (1, 3, 12))
_LENGTHS = {"day": _DAY, "week": _WEEK, "month": _MONTH, "quarter": _QUARTER, "year": _YEAR}
_FIRST_YEAR, _LAST_YEAR = 1900, 2999  # of a bare number, which may be meant as something else

_A_DAY = r"\d{4}-\d\d-\d\d|\d{8}|\d{4}-?W\d\d-?\d"
_TIMESTAMP = re.compile(rf"({_A_DAY})[T _](\d[\d:.,]*) ?(Z|UTC|[+-][\d:]+)?")
_WITH_OFFSET = re.compile(r"(.+?) ?(Z|UTC|\+\d\d(?::?\d\d)?|(?<=-\d\d-\d\d)-\d\d:\d\d| -\d\d:\d\d)")
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(\d\d?)(?::?([0-5]\d))?")
_AGE = re.compile(r"([\d.]+) ?([a-z]+)(?: ago)?")
_EXACT_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), ("s", 1)),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), ("m", 1)),
    **dict.fromkeys(("h", "hour", "hours"), ("h", 1)),
    **dict.fromkeys(("d", "day", "days"), ("d", 1)),
    **dict.fromkeys(("w", "week", "weeks"), ("d", 7)),
    "ms": ("ms", 1),
}
_CALENDAR_UNITS = {
    **dict.fromkeys(("mo", "month", "months"), _MONTH),
    **dict.fromkeys(("y", "year", "years"), _YEAR),
}
_FORMS = (
    "give an age such as 2h, 7d or 3mo, a date such as 2026-11-02 or yesterday, a period such as "
    "2026-W45, 2026-11, 2026-Q4 or 2026, or a timestamp such as 2026-11-02T09:30+01:00"
)


class Period(NamedTuple):
    """A stretch of time, in UTC. An age or a timestamp ends where it starts."""

    start: datetime
    end: datetime  # exclusive


def read_period(text: str, zone: tzinfo, now: datetime) -> Period:
    """What `text` names, in `zone` unless it has an offset. A ValueError says what to write."""
    words = " ".join(text.split())
    if re.match(r"\d\d?[/.-]\d\d?[/.-]\d\d", words):
        raise ValueError(
            f"{text!r} could have the day or the month first; write YYYY-MM-DD, such as 2026-11-02"
        )
    try:
        if (at := _age(words, now.astimezone(zone)) or _timestamp(words.upper(), zone)) is not None:
            return Period(at, at)
        return _calendar_period(words.upper(), zone, now)
    except _UnclearClockTime:
        raise
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is no time; {_FORMS}") from None


def read_zone(name: str) -> tzinfo:
    """The zone of a name such as Europe/Berlin, or of an offset such as +02:00."""
    try:
        zone = read_offset(name.upper()) or ZoneInfo(name)
    except (ValueError, KeyError, OSError, AttributeError):
        names = {each.lower(): each for each in sorted(available_timezones())}
        names |= {each.rpartition("/")[2]: full for each, full in names.items()}
        near = get_close_matches(str(name).lower(), names, 1, 0.85)
        example = names[near[0]] if near else "Europe/Berlin"
        raise ValueError(
            f"{name!r} is no time zone; give a name such as {example}, or an offset such as +02:00"
        ) from None
    if (zone.utcoffset(None) or timedelta()) % timedelta(minutes=15):
        raise ValueError(f"no zone has the offset {name}; give whole quarter hours")
    return zone


def read_offset(text: str) -> tzinfo | None:
    """The zone that `Z`, `UTC`, `+02:00` or `UTC+2` names, or None for any other text."""
    if text in ("Z", "UTC"):
        return UTC
    if (match := _OFFSET.fullmatch(text)) is None:
        return None
    length = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return timezone(-length if match[1] == "-" else length)


class _UnclearClockTime(ValueError):
    """The clocks showed this time twice, or never."""


def _age(words: str, now: datetime) -> datetime | None:
    if words.lower() == "now":
        return now.astimezone(UTC)
    match = _AGE.fullmatch(words)
    if match and match[2] in _CALENDAR_UNITS:
        return (now - _CALENDAR_UNITS[match[2]] * int(match[1])).astimezone(UTC)
    if match and match[2] in _EXACT_UNITS:
        unit, times = _EXACT_UNITS[match[2]]
        return now.astimezone(UTC) - parse_duration(match[1] + unit) * times
    return None


def _timestamp(words: str, zone: tzinfo) -> datetime | None:
    if (match := _TIMESTAMP.fullmatch(words)) is None:
        return None
    day, clock, offset = match.groups("")
    if re.match(r"\d\d(:?\d\d)?[.,]", clock):  # Python would take 09.30 as 0.3 s after nine
        raise ValueError(clock)
    clock = re.sub(r"^\d:", r"0\g<0>", clock)
    at = datetime.fromisoformat(f"{day}T{clock}{offset.replace('UTC', 'Z')}")
    if at.tzinfo is None:
        at = at.replace(tzinfo=zone)
        if at.utcoffset() != at.replace(fold=1).utcoffset():
            raise _UnclearClockTime(
                f"the clocks changed around {words} in {zone}, so they showed it twice or never; "
                f"add the offset, such as {at.isoformat()}"
            )
    return at.astimezone(UTC)


def _calendar_period(words: str, zone: tzinfo, now: datetime) -> Period:
    if match := _WITH_OFFSET.fullmatch(words):
        words, zone = match[1], read_offset(match[2].strip()) or zone
    first, length = _first_day_and_length(words, now.astimezone(zone).date())
    start = datetime.combine(first, time(), zone)
    try:
        end = (start + length).astimezone(UTC)
    except (ValueError, OverflowError):  # 9999-12-31, which scripts give for "no end"
        end = datetime.max.replace(tzinfo=UTC)
    return Period(start.astimezone(UTC), end)


def _first_day_and_length(words: str, today: date) -> tuple[date, relativedelta]:
    words = {"TODAY": "THIS DAY", "YESTERDAY": "LAST DAY"}.get(words, words)
    if match := re.fullmatch(r"(THIS|LAST)[ -](DAY|WEEK|MONTH|QUARTER|YEAR)", words):
        unit = match[2].lower()
        first = {
            "day": today,
            "week": today - timedelta(days=today.weekday()),
            "month": today.replace(day=1),
            "quarter": date(today.year, (today.month - 1) // 3 * 3 + 1, 1),
            "year": date(today.year, 1, 1),
        }[unit]
        return first - _LENGTHS[unit] if match[1] == "LAST" else first, _LENGTHS[unit]
    if re.fullmatch(_A_DAY, words):
        return date.fromisoformat(words), _DAY
    if re.fullmatch(r"\d{4}-?W\d\d", words):
        return date.fromisoformat(words), _WEEK
    if match := re.fullmatch(r"(\d{4})-(\d\d)", words):
        return date(int(match[1]), int(match[2]), 1), _MONTH
    if match := re.fullmatch(r"(\d{4})[ -]?Q([1-4])", words):
        return date(int(match[1]), int(match[2]) * 3 - 2, 1), _QUARTER
    if re.fullmatch(r"\d{4}", words) and _FIRST_YEAR <= int(words) <= _LAST_YEAR:
        return date(int(words), 1, 1), _YEAR
    raise ValueError(words)
