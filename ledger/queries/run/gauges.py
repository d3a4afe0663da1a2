"""Each limit's gauge at one event of a run, read from the fold that decided it."""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, TypedDict

from ledger.queries.run.history import History
from projections.figures import total_if_known
from projections.gauge import Gauge
from projections.gauge_reader import GaugeReader
from projections.nearness import in_order_of_limits
from projections.requests import ApprovalCheck
from projections.rules import gauges
from projections.state import InconsistentLog, moves_the_clock

_SHARED_SCOPES = ("budget:", "ancestor:")


class GaugeReading(NamedTuple):
    gauge: Gauge
    version: int  # an earlier event's, for a shared limit that the run has not looked at since
    total: int | None  # settled + held + requested; None where a part is unknown
    refuses: bool  # the event's request, or would if it were enforced


class GaugesAt(TypedDict):
    version: int
    at: datetime
    type: str
    readings: list[GaugeReading]  # also of limits that are off


def gauges_at(history: History, version: int) -> GaugesAt:
    """Gauges are as the event's decision met them, or else as the event left them."""
    entries = [entry for entry in history.entries if entry.version <= version]
    reader = GaugeReader(history.state.started, history.streams)
    last, picked = entries[-1]
    # Only the latest event of each type that looked at a shared limit can still say how it stands.
    to_read = {last, *{e.type: v for v, e in entries if getattr(e, "saw", None)}.values()}
    readings: dict[tuple[str, str], GaugeReading] = {}

    def read(found: list[Gauge], number: int, *, is_decision: bool) -> None:
        # A sub-run can be on two meters of one budget. The fuller one is read last, and stays.
        for gauge in sorted(found, key=lambda each: (each.fires, each.settled + each.held)):
            is_own = not gauge.scope.startswith(_SHARED_SCOPES)
            if is_own and number < last:
                continue
            total = total_if_known([gauge.settled, gauge.held, gauge.requested])
            if is_own and gauge.limit == "max_cost" and reader.state.has_unpriced_family_calls:
                total = None
            refuses = is_decision and number == last and gauge.fires
            readings[gauge.limit, gauge.scope] = GaugeReading(gauge, number, total, refuses)

    for number, event in entries:
        met: list[Gauge] = []
        with suppress(InconsistentLog):  # it is among the audit's findings
            if number not in to_read:
                reader.pass_over(number, event)
                continue
            met = reader.take(number, event)
        if not moves_the_clock(event):  # the run did not last until an operator tidied it up
            met = [gauge for gauge in met if gauge.unit != "ms"]
        state = reader.state
        at_rest = list(reader.at_rest(state.now, after=event))
        if state.status == "waiting":
            at_rest += gauges(state, ApprovalCheck(), state.now)
        read(at_rest, number, is_decision=False)
        read(met, number, is_decision=True)
    ordered = sorted(readings.values(), key=_place)
    return {"version": last, "at": picked.at, "type": picked.type, "readings": ordered}


def _place(reading: GaugeReading) -> tuple[bool, bool, int]:
    """What refuses comes first, and what is shared last."""
    is_shared = reading.gauge.scope.startswith(_SHARED_SCOPES)
    return not reading.refuses, is_shared, in_order_of_limits(reading.gauge.limit)
