"""Who corrected what in a run, and why."""

from collections.abc import Iterable
from datetime import datetime
from typing import TypedDict

from projections import events as ev
from projections.actor import Actor
from projections.calls import Entry
from projections.figures import total_if_known
from projections.money import Rates


class CorrectionRow(TypedDict):
    """What one use of `reprice` did to a run's own calls, or to those of its sub-runs."""

    version: int  # of its first event
    at: datetime
    by: str
    actor: Actor | None
    note: str | None
    model: str
    price: Rates
    of_sub_runs: bool
    calls: int
    was_micros: int | None
    cost_micros: int


def corrections(entries: Iterable[Entry]) -> list[CorrectionRow]:
    rows: dict[tuple[object, ...], CorrectionRow] = {}
    for version, event in entries:
        if not isinstance(event, ev.Correction):
            continue
        of_sub_runs = isinstance(event, ev.ChildRepriced)
        first: CorrectionRow = {
            "version": version,
            "at": event.at,
            "by": event.by,
            "actor": event.actor,
            "note": event.note,
            "model": event.model,
            "price": event.price,
            "of_sub_runs": of_sub_runs,
            "calls": 0,
            "was_micros": 0,
            "cost_micros": 0,
        }
        # All the events of one command have the same time.
        key = event.at, event.by, event.note, event.model, repr(event.price), of_sub_runs
        row = rows.setdefault(key, first)
        row["calls"] += 1
        row["was_micros"] = total_if_known([row["was_micros"], event.was_micros])
        row["cost_micros"] += event.cost_micros
    return list(rows.values())
