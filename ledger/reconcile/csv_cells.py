"""Read numbers and dates as spreadsheets write them. What could mean two things is refused."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal[".", ","]

_DECORATION = re.compile(r"US\$|USD|[$\s'\u2019]", re.IGNORECASE)
_NUMBERS: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(
        r"[-+]?(?=\.?\d)(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d{1,4})?"
    ),
    ",": re.compile(r"[-+]?(?=,?\d)(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d{1,4})?"),
}
_YEAR_LAST = re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)(?!\d),?(.*)")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(.*)")
_WITH_MONTH_NAMES = [
    form.replace("%b", month)
    for form in ("%b %d %Y", "%d %b %Y", "%d %b %y", "%a %b %d %Y", "%A %b %d %Y", "%A %d %b %Y")
    for month in ("%b", "%B")
]


def decimal_mark_of(cells: Iterable[str]) -> DecimalMark | None:
    """The mark that these cells prove, if those that can be read in only one way agree."""
    readings = (_readings(cell) for cell in cells)
    proven = {mark for each in readings if len(each) == 1 for mark in each}
    return proven.pop() if len(proven) == 1 else None


def read_dollars(cell: str, mark: DecimalMark | None) -> Decimal:
    readings = _readings(cell)
    values = {value for each, value in readings.items() if mark in (None, each)}
    if len(values) > 1:
        raise ValueError(f"{cell!r} can be read in two ways; give --decimal point or comma")
    if not values:
        example = "1234,50" if mark == "," else "1234.50"
        raise ValueError(f"{cell!r:.40} is no amount in US dollars; write it like {example}")
    return values.pop()


def read_count(cell: str, mark: DecimalMark | None) -> Decimal:
    whole = {each: n for each, n in _readings(cell).items() if n >= 0 and n == int(n)}
    if not whole:
        raise ValueError(f"{cell!r:.40} is no count of tokens; write a whole number, like 1200")
    if mark is not None and mark in whole:
        return whole[mark]
    if len(set(whole.values())) > 1:
        raise ValueError(f"{cell!r} can be read in two ways; give --decimal point or comma")
    return max(whole.values())


def _readings(cell: str) -> dict[DecimalMark, Decimal]:
    cell = unicodedata.normalize("NFKC", cell)
    text = re.sub(r"^\((.*)\)$", r"-\1", _DECORATION.sub("", cell).replace("\u2212", "-"))
    readings = {}
    for mark, pattern in _NUMBERS.items():
        if len(text) < 100 and pattern.fullmatch(text):
            number = Decimal(text.replace("," if mark == "." else ".", "").replace(",", "."))
            if abs(number) < 10**15:
                readings[mark] = number
    return readings


def date_order_of(cells: Iterable[str]) -> DateOrder | None:
    """The order that these cells prove, by a day past the twelfth."""
    proven: set[DateOrder] = set()
    for parts in filter(None, map(_YEAR_LAST.fullmatch, cells)):
        if max(int(parts[1]), int(parts[2])) > 12:
            proven.add("dmy" if int(parts[1]) > 12 else "mdy")
    return proven.pop() if len(proven) == 1 else None


def read_time(cell: str, order: DateOrder | None) -> datetime:
    """A date or a time, in UTC unless it names an offset."""
    if re.fullmatch(r"\d{10}(\.0*)?|\d{13}", cell):
        return datetime.fromtimestamp(int(cell[:10]), UTC)
    if re.fullmatch(r"\d{5}([.,]\d+)?", cell):  # whose first day depends on the spreadsheet
        raise ValueError(f"{cell!r:.40} is a spreadsheet's day number; format the column as dates")
    text = cell
    if parts := _YEAR_FIRST.fullmatch(cell):
        text = f"{parts[1]}-{parts[2]:0>2}-{parts[3]:0>2}{_clock(parts[4])}"
    elif parts := _YEAR_LAST.fullmatch(cell):
        if order is None and int(parts[1]) != int(parts[2]):
            raise ValueError(f"{cell!r:.40} can be read in two ways; give --date-order dmy or mdy")
        day, month = (parts[1], parts[2]) if order == "dmy" else (parts[2], parts[1])
        text = f"{('20' + parts[3])[-4:]}-{month:0>2}-{day:0>2}{_clock(parts[4])}"
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        if 2000 <= moment.year < 3000:
            return moment.replace(tzinfo=moment.tzinfo or UTC)
    words = " ".join(re.sub(r"[-,./]|(?<=\d)(st|nd|rd|th)\b", " ", cell).split())
    for form in _WITH_MONTH_NAMES:
        with suppress(ValueError):
            moment = datetime.strptime(words, form).replace(tzinfo=UTC)
            if 2000 <= moment.year < 3000:
                return moment
    raise ValueError(f"{cell!r:.40} is no date; write it like 2026-11-02")


def _clock(text: str) -> str:
    """What follows a date, as ISO 8601 writes it."""
    text = text.upper().removesuffix("UTC").rstrip()
    if not (parts := re.fullmatch(r"[T ] *(\d\d?)(:[\d:.]+)\s?([AP]M)? ?(.*)", text)):
        return text
    hour = int(parts[1]) % 12 + 12 * (parts[3] == "PM") if parts[3] else int(parts[1])
    return f"T{hour:02}{parts[2]}{parts[4]}"
