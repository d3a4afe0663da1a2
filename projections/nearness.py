"""How near each limit came to firing, read from the same gauges that decide a run."""

from collections.abc import Iterable
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from projections import events as ev
from projections.gauge import Gauge
from projections.gauge_reader import GaugeReader
from projections.halts import Unit
from projections.limits import Limits
from projections.requests import ApprovalCheck
from projections.rules import gauges
from projections.shared.audit import NoStreams, Streams
from projections.state import moves_the_clock
from projections.values import saturate

_RUN_TIMES = ("max_active_time", "max_elapsed_time")
_PLACES = {name: place for place, name in enumerate(Limits.model_fields)}


class Nearness(NamedTuple):
    limit: str
    scope: str
    unit: Unit
    value: int | None  # None is off
    peak: int | None  # settled + held + requested; None for the cost of unpriced calls
    version: int  # the event at which the peak was first reached
    per: str | None = None
    window_ms: int | None = None
    calendar: str | None = None


def nearness(
    events: Iterable[ev.Event], streams: Streams | None = None, now: datetime | None = None
) -> list[Nearness]:
    """Each limit's peak over all of a run's decisions and its end, in the order of `Limits`.

    A shared limit is read as this run saw it. A run that waits for a person is read at `now`.
    """
    peaks: dict[tuple[str, str], Nearness] = {}

    def read(readings: Iterable[Gauge], version: int) -> None:
        for gauge in readings:
            is_own = gauge.scope == "run" and gauge.limit in Limits.model_fields
            if gauge.value is None and not is_own:
                continue  # a retry setting, or a limit of others, that is not there
            level = saturate(gauge.settled + gauge.held + (gauge.requested or 0))
            key = gauge.limit, gauge.scope
            is_new = key not in peaks or (gauge.window_ms and gauge.value != peaks[key].value)
            if is_new or level > (peaks[key].peak or 0):
                near = Nearness(*key, gauge.unit, gauge.value, level, version, gauge.per)
                peaks[key] = near._replace(window_ms=gauge.window_ms, calendar=gauge.calendar)
            else:  # an amendment may have changed it
                peaks[key] = peaks[key]._replace(value=gauge.value)

    rest, before_halt = iter(events), dict(peaks)
    started = next(rest)
    reader = GaugeReader(started, streams or NoStreams())
    state = reader.state
    for version, event in enumerate(chain([started], rest), start=1):
        readings = reader.take(version, event)
        if isinstance(event, ev.HaltEvent):
            before_halt = dict(peaks)
        elif isinstance(event, ev.RunReopened) and state.amendments[-1].halt:
            peaks.clear()  # what the halt refused was never used
            peaks.update(before_halt)
        if isinstance(event, ev.ChildEvent):
            readings += reader.at_rest(state.now)
        elif isinstance(event, ev.ModelOutcome | ev.ToolSettlement) and event.saw:
            readings += reader.at_rest(event.at, after=event)
        if not moves_the_clock(event):  # the run did not last until an operator tidied it up
            readings = [gauge for gauge in readings if gauge.limit not in _RUN_TIMES]
        read(readings, version)
    is_waiting = state.status == "waiting"
    at = now if now and is_waiting else state.now
    read(reader.at_rest(at), state.version)  # the last outcomes come after the last decision
    if is_waiting:
        read(gauges(state, ApprovalCheck(), at), state.version)

    if state.has_unpriced_family_calls:
        peaks["max_cost", "run"] = peaks["max_cost", "run"]._replace(peak=None)
    return sorted(peaks.values(), key=lambda near: in_order_of_limits(near.limit))


def in_order_of_limits(limit: str) -> int:
    return _PLACES.get(limit, len(_PLACES))
