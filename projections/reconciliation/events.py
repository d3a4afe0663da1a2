"""The event that records a comparison with a provider's bill."""

from collections.abc import Iterator
from typing import Literal

from pydantic import AwareDatetime, NonNegativeInt

from projections.actor import Actor
from projections.events import Event
from projections.state import InconsistentLog

RECONCILIATIONS_STREAM = "admin:reconciliations"

Verdict = Literal["agrees", "differs", "incomplete", "nothing_checked"]


class Reconciled(Event):
    """Somebody compared the ledger with a bill. A total is None if the bill lacks that unit."""

    type = "bill.reconciled"
    by: str  # as they named themselves
    actor: Actor | None = None
    note: str | None = None
    files: tuple[str, ...]  # the SHA-256 of each
    periods: tuple[tuple[AwareDatetime, AwareDatetime], ...]  # each end is exclusive
    models: tuple[str, ...]  # of the calls that were compared, as they were asked for
    run_filters: tuple[str, ...] = ()  # only their names, since a value can be a user's id
    tolerance: str
    billed_micros: int | None = None
    booked_micros: int | None = None
    explained_micros: int | None = None
    billed_tokens: int | None = None
    booked_tokens: int | None = None
    rows: NonNegativeInt
    differences: NonNegativeInt = 0
    unpriced_rows: NonNegativeInt = 0
    lacks_pages: bool = False
    verdict: Verdict


RECONCILIATION_EVENT_TYPES: dict[str, type[Event]] = {Reconciled.type: Reconciled}


def verdict_of(rows: int, differences: int, unpriced_rows: int, lacks_pages: bool) -> Verdict:
    if differences:
        return "differs"
    if not rows:
        return "nothing_checked"
    return "incomplete" if unpriced_rows or lacks_pages else "agrees"


def check_reconciled(
    version: int, event: Event
) -> Iterator[tuple[Literal["wrong_numbers"], object, object]]:
    """Audit an event of the stream. The bill is not in the log, so its counts are trusted."""
    if not isinstance(event, Reconciled):
        raise InconsistentLog(f"{event.type} has no place in {RECONCILIATIONS_STREAM}")
    due = verdict_of(event.rows, event.differences, event.unpriced_rows, event.lacks_pages)
    if event.verdict != due:
        yield "wrong_numbers", {"verdict": event.verdict}, {"verdict": due}
