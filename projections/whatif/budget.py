"""Put recorded runs through a budget that they did not have, in the order of their events' times.

The budget starts empty, on the gate's own meters. A refusal ends the run, or the turn of a keyed
one, and with it the runs above and below it. Their calls in flight are still charged.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple, cast

from projections import events as ev
from projections.batches import is_in_batch
from projections.halts import Halt, describe
from projections.limits import Limits
from projections.recorded_requests import refuses_the_start, request_behind
from projections.requests import ModelRequest, Request, StartRequest
from projections.rules import RULES_VERSION, decide
from projections.run_state import RunState
from projections.shared.definitions import Definitions
from projections.shared.echoes import echoes
from projections.shared.events import BudgetSet, MeterEvent
from projections.shared.meter import Meter
from projections.shared.settings import Budget
from projections.shared.state import SharedState, involved
from projections.state import apply, charge_of, fold, moves_the_clock, open_call
from projections.tool_charges import charge_tool, tool_request


class History(NamedTuple):
    """One run's record."""

    lineage: Sequence[ev.RunStarted]  # its start, and those of its ancestors
    events: Sequence[ev.Event]  # those after its start


class Refusal(NamedTuple):
    at: datetime
    run_id: str  # of the run that made the request
    key: str  # whose share of the budget was full
    halt: Halt
    detail: str


@dataclass
class TriedRun:
    """One run under the budget."""

    history: History
    state: RunState  # as recorded
    budgets: Mapping[str, Budget]  # by meter
    taken: int = 0  # how many of its events, with its start
    is_counted: bool = False
    stopped_by: Refusal | None = None  # until its next turn
    refusals: list[Refusal] = field(default_factory=list)
    lost_good_work: bool = False  # a run or turn that was stopped had completed
    has_cut_reply: bool = False
    # What each call that is no longer made had cost, by whether it is a tool and by its number.
    saved_micros: dict[tuple[bool, int], int | None] = field(default_factory=dict)


class BudgetTrial:
    """`output_cap`, if given, stands in for each run's `max_output_tokens_per_call`."""

    def __init__(
        self, budget: Budget, histories: Mapping[str, History], output_cap: int | None = None
    ) -> None:
        self._output_cap = output_cap
        self._meters: dict[str, Meter] = {}
        self._metered: dict[str, list[MeterEvent]] = {}
        self.runs: dict[str, TriedRun] = {}
        self._prefix = ""
        for run_id, history in histories.items():
            started = history.lineage[0]
            defined = Definitions().after(BudgetSet(at=started.at, budget=budget))
            self._prefix = defined.budgets[budget.name].prefix
            budgets = defined.budgets_of(history.lineage, started.at)
            self.runs[run_id] = TriedRun(history, fold([started]), budgets)

    def play(self) -> None:
        """Take every event. At one instant, the run that began first goes first."""
        order = sorted(
            (at, run_id, version)
            for run_id, run in self.runs.items()
            for version, at in enumerate(_times(run.history), start=1)
        )
        for _, run_id, version in order:
            self._advance(run_id, version)

    def _advance(self, run_id: str, version: int) -> None:
        run = self.runs[run_id]
        while run.taken < min(version, len(run.history.events) + 1):
            run.taken += 1
            if run.taken == 1:
                self._take(run_id, run, run.state.started)
                continue
            event = run.history.events[run.taken - 2]
            if isinstance(event, ev.ChildEvent) and event.run_id in self.runs:
                self._advance(event.run_id, event.run_version)  # an echo follows its cause
            self._take(run_id, run, event)
            apply(run.state, event)

    def _take(self, run_id: str, run: TriedRun, event: ev.Event) -> None:
        if isinstance(event, ev.TurnStarted):
            run.stopped_by = None
            event = event.model_copy(update={"is_first": not run.is_counted})
        if (request := _request(run, event)) is not None:
            self._decide(run_id, run, request, event.at)
        if isinstance(event, ev.RunFinished | ev.TurnEnded) and run.stopped_by:
            run.lost_good_work |= event.status == "completed" and not run.state.is_idle
        if _is_saved(run, event):
            return
        if isinstance(event, ev.RunStarted | ev.TurnStarted):
            if request is None or run.stopped_by:
                return
            run.is_counted = True
        if isinstance(event, ev.ModelCompleted) and event.usage and self._output_cap:
            choices = open_call(run.state, event.call).dispatched.request.choices or 1
            run.has_cut_reply |= event.usage.output > self._output_cap * choices
        if not isinstance(event, ev.CallRepriced | ev.LimitNotice | ev.HaltEvent):
            state = self._under_budget(run)
            for stream, echo in list(echoes(run_id, state, event, self._shared(state, event))):
                self._metered[stream].append(cast(MeterEvent, echo))
                self._meters[stream] = self._meters[stream].after(self._metered[stream][-1])

    def _decide(self, run_id: str, run: TriedRun, request: Request, at: datetime) -> None:
        if run.stopped_by:
            return
        above = [self.runs[each] for each in run.state.started.ancestors if each in self.runs]
        refusal = next((each.stopped_by for each in above if each.stopped_by), None)
        stopped = [run]
        if refusal is None and (refusal := self._refusal(run_id, run, request, at)):
            stopped += takewhile(lambda each: not each.state.is_stopped, above)
        for each in stopped if refusal else ():
            each.stopped_by = refusal
            each.refusals += filter(None, [refusal])

    def _refusal(
        self, run_id: str, run: TriedRun, request: Request, at: datetime
    ) -> Refusal | None:
        # Its meters are asked one by one, since a halt does not name the key.
        for stream, budget in run.budgets.items():
            state = self._under_budget(run, {stream: budget})
            halt = decide(state, request, at, self._shared(state, request))
            if halt is not None and halt.scope == f"budget:{budget.name}":
                key = stream.removeprefix(self._prefix)
                return Refusal(at, run_id, key, halt, describe(halt, request))
        return None

    def _under_budget(self, run: TriedRun, budgets: Mapping[str, Budget] | None = None) -> RunState:
        """The run with the budget as its only limit. Its other limits went as recorded."""
        state, own = run.state.copy(), run.state.limits
        bound = {"budgets": budgets or run.budgets, "breaker": None, "breaker_stream": None}
        state.started = state.started.model_copy(update={**bound, "rules": RULES_VERSION})
        state.limits = Limits.model_construct(
            max_output_tokens_per_call=self._output_cap or own.max_output_tokens_per_call,
            enforce=own.enforce or self._output_cap is not None,
            wrap_up_cost=own.wrap_up_cost,
        )
        return state

    def _shared(self, state: RunState, subject: Request | ev.Event) -> SharedState:
        streams = [s for s in involved(state.started, subject) if s in state.started.budgets]
        for stream in streams:
            if stream not in self._meters:
                self._meters[stream] = _meter_over(self._metered.setdefault(stream, []))
        return SharedState({stream: self._meters[stream] for stream in streams})


