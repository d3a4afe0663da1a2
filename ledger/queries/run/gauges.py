"""Each limit's gauge at one event of a run, read from the fold that decided it."""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, TypedDict

from ledger.queries.run.history import History
from projections import events as ev
from projections.figures import total_if_known
from projections.gauge_reader import GaugeReader
from projections.nearness import has_unpriced_calls, in_order_of_limits
from projections.rules import Gauge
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
    """A gauge that the event's decision met is as it met it. The rest are as the event left them."""
    entries = [entry for entry in history.entries if entry.version <= version]
    reader = GaugeReader(history.state.started, history.streams)
    settlements = (v for v, e in entries if isinstance(e, ev.ModelOutcome | ev.ToolSettlement))
    last_settlement, (last, picked) = max(settlements, default=None), entries[-1]
    readings: dict[tuple[str, str], GaugeReading] = {}

    def read(gauges: list[Gauge], number: int, *, is_decision: bool) -> None:
        # A sub-run can be on two meters of one budget. The fuller one is read last, and stays.
        for gauge in sorted(gauges, key=lambda each: (each.fires, each.settled + each.held)):
            is_own = not gauge.scope.startswith(_SHARED_SCOPES)
            if is_own and number < last:
                continue
            total = total_if_known([gauge.settled, gauge.held, gauge.requested])
            if is_own and gauge.limit == "max_cost" and has_unpriced_calls(reader.state):
                total = None
            refuses = is_decision and number == last and gauge.fires
            readings[gauge.limit, gauge.scope] = GaugeReading(gauge, number, total, refuses)

    for number, event in entries:
        met: list[Gauge] = []
        with suppress(InconsistentLog):  # it is among the audit's findings
            met = reader.take(number, event)
        if not moves_the_clock(event):  # the run did not last until an operator tidied it up
            met = [gauge for gauge in met if gauge.unit != "ms"]
        if number in (last_settlement, last):
            read(list(reader.at_rest(reader.state.now, after=event)), number, is_decision=False)
        read(met, number, is_decision=True)
    ordered = sorted(readings.values(), key=lambda each: in_order_of_limits(each.gauge.limit))
    return {"version": last, "at": picked.at, "type": picked.type, "readings": ordered}
