"""What commands print: plain values, under the keys of their JSON."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, TypedDict

from ledger.log.content import ContentReader, Form
from projections.durations import MILLISECOND

JsonRow = dict[str, Any]


class ShownContent(TypedDict):
    """A recorded value, and the form in which it was kept."""

    value: Any
    form: Form | Literal["unreadable"]


UNREADABLE: ShownContent = {"value": None, "form": "unreadable"}


def shown_content(reader: ContentReader, digest: str) -> ShownContent:
    """Read recorded content for display."""
    try:
        content = reader.read(digest)
    except (ValueError, LookupError, TypeError, StopIteration, RecursionError):
        # Content is no part of the proof, so a bad row must not hide the run.
        return UNREADABLE
    return {"value": content.value, "form": content.form}


def ms_between(start: datetime, end: datetime) -> int:
    return max(0, (end - start) // MILLISECOND)


SPEND_PARTS = ("reported_micros", "estimated_micros", "held_micros")


def halves(*expressions: str) -> str:
    """Two result columns for each expression, which `joined` puts together again."""
    return ", ".join(f"SUM(({one}) >> 32), SUM(({one}) & {2**32 - 1})" for one in expressions)


def joined(sums: Sequence[int | Decimal | None]) -> list[int]:
    """SUM skips nulls, so the caller must count them too."""
    pairs = zip(sums[::2], sums[1::2], strict=True)
    return [(int(high or 0) << 32) + int(low or 0) for high, low in pairs]


def added(rows: Iterable[dict[str, Any]], fields: Sequence[str]) -> dict[str, Any]:
    """Each field's total, which is unknown if it is unknown in any row."""
    totals: dict[str, Any] = dict.fromkeys(fields, 0)
    for row in rows:
        for field, total in totals.items():
            totals[field] = None if None in (total, row[field]) else total + row[field]
    return totals


def known_micros(figures: Mapping[str, Any]) -> int:
    """The spend that has a price, which is a floor where some has none."""
    return sum(figures[part] for part in SPEND_PARTS)
