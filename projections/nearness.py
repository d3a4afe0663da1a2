"""How near each limit came to firing, read from the same gauges that decide a run."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from projections import events as ev
from projections.audit import request_behind
from projections.halts import Unit
from projections.limits import Limits
from projections.requests import ApprovalCheck, ModelRequest, StartRequest, StepRequest, ToolRequest
from projections.rules import Gauge, gauges
from projections.shared.audit import NoStreams, Streams, UnreadableStream, shared_state_of
from projections.shared.state import NO_SHARED_STATE, SharedState
from projections.state import RunState, apply, fold
from projections.values import saturate


class Nearness(NamedTuple):
    limit: str
    scope: str
    unit: Unit
    value: int | None  # None is off
    peak: int | None  # settled + held + requested; None for the cost of unpriced calls
    version: int  # the event at which the peak was first reached
    per: str | None = None
    window_ms: int | None = None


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
            if key not in peaks or level > (peaks[key].peak or 0):
                window = gauge.per, gauge.window_ms
                peaks[key] = Nearness(*key, gauge.unit, gauge.value, level, version, *window)

    def shared_state(event: ev.Event) -> SharedState:
        with suppress(UnreadableStream):  # the audit reports it
            return shared_state_of(state.started, event, streams or NoStreams())
        return NO_SHARED_STATE

    rest = iter(events)
    state = fold([next(rest)])
    read(gauges(state, StartRequest(), state.now, shared_state(state.started)), 1)
    for event in rest:
        if (request := request_behind(event)) is not None:
            read(gauges(state, request, event.at, shared_state(event)), state.version + 1)
        apply(state, event)
        if isinstance(event, ev.ChildEvent):
            read(at_rest(state, state.now), state.version)
        elif isinstance(event, ev.ModelOutcome) and event.saw:
            read(at_rest(state, event.at, shared_state(seeing_its_echo(event))), state.version)
    is_waiting = state.status == "waiting"
    at = now if now and is_waiting else state.now
    read(at_rest(state, at), state.version)
    if is_waiting:
        read(gauges(state, ApprovalCheck(), at), state.version)

    below = state.descendants
    if any(part.unpriced_calls for part in (state.settled, state.held, below.settled, below.held)):
        peaks["max_cost", "run"] = peaks["max_cost", "run"]._replace(peak=None)
    places = {name: place for place, name in enumerate(Limits.model_fields)}
    return sorted(peaks.values(), key=lambda near: places.get(near.limit, len(places)))


def seeing_its_echo(outcome: ev.Event) -> ev.Event:
    """A charge reaches the other streams only with the outcome's own echo, one event later."""
    echoed = {stream: version + 1 for stream, version in outcome.saw.items()}
    return outcome.model_copy(update={"saw": echoed})


def at_rest(
    state: RunState, at: datetime, shared_state: SharedState = NO_SHARED_STATE
) -> Iterator[Gauge]:
    """Every gauge with nothing requested. The last outcomes come after the last decision."""
    any_call = ModelRequest(model="", input_tokens=0, input_method="given")
    for request in StepRequest(), any_call, ToolRequest(names=tuple(state.limits.tools)):
        for gauge in gauges(state, request, at, shared_state):
            yield gauge._replace(requested=0)
