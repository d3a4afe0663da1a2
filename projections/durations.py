"""Read and write lengths of time. Limits count whole milliseconds."""

import re
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from math import ceil

MILLISECOND = timedelta(milliseconds=1)
LONGEST = timedelta(days=36_500)

_UNIT_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1_000, "ms": 1}
_TEXT = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s?(ms|s|m|h|d|)\s*")


def parse_duration(given: object) -> timedelta:
    """Take a timedelta, seconds or text such as "15m", and round it up to a millisecond."""
    if isinstance(given, timedelta):
        length_ms = Fraction(given // timedelta(microseconds=1), 1_000)
    elif isinstance(given, int | float | Decimal) and not isinstance(given, bool):
        seconds = Decimal(str(given))
        in_range = seconds.is_finite() and 0 <= seconds < 10**20
        length_ms = _to_ms(f"{seconds:.9f}" if in_range else "", given)
        if seconds and not length_ms:
            length_ms = Fraction(1)  # never rounded to zero, which means "off"
    else:
        length_ms = _to_ms(given if isinstance(given, str) else "", given)
    if not 0 <= length_ms <= LONGEST // MILLISECOND:
        raise ValueError(f"{given!r} is out of range; give a duration from 0 to {LONGEST.days}d")
    return ceil(length_ms) * MILLISECOND


def _to_ms(text: str, given: object) -> Fraction:
    match = _TEXT.fullmatch(text)
    if match is None:
        raise ValueError(
            f"{given!r} is not a duration; give a timedelta, seconds (0 or more), "
            'or text such as "90s", "15m", "2h" or "7d"'
        )
    return Fraction(match[1]) * _UNIT_MS[match[2] or "s"]


def format_duration(length_ms: int) -> str:
    """Write a length exactly, in the largest unit that divides it, as `parse_duration` reads it."""
    if length_ms % 1_000 or not length_ms:
        return f"{length_ms // 1_000}.{length_ms % 1_000:03}".rstrip("0").rstrip(".") + "s"
    unit = next(unit for unit, unit_ms in _UNIT_MS.items() if length_ms % unit_ms == 0)
    return f"{length_ms // _UNIT_MS[unit]}{unit}"
