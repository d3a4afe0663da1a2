"""The pieces that many results share. A result is a `TypedDict` with the keys of its JSON."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, NotRequired, TypeVar

from typing_extensions import ReadOnly, TypedDict

from ledger.log.content import ContentReader, Form
from projections.durations import MILLISECOND

Row = TypeVar("Row", bound=Mapping[str, object])


class ShownContent(TypedDict):
    """A recorded value, and the form in which it was kept."""

    value: Any
    form: Form | Literal["unreadable"]
    checked: NotRequired[Literal[False]]  # the log has nothing to compare it with
    fault: NotRequired[Literal["altered", "removed"]]  # why it is unreadable


class SpendParts(TypedDict):
    """Any result that splits its cost by how sure it is."""

    reported_micros: ReadOnly[int]
    estimated_micros: ReadOnly[int]
    held_micros: ReadOnly[int]


class Spend(TypedDict):
    """What some model calls cost, split by how sure that is."""

    cost_micros: int | None  # None if any call has no price
    reported_micros: int
    estimated_micros: int
    held_micros: int


UNREADABLE: ShownContent = {"value": None, "form": "unreadable"}


def shown_content(reader: ContentReader, digest: str, *, is_user_id: bool = False) -> ShownContent:
    """Read recorded content for display."""
    try:
        content = reader.read_user_id(digest) if is_user_id else reader.read(digest)
    except (ValueError, LookupError, TypeError, StopIteration, RecursionError):
        # Content is no part of the proof, so a bad row must not hide the run.
        return UNREADABLE
    if content.form == "altered" or content.form == "removed":
        return {**UNREADABLE, "fault": content.form}
    shown: ShownContent = {"value": content.value, "form": content.form}
    if content.form not in ("missing", "withheld") and not reader.check(digest)[1]:
        shown["checked"] = False
    return shown


def typed_row(kind: Callable[..., Row], cells: Sequence[object]) -> Row:
    """An SQL row as the `TypedDict` whose keys are its columns, in their order."""
    return kind(**dict(zip(kind.__annotations__, cells, strict=True)))


def ms_between(start: datetime, end: datetime) -> int:
    return max(0, (end - start) // MILLISECOND)


SPEND_PARTS: tuple[Literal["reported_micros", "estimated_micros", "held_micros"], ...] = (
    "reported_micros",
    "estimated_micros",
    "held_micros",
)


def halves(*expressions: str) -> str:
    """SQL that sums each expression without overflow, in two columns that `joined` reads."""
    return ", ".join(f"SUM(({one}) >> 32), SUM(({one}) & {2**32 - 1})" for one in expressions)


def joined(sums: Sequence[int | Decimal | None]) -> list[int]:
    """The totals that `halves` asked for. SUM skips nulls, so the caller must count them too."""
    pairs = zip(sums[::2], sums[1::2], strict=True)
    return [(int(high or 0) << 32) + int(low or 0) for high, low in pairs]


def sum_if_known(values: Iterable[int | None]) -> int | None:
    """The total, which is unknown if any of the values is."""
    total = 0
    for value in values:
        if value is None:
            return None
        total += value
    return total


def spend_of(reported: int, estimated: int, held: int, *, is_priced: bool) -> Spend:
    return {
        "cost_micros": reported + estimated + held if is_priced else None,
        "reported_micros": reported,
        "estimated_micros": estimated,
        "held_micros": held,
    }


def total_spend(rows: Sequence[Spend]) -> Spend:
    parts = (sum(row[part] for row in rows) for part in SPEND_PARTS)
    return spend_of(*parts, is_priced=all(row["cost_micros"] is not None for row in rows))


def known_micros(figures: SpendParts) -> int:
    """The spend that has a price, which is a floor where some has none."""
    return sum(figures[part] for part in SPEND_PARTS)
