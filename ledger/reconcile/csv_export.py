"""Read a CSV export that has a date, a model, and tokens or cost."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from ledger.reconcile import csv_cells
from ledger.reconcile.api_pages import model_of_line_item
from ledger.reconcile.csv_cells import DateOrder, DecimalMark
from ledger.reconcile.csv_columns import Columns, find_columns
from projections.model_names import OPENAI_CHAT, OPENAI_EMBEDDINGS, family
from projections.money import EXACT
from projections.reconciliation.bill import BilledLine, Bucket, Unit

MAX_TITLE_LINES = 50
_DAY = timedelta(days=1)
_HALF_A_CENT_MICROS = 5_000
_TOTAL = re.compile(r"(grand |sub-?)?totals?\b|sum\b|summe\b|gesamt", re.IGNORECASE)
_BLANKS = ("", "-", "\u2013", "\u2014")


class Spelling(NamedTuple):
    """How a file writes dates and numbers, where its own cells do not show it."""

    date_order: DateOrder | None = None
    decimal_mark: DecimalMark | None = None


class _Entry(NamedTuple):
    start: datetime
    end: datetime | None
    item: str | None
    amounts: dict[Unit, Decimal]


def read_csv(text: str, spelling: Spelling) -> list[Bucket]:
    delimiter, header_line, header, columns = _find_header(text)
    rows = {
        line: row
        for line, row in _rows(text, delimiter, strict=True)
        if line > header_line and row != header and not _is_total_or_note(row, columns)
    }
    last_read = max(columns.date, columns.model or 0, columns.cost or 0, *columns.tokens)
    for line, row in rows.items():
        if len(row) <= last_read or any(row[len(header) :]):
            raise ValueError(
                f"line {line} has {len(row)} cells, and the header {len(header)}; "
                f"complete the row, and quote each cell that holds {delimiter!r}"
            )
        row += [""] * (len(header) - len(row))

    def cells(*places: int | None) -> list[str]:
        return [row[place] for row in rows.values() for place in places if place is not None]

    if not any(cells(columns.cost)):
        columns = columns._replace(cost=None)
    if not any(cells(*columns.tokens)):
        columns = columns._replace(tokens=())
    figures = cells(columns.cost, *columns.tokens)
    is_plain = delimiter == "," and not any("," in cell for cell in figures)
    spelling = Spelling(
        spelling.date_order or csv_cells.date_order_of(cells(columns.date)),
        spelling.decimal_mark or ("." if is_plain else csv_cells.decimal_mark_of(figures)),
    )
    entries: list[_Entry] = []
    for line, row in rows.items():
        try:
            amounts = _amounts(row, columns, spelling.decimal_mark)
            if row[columns.date] or _item(row, columns) or not _is_sum(amounts, entries):
                entries.append(_entry(row, columns, spelling.date_order, amounts))
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
    return list(_buckets(entries)) if entries else []


def _rows(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    file = io.StringIO(text.replace("\0", ""), newline=None)  # fixed-width exports pad with NUL
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if strict and any("\n" in cell and cell.count(delimiter) > len(row) for cell in row):
                raise csv.Error("a quote is not closed")
            yield reader.line_num, [re.sub(r'^="(.*)"$', r"\1", cell.strip()) for cell in row]
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {reader.line_num}: {error}; export the file again") from None


def _find_header(text: str) -> tuple[str, int, list[str], Columns]:
    for delimiter in ",;\t|":
        for line, row in islice(_rows(text, delimiter, strict=False), MAX_TITLE_LINES):
            if columns := find_columns(row):
                return delimiter, line, row, columns
    raise ValueError(
        f"it is not JSON, and its first {MAX_TITLE_LINES} lines have no CSV header with a date "
        "and tokens or cost; name the columns date, model, tokens and cost"
    )


def _is_total_or_note(row: Sequence[str], columns: Columns) -> bool:
    filled = [cell for cell in row if cell]
    if not any(char.isdigit() for cell in filled for char in cell) or filled[0].startswith("# "):
        return True  # such as a row of units
    labels = (row[at] for at in (columns.date, columns.model) if at is not None and at < len(row))
    if any(map(_TOTAL.match, labels)):
        return True
    if columns.date < len(row) and row[columns.date][:1].isdigit():
        return False
    is_note = filled == [row[0]] and not row[0][0].isdigit()
    return is_note or _TOTAL.match(filled[0]) is not None


def _is_sum(amounts: dict[Unit, Decimal], above: Sequence[_Entry]) -> bool:
    """Whether a row without a label is the total of those above it."""
    return all(
        amount == sum(entry.amounts[unit] for entry in above)
        for unit, amount in amounts.items()
        if amount
    )


def _item(row: Sequence[str], columns: Columns) -> str | None:
    if columns.model is None:
        return None
    if row[columns.model].strip("-"):
        return model_of_line_item(row[columns.model])
    return None if columns.cost_type is None else row[columns.cost_type] or None


def _amounts(row: Sequence[str], columns: Columns, mark: DecimalMark | None) -> dict[Unit, Decimal]:
    amounts: dict[Unit, Decimal] = {}
    if columns.currency is not None and row[columns.currency].lower() not in ("", "usd", "$"):
        raise ValueError(f"its cost is in {row[columns.currency]:.20}; convert it to US dollars")
    if columns.tokens:
        counts = (row[place] for place in columns.tokens if row[place] not in _BLANKS)
        amounts["tokens"] = Decimal(sum(csv_cells.read_count(cell, mark) for cell in counts))
    if columns.cost is not None:
        cell = row[columns.cost]
        if cell in _BLANKS and amounts.get("tokens") and _item(row, columns):
            raise ValueError("it has tokens and no cost; write the cost, or 0 if it was free")
        cost = Decimal(0) if cell in _BLANKS else csv_cells.read_dollars(cell, mark)
        amounts["micros"] = EXACT.scaleb(cost, 4 if columns.is_in_cents else 6)
    return amounts


def _entry(
    row: Sequence[str], columns: Columns, order: DateOrder | None, amounts: dict[Unit, Decimal]
) -> _Entry:
    start = csv_cells.read_time(row[columns.date], order)
    end = None if columns.end is None else csv_cells.read_time(row[columns.end], order)
    if end and end - start > timedelta(hours=25):
        raise ValueError("it covers more than a day; export by day or by hour")
    return _Entry(start, end, _item(row, columns), amounts)


def _buckets(entries: Sequence[_Entry]) -> Iterator[Bucket]:
    """A bucket for each day from the first row's to the last's. A day with no row is billed 0."""
    zones = {entry.start.tzinfo for entry in entries}
    is_local_days = all(entry.start.time() == time() for entry in entries)
    if is_local_days and len(zones) > 1:
        raise ValueError("its days are in several time zones; export it in UTC")
    zone = zones.pop() if is_local_days else UTC
    days = defaultdict(list)
    for entry in entries:
        days[datetime.combine(entry.start.astimezone(zone).date(), time(), zone)].append(entry)
    first, last = min(days), max(days) + _DAY
    if last - first > 3_660 * _DAY:
        raise ValueError(
            f"its dates run from {first.date()} to {last.date()}; give ten years at most"
        )
    start, end = first, last
    if all(entry.end and entry.end > entry.start for entry in entries):
        start = min(entry.start for entry in entries)
        end = max(entry.end or last for entry in entries)
    families = {family(entry.item) for entry in entries if entry.item}
    for unit in entries[0].amounts:
        is_whole_cents = all(entry.amounts[unit] % 10_000 == 0 for entry in entries)
        rounding = _HALF_A_CENT_MICROS if unit == "micros" and is_whole_cents else 0
        embeddings = {OPENAI_EMBEDDINGS} if unit == "micros" and OPENAI_CHAT in families else set()
        for day in (first + number * _DAY for number in range((last - first).days)):
            lines = tuple(
                BilledLine(entry.item, entry.amounts[unit], entry.item or "", rounding)
                for entry in days[day]
                if entry.item or entry.amounts[unit]
            )
            covered = frozenset(families | embeddings)
            grouped_by = frozenset({"a CSV's rows"})
            yield Bucket(
                unit,
                covered,
                max(day, start),
                min(day + _DAY, end),
                lines,
                grouped_by,
                is_from_maker=False,
            )
