"""How a run climbed toward each of its limits, read from the gauges that decided it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ledger.queries.run.history import History
from projections import events as ev
from projections.audit import request_behind
from projections.halts import Unit
from projections.nearness import at_rest, seeing_its_echo
from projections.requests import ApprovalCheck, StartRequest
from projections.rules import Gauge, gauges
from projections.shared.audit import UnreadableStream, shared_state_of
from projections.shared.state import NO_SHARED_STATE, SharedState
from projections.state import apply, fold

_HELD_UNITS = ("micros", "tokens")
_WAIT_LIMITS = ("max_retries", "max_retry_after", "deadline")  # of one call, so nothing climbs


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


def climbs(history: History) -> list[UsageSeries]:
    """One for each limit that the run had. A shared limit is read as this run saw it."""
    found: dict[tuple[str, str], UsageSeries] = {}
    for version, gauge in _readings(history):
        if gauge.value is None or gauge.limit in _WAIT_LIMITS:
            continue
        fresh = UsageSeries(gauge.limit, gauge.scope, gauge.unit, gauge.value, [])
        levels = found.setdefault((gauge.limit, gauge.scope), fresh).levels
        if not levels or levels[-1][1:] != (gauge.settled, gauge.held):
            levels.append(Level(version, gauge.settled, gauge.held))
    return list(found.values())


def _readings(history: History) -> Iterator[tuple[int, Gauge]]:
    state = fold([history.state.started])

    def shared_state(event: ev.Event) -> SharedState:
        with suppress(UnreadableStream):  # the audit reports it
            return shared_state_of(state.started, event, history.streams)
        return NO_SHARED_STATE

    stop = history.stop and history.stop.version
    for version, event in history.entries:
        request = StartRequest() if version == 1 else request_behind(event)
        if isinstance(event, ev.ApprovalDecided) and event.expiry is not None:
            request = ApprovalCheck()
        is_refused = version == stop or (version == 1 and stop == 2 and _refuses_start(history))
        if request is not None:
            for gauge in _readable(gauges(state, request, event.at, shared_state(event))):
                yield version, gauge if is_refused else _admitted(gauge)
        if version > 1:
            state.version = version - 1
            apply(state, event)
        others = NO_SHARED_STATE
        if isinstance(event, ev.ModelOutcome) and event.saw:
            others = shared_state(seeing_its_echo(event))
        yield from ((version, gauge) for gauge in _readable(at_rest(state, state.now, others)))


def _readable(readings: Iterable[Gauge]) -> Iterator[Gauge]:
    """A meter fetches its earlier events as it is read, and one of them may be damaged."""
    with suppress(UnreadableStream):
        yield from readings


def _refuses_start(history: History) -> bool:
    return history.state.halt is not None and isinstance(history.state.halt.request, StartRequest)


def _admitted(gauge: Gauge) -> Gauge:
    if gauge.unit in _HELD_UNITS:
        return gauge._replace(held=gauge.held + (gauge.requested or 0))
    if gauge.unit == "ms":
        return gauge  # what a retry asks for has not passed yet
    return gauge._replace(settled=gauge.settled + (gauge.requested or 0))
