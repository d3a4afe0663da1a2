"""How much of each limit a run had used at each event, read from the gauges that decided it."""

from collections.abc import Iterator
from typing import NamedTuple

from ledger.queries.run.history import History
from projections.events import HaltEvent
from projections.gauge import Gauge
from projections.gauge_reader import GaugeReader
from projections.halts import Unit
from projections.requests import StartRequest

_HELD_UNITS = ("micros", "tokens")
_WAIT_LIMITS = ("max_retries", "max_retry_after", "deadline")  # of one call, so nothing adds up


class Level(NamedTuple):
    version: int
    settled: int
    held: int


class UsageSeries(NamedTuple):
    limit: str
    scope: str
    unit: Unit
    value: int
    levels: list[Level]  # each holds until the next

    @property
    def peak(self) -> int:
        return max(level.settled + level.held for level in self.levels)


def usage_series(history: History) -> list[UsageSeries]:
    """One for each limit that the run had. A shared limit is read as this run saw it."""
    found: dict[tuple[str, str], UsageSeries] = {}
    for version, gauge in _readings(history):
        key = gauge.limit, gauge.scope
        if gauge.value is None or gauge.limit in _WAIT_LIMITS:
            continue
        fresh = UsageSeries(gauge.limit, gauge.scope, gauge.unit, gauge.value, [])
        levels = found.setdefault(key, fresh).levels
        found[key] = fresh._replace(levels=levels)  # drawn against its latest value
        if not levels or levels[-1][1:] != (gauge.settled, gauge.held):
            levels.append(Level(version, gauge.settled, gauge.held))
    return list(found.values())


def _readings(history: History) -> Iterator[tuple[int, Gauge]]:
    reader = GaugeReader(history.state.started, history.streams)
    stop = history.stop.version if history.stop else None
    for version, event in history.entries:
        is_refused = version == stop or (version == 1 and stop == 2 and _refuses_start(history))
        is_refused |= isinstance(event, HaltEvent)  # also one that it has gone on from
        for gauge in reader.take(version, event):
            yield version, gauge if is_refused else _admitted(gauge)
        for gauge in reader.at_rest(reader.state.now, after=event):
            yield version, gauge


def _refuses_start(history: History) -> bool:
    return history.state.halt is not None and isinstance(history.state.halt.request, StartRequest)


def _admitted(gauge: Gauge) -> Gauge:
    if gauge.unit in _HELD_UNITS:
        return gauge._replace(held=gauge.held + (gauge.requested or 0))
    if gauge.unit == "ms":
        return gauge  # what a retry asks for has not passed yet
    return gauge._replace(settled=gauge.settled + (gauge.requested or 0))
