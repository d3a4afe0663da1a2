"""The audit of what reaches beyond one run: its bindings, its echoes, and the meters themselves."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, NoReturn, Protocol

from projections import events as ev
from projections.full_dump import dump_in_full
from projections.run_state import RunState
from projections.shared import events as shared
from projections.shared.budget_periods import with_for_key
from projections.shared.definitions import DEFINITIONS_STREAM, Definitions, lineage
from projections.shared.echoes import echoes
from projections.shared.meter import Meter
from projections.shared.periods import could_be
from projections.shared.settings import Budget
from projections.shared.state import NO_SHARED_STATE, SharedState, involved
from projections.state import InconsistentLog

Mismatch = tuple[Literal["wrong_binding", "wrong_echo"], Any, Any]


class UnreadableStream(InconsistentLog):
    """Another stream is damaged, or does not reach the version that was named."""


class Streams(Protocol):
    """The rest of the log. Each method raises `UnreadableStream` if it cannot be read that far."""

    def event(self, stream: str, version: int) -> ev.Event: ...
    def meter(self, stream: str, version: int) -> Meter: ...
    def run(self, run_id: str, version: int) -> RunState: ...
    def definitions(self, version: int) -> Definitions: ...


class NoStreams:
    """The rest of a log that holds one run and nothing else."""

    def event(self, stream: str, version: int) -> NoReturn:
        raise UnreadableStream(f"{stream} is not at hand")

    def meter(self, stream: str, version: int) -> Meter:
        self.event(stream, version)

    def run(self, run_id: str, version: int) -> RunState:
        self.event(run_id, version)

    def definitions(self, version: int) -> Definitions:
        return self.event(DEFINITIONS_STREAM, version) if version else Definitions()


def shared_state_of(started: ev.RunStarted, event: ev.Event, streams: Streams) -> SharedState:
    """The other streams, as `event` says that it saw them."""
    needed = involved(started, event)
    if not needed and not event.saw:
        return NO_SHARED_STATE
    if set(needed) != event.saw.keys():
        raise UnreadableStream(f"it saw {sorted(event.saw)}, and had to see {sorted(needed)}")
    return SharedState(
        {s: streams.meter(s, event.saw[s]) for s in needed if s not in started.ancestors},
        {s: streams.run(s, event.saw[s]) for s in needed if s in started.ancestors},
    )


def check_binding(started: ev.RunStarted, streams: Streams) -> Iterator[Mismatch]:
    """Check that a run is bound by all that it saw defined, and by its parent's ancestors."""
    is_alone = not (started.ancestors or started.definitions or started.budgets)
    if is_alone and started.breaker is None and started.breaker_stream is None:
        return  # it saw nothing defined, and nothing binds it
    parent = streams.run(started.ancestors[0], 1).started if started.ancestors else None
    higher = lineage(parent, streams.event)[1:] if parent and started.rules >= 2 else []
    seen = 0 if started.outside_budgets else started.definitions
    replayed = streams.definitions(seen).bind(started, parent, *higher)
    replayed["budgets"] = _with_recorded_spans(replayed["budgets"], started.budgets, started.at)
    replayed["ancestors"] = (*started.ancestors[:1], *(parent.ancestors if parent else ()))
    if names := {name for name, value in replayed.items() if getattr(started, name) != value}:
        yield (
            "wrong_binding",
            _shown(started, names),
            _shown(started.model_copy(update=replayed), names),
        )


def check_new_binding(
    started: ev.RunStarted, event: ev.BudgetsBound, streams: Streams
) -> Iterator[Mismatch]:
    """Check that a live run took on just the budgets that were defined, and no older ones."""
    if event.definitions < started.definitions or started.outside_budgets:
        yield (
            "wrong_binding",
            {"definitions": event.definitions},
            {"definitions": started.definitions},
        )
    runs = lineage(started, streams.event)
    definitions = streams.definitions(event.definitions)
    budgets = _with_recorded_spans(definitions.budgets_of(runs, event.at), event.budgets, event.at)
    due = {"budgets": budgets, **definitions.breaker_fields()}
    if names := {name for name, value in due.items() if getattr(event, name) != value}:
        yield "wrong_binding", _shown(event, names), _shown(event.model_copy(update=due), names)


def _with_recorded_spans(
    due: Mapping[str, Budget], recorded: Mapping[str, Budget], at: datetime
) -> dict[str, Budget]:
    """Take the writer's word for when a period began, as far as time-zone data can differ."""
    budgets = dict(due)
    for stream, budget in due.items():
        span = recorded[stream].for_key.span if stream in recorded else None
        if span and budget.period and could_be(span, budget.period, budget.timezone, at):
            budgets[stream] = with_for_key(budget, span=span)
    return budgets


def check_echoes(
    run_id: str, state: RunState, event: ev.Event, shared_state: SharedState, streams: Streams
) -> Iterator[Mismatch]:
    """Check that the other streams hold what `event` had to write there."""
    versions = dict(event.saw)
    for stream, expected in echoes(run_id, state, event, shared_state):
        versions[stream] += 1
        place = {"stream": stream, "version": versions[stream]}
        yield from _compare(place, streams.event(stream, versions[stream]), expected)


def check_source(
    stream: str, version: int, echo: shared.MeterEvent | ev.ChildEvent, streams: Streams
) -> Iterator[Mismatch]:
    """Check that a run or an operator wrote this echo.

    This finds the echo's place. What stands in that place is compared by the audit of its run.
    """
    by_hand = isinstance(echo, shared.BreakerOpened) and echo.trip is None
    by_hand |= isinstance(echo, shared.BreakerClosed) and echo.cause == "operator"
    if by_hand and echo.run_id is None:
        return
    run_id, run_version = echo.run_id or "", echo.run_version or 0
    source = streams.event(run_id, run_version)
    place = version - source.saw.get(stream, version)
    if place == 1 and isinstance(source, ev.ModelDispatched | ev.ModelOutcome):
        return  # these echo into every stream that they saw
    if place < 1 or place > _echoed_streams(run_id, run_version, streams).count(stream):
        yield "wrong_echo", echo.type, f"event {run_version} of run {run_id} did not write it"


def check_totals(meter: Meter, event: shared.MeterEvent) -> Iterator[Mismatch]:
    """Derive an event's tally and checkpoint again, since readers take them on trust."""
    window = event.at - event.checkpoint.cutoff if event.checkpoint else timedelta()
    yield from _compare({}, event, meter.stamped(event, window))


def _echoed_streams(run_id: str, version: int, streams: Streams) -> list[str]:
    state, event = streams.run(run_id, max(1, version - 1)), streams.event(run_id, version)
    shared_state = shared_state_of(state.started, event, streams)
    return [stream for stream, _ in echoes(run_id, state, event, shared_state)]


def _compare(place: dict[str, Any], stored: ev.Event, expected: ev.Event) -> Iterator[Mismatch]:
    if stored.type != expected.type:
        yield "wrong_echo", {**place, "type": stored.type}, {**place, "type": expected.type}
    elif names := {
        name for name, value in vars(expected).items() if getattr(stored, name) != value
    }:
        yield "wrong_echo", place | _shown(stored, names), place | _shown(expected, names)


def _shown(event: ev.Event, names: set[str]) -> dict[str, Any]:
    shown = event.model_dump(mode="json", include=names)
    if isinstance(event, shared.MeterEvent) and "total" in names:
        shown["total"] = dump_in_full(event.total)
    return shown