def _meter_over(events: list[MeterEvent]) -> Meter:
    return Meter(lambda version: events[version - 1])


def _times(history: History) -> Iterator[datetime]:
    """The run's own time at each event."""
    yield (now := history.lineage[0].at)
    for event in history.events:
        yield (now := max(now, event.at) if moves_the_clock(event) else now)


def _request(run: TriedRun, event: ev.Event) -> Request | None:
    """What the event asked for and was granted, if a budget has a say in that."""
    events, following = run.history.events, run.taken - 1
    if isinstance(event, ev.RunStarted):
        return None if events and refuses_the_start(events[0]) else StartRequest()
    if isinstance(event, ev.ToolStarted) and not event.taken_for_answer:
        batch = [event]  # which starts all or none
        for later in (events[n] for n in range(following, len(events)) if is_in_batch(event)):
            if isinstance(later, ev.ToolStarted) and is_in_batch(later):
                batch.append(later)
            elif not isinstance(later, ev.PolicyDecided):
                break
        return tool_request([t.name for t in batch], {t.name: t.price_micros for t in batch})
    request = None if isinstance(event, ev.HaltEvent) else request_behind(event)
    return request if isinstance(request, StartRequest | ModelRequest) else None


def _is_saved(run: TriedRun, event: ev.Event) -> bool:
    """Whether the event is of a call that is no longer made. If so, its cost is noted."""
    saved, state = run.saved_micros, run.state
    if isinstance(event, ev.ModelDispatched) and run.stopped_by:
        saved[False, event.call] = event.hold.cost_micros
    elif isinstance(event, ev.ToolStarted) and run.stopped_by:
        saved[True, event.call] = event.price_micros
    elif isinstance(event, ev.ModelCompleted | ev.ModelFailed) and (False, event.call) in saved:
        saved[False, event.call] = charge_of(open_call(state, event.call), event).cost_micros
    elif isinstance(event, ev.ToolSettlement) and (True, event.call) in saved:
        if charge := charge_tool(state.tool_bills.get(event.call), event):
            saved[True, event.call] = charge.cost_micros
    elif isinstance(event, ev.CallRepriced) and (event.tool, event.call) in saved:
        saved[event.tool, event.call] = event.cost_micros
    else:
        return False
    return True
