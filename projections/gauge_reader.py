"""Read a recorded run's gauges again: at each decision, and between decisions."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime

from projections import events as ev
from projections.gauge import Gauge
from projections.recorded_requests import request_behind
from projections.requests import ApprovalCheck, ModelRequest, StartRequest, StepRequest, ToolRequest
from projections.rules import gauges
from projections.shared.audit import Streams, UnreadableStream, shared_state_of
from projections.shared.state import NO_SHARED_STATE, SharedState
from projections.state import apply, fold


class GaugeReader:
    """A shared limit is read as this run saw it, and left out where its stream is damaged."""

    def __init__(self, started: ev.Event, streams: Streams) -> None:
        self.state, self._streams = fold([started]), streams

    def take(self, version: int, event: ev.Event) -> list[Gauge]:
        """Fold the next event, from version 1 on. Return the gauges that its decision met."""
        request = StartRequest() if version == 1 else request_behind(event)
        if isinstance(event, ev.ApprovalDecided) and event.expiry is not None:
            request = ApprovalCheck()
        met: list[Gauge] = []
        if request is not None:
            met += _readable(gauges(self.state, request, event.at, self._seen_by(event)))
        self.pass_over(version, event)
        return met

    def pass_over(self, version: int, event: ev.Event) -> None:
        """Fold the next event, and read nothing."""
        if version > 1:
            self.state.version = version - 1
            apply(self.state, event)

    def at_rest(self, at: datetime, after: ev.Event | None = None) -> Iterator[Gauge]:
        """Every gauge with nothing requested. Shared ones are known only `after` an outcome."""
        shared_state = NO_SHARED_STATE
        if isinstance(after, ev.ModelOutcome | ev.ToolSettlement) and after.saw:
            # A charge reaches the other streams only with the outcome's own echo, one event later.
            echoed = {stream: version + 1 for stream, version in after.saw.items()}
            shared_state = self._seen_by(after.model_copy(update={"saw": echoed}))
        any_call = ModelRequest(model="", input_tokens=0, input_method="given")
        for request in StepRequest(), any_call, ToolRequest(names=tuple(self.state.limits.tools)):
            for gauge in _readable(gauges(self.state, request, at, shared_state)):
                yield gauge._replace(requested=0)

    def _seen_by(self, event: ev.Event) -> SharedState:
        with suppress(UnreadableStream):  # the audit reports it
            return shared_state_of(self.state.started, event, self._streams)
        return NO_SHARED_STATE


def _readable(readings: Iterable[Gauge]) -> Iterator[Gauge]:
    """A meter fetches its earlier events as it is read, and one of them may be damaged."""
    with suppress(UnreadableStream):
        yield from readings
