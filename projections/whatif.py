"""Decide a run again under other limits.

Up to its first refusal, the run would have gone as recorded. What comes after that is what the
limits would have saved. Each run is tried alone: its budgets, its ancestors and its sub-runs are
taken to have gone as they did.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from functools import reduce
from itertools import chain, pairwise
from typing import Literal, NamedTuple, assert_never

from projections import events as ev
from projections.amendments import amended
from projections.audit import request_behind
from projections.charges import output_cap
from projections.halts import Halt, describe
from projections.imported import ImportedRun, records_user_messages
from projections.limits import Limits
from projections.money import Rates, Usage
from projections.requests import ApprovalCheck, LinePlace, ModelRequest, ProceedRequest, Request
from projections.rules import decide, gauges
from projections.run_streaks import RunStreaks
from projections.shared.state import SharedState
from projections.state import RunState, apply, fold
from projections.streaks import Streaks
from projections.tool_charges import request_of
from projections.turns import ends_only_the_turn
from projections.values import MAX_TOTAL, saturate
from projections.whatif_lines import InferredLines

# A unit that costs one micro-dollar, so that a request can project a cost that is already known.
_AT_COST = Rates.model_construct(input=Decimal(0), output=Decimal(0), extras={"micros": Decimal(1)})
_FAILURE_LIMIT = "max_consecutive_tool_failures"
_TIME_LIMITS = {"max_active_time", "max_elapsed_time"}


class WhatIf(NamedTuple):
    """How one run would have gone under other limits, and what that would have saved."""

    verdict: Literal["same", "halts", "unknown"]
    reason: str | None  # of the new halt, or else the recorded one where it is the same
    steps_run: int
    steps_saved: int | None
    tokens_saved: int | None
    cost_saved_micros: int | None
    succeeded: bool | None  # as recorded
    detail: str | None = None
    notes: tuple[str, ...] = ()  # what a reader must know to trust the verdict


class _Divergence(NamedTuple):
    """Where the run leaves its record: at a halt, or at something that nobody can know."""

    detail: str
    halt: Halt | None = None


class Trial:
    """Decides one run again under `limits`, of which the fields `changed` were set.

    Streaks are counted by version `rules` of the rules, or else by the run's own.
    What `change` sets holds throughout, whatever an amendment gave those fields.
    Give `take` each event in order, and then call `finish`.
    """

    def __init__(
        self,
        started: ev.RunStarted,
        limits: Limits,
        changed: Collection[str],
        rules: int | None = None,
        *,
        change: Limits | None = None,
    ) -> None:
        self._change = change
        self._started, self._changed = started, changed
        if "enforce" not in changed:  # a limit that is tried is one that bites
            limits = limits.model_copy(update={"enforce": True})
        self._state = fold([started], limits)
        self._state.streaks = RunStreaks.of(started, rules)
        is_older = started.rules < 2 and self._state.streaks.counts_batches
        self._inferred = InferredLines() if is_older and not started.is_driven else None
        self._lines_are_inferred = self._was_amended = False
        self._imported = ImportedRun()
        self._since_halt: list[ev.Event] = []
        self._divergence: _Divergence | None = None
        self._halted_as_recorded = False
        self._is_past_halted_turn = False
        self._steps, self._was_repriced = 0, False
        # The tokens and cost of each call after the divergence. Those in flight at it save nothing.
        self._saved: dict[int, tuple[int | None, int | None]] = {}
        self._saved_by_tool: dict[int, int] = {}
        self._batch: dict[int, int] = {}  # the prices of the tools that were just admitted together
        self._ending: ev.RunFinished | None = None

    def take(self, event: ev.Event) -> None:
        if self._started.source is not None:
            apply(self._state, event)
            # A later event can correct any step, so nothing is decided until the last.
            self._imported.take(event)
            return
        if self._divergence is not None and isinstance(event, ev.TurnStarted):
            self._is_past_halted_turn |= ends_only_the_turn(self._started, self._divergence.halt)
        if isinstance(event, ev.RunReopened):
            self._ending = None
        if self._is_past_halted_turn and not self._bears_on_the_halted_turn(event):
            return  # a halt of one turn saves nothing of the next
        if isinstance(event, ev.StepStarted):
            self._steps += 1
        elif isinstance(event, ev.RunFinished):
            self._ending = event
        elif isinstance(event, ev.Amendment):
            self._was_amended |= bool(
                event.changes and event.changes.model_fields_set & {*self._changed}
            )
        elif isinstance(event, ev.Correction):
            self._was_repriced = True
            if isinstance(event, ev.CallRepriced) and event.tool:
                if event.call in self._saved_by_tool:
                    self._saved_by_tool[event.call] = event.cost_micros
            elif isinstance(event, ev.CallRepriced) and event.call in self._saved:
                self._saved[event.call] = self._saved[event.call][0], event.cost_micros
        if self._halted_as_recorded:
            self._wait_for_reopening(event)
        if self._divergence is None and not self._halted_as_recorded:
            marked = self._inferred.mark(event) if self._inferred else event
            self._lines_are_inferred |= marked is not event and isinstance(
                event, ev.ModelDispatched
            )
            self._follow(marked)
            self._note_batch(event)
        if self._divergence is not None:
            self._save_tool(event)
        if self._divergence is not None and isinstance(event, ev.ModelDispatched | ev.ModelOutcome):
            charge = event.hold if isinstance(event, ev.ModelDispatched) else event.charge
            if event.call > self._state.model_calls:
                self._saved[event.call] = charge.tokens, charge.cost_micros

    def _bears_on_the_halted_turn(self, event: ev.Event) -> bool:
        if isinstance(event, ev.ModelOutcome):
            return event.call in self._saved
        return isinstance(event, ev.ToolSettlement | ev.Correction | ev.RunFinished)

    def _wait_for_reopening(self, event: ev.Event) -> None:
        """A halt that still holds is lifted as it was, and the trial goes on from there."""
        if not isinstance(event, ev.RunReopened):
            self._since_halt.append(event)
            return
        for each in self._since_halt:
            apply(self._state, each)
        self._since_halt, self._halted_as_recorded = [], False

    def _note_batch(self, event: ev.Event) -> None:
        """A batch starts all or none, so refusing one of its tools saves those before it too."""
        if isinstance(event, ev.ToolStarted) and (event.observed or event.index is not None):
            self._batch[event.call] = event.price_micros
            if self._divergence is not None:
                self._saved_by_tool |= self._batch
        elif not isinstance(event, ev.PolicyDecided):
            self._batch = {}

    def _save_tool(self, event: ev.Event) -> None:
        if isinstance(event, ev.ToolStarted):
            self._saved_by_tool[event.call] = event.price_micros
        elif (
            isinstance(event, ev.ToolSettlement)
            and event.charge
            and event.call in self._saved_by_tool
        ):
            self._saved_by_tool[event.call] = event.charge.cost_micros

    def finish(self) -> WhatIf:
        if self._started.source is not None:
            return self._finish_import(self._started.source)
        if self._ending is None:
            result = self._verdict(None, None)
        else:
            result = self._verdict(self._ending.reason, self._ending.status == "completed")
        if self._was_repriced and "max_cost" in self._changed:
            result = result._replace(notes=(*result.notes, "repriced"))
        if self._was_amended:
            result = result._replace(notes=(*result.notes, "amended"))
        if self._is_past_halted_turn:
            result = result._replace(notes=(*result.notes, "later_turns"))
        if self._lines_are_inferred:
            result = result._replace(notes=(*result.notes, "inferred_lines"))
        return result

    def _verdict(self, recorded_reason: str | None, succeeded: bool | None) -> WhatIf:
        divergence, steps_run = self._divergence, self._state.steps
        if divergence is None:
            notes = ("out_of_time",) if self._ended_out_of_time() else ()
            return WhatIf("same", recorded_reason, self._steps, 0, 0, 0, succeeded, None, notes)
        if divergence.halt is None:
            return WhatIf(
                "unknown", None, steps_run, None, None, None, succeeded, divergence.detail
            )
        cause = divergence.halt.cause
        return WhatIf(
            "halts",
            divergence.halt.reason,
            steps_run,
            self._steps - steps_run,
            _sum_or_unknown([tokens for tokens, _ in self._saved.values()]),
            _sum_or_unknown(
                [*(micros for _, micros in self._saved.values()), *self._saved_by_tool.values()]
            ),
            succeeded,
            divergence.detail,
            (cause,) if cause and cause != "empty_replies" else (),
        )

    def _ended_out_of_time(self) -> bool:
        """Whether the last work would have met its timeout, with no request left to refuse."""
        state = self._state
        if self._halted_as_recorded or _TIME_LIMITS.isdisjoint(self._changed):
            return False
        return any(gauge.fires for gauge in gauges(state, ProceedRequest(), state.now))

    def _follow(self, event: ev.Event) -> None:
        state, request = self._state, request_behind(event)
        recorded: Halt | None = event if isinstance(event, ev.HaltEvent) else None
        if isinstance(event, ev.ApprovalDecided) and event.expiry is not None:
            recorded, request = event.expiry, ApprovalCheck()
        if request is None:
            self._divergence = _other_difference(state, event)
        else:
            halt = decide(state, request, event.at)
            if recorded is not None and recorded.via and recorded.limit in self._changed:
                self._divergence = _Divergence(
                    f"it was halted with its sub-run {recorded.via}; see that run"
                )
            elif recorded is not None and self._still_holds(recorded, halt, request):
                self._halted_as_recorded = not ends_only_the_turn(self._started, recorded)
            elif halt is not None:
                self._divergence = _Divergence(describe(halt, request), halt)
            elif recorded is not None:
                self._divergence = _Divergence(
                    f"its halt for {recorded.reason} would not have come"
                )
        if self._divergence is None:
            apply(state, event)
            if isinstance(event, ev.Amendment):
                state.limits = amended(state.limits, self._change)

    def _still_holds(self, recorded: Halt, now: Halt | None, request: Request) -> bool:
        if recorded.cause == "ancestor_ended":  # which comes before any limit of its own
            return True
        if now is not None:
            return now.reason == recorded.reason
        if recorded.scope.startswith("ancestor:") and recorded.limit in self._changed:
            # The ancestor gets the new value too, so only a lower one is sure to refuse.
            both = (gauges(self._state, r, self._state.now) for r in (request, ProceedRequest()))
            value = next((g.value for g in chain(*both) if g.limit == recorded.limit), None)
            return value is not None and value <= (recorded.value or 0)
        return recorded.scope != "run" and not recorded.scope.startswith("tool:")

    def _finish_import(self, source: ev.Source) -> WhatIf:
        run, limits, steps = self._imported, self._state.limits, self._imported.steps
        began = run.totals(source).started_at or self._started.at
        streaks = self._state.streaks
        self._state = fold([self._started.model_copy(update={"at": began, "source": None})], limits)
        self._state.streaks = streaks
        is_inferred = streaks.counts_batches and not records_user_messages(self._started)
        if is_inferred:
            steps = _with_inferred_user_messages(steps)
        self._steps = len(steps)
        for event in _as_if_gated(steps, began, limits):
            if isinstance(event, _Divergence):
                self._divergence = event
            else:
                self._follow(event)
            if self._divergence is not None:
                # The events that a halt names are stand-ins, which no log holds.
                detail = re.sub(r" \(events [\d, ]*\)", "", self._divergence.detail)
                self._divergence = self._divergence._replace(detail=detail)
                break
        for call, step in enumerate(steps[self._state.model_calls :]):
            tokens = _sum_or_unknown([step.input_tokens, step.output_tokens])
            self._saved[call] = tokens, step.cost_micros
        result = self._verdict(None, run.ending.succeeded if run.ending else None)
        if result.verdict != "unknown" and (limits.max_cost or limits.max_total_tokens):
            result = result._replace(notes=(*result.notes, "actual_usage"))
        if _FAILURE_LIMIT in self._changed and not source.marks_failures:
            result = result._replace(notes=(*result.notes, "no_failure_marks"))
        if _looks_for_loops(limits) and _withholds_results(steps):
            result = result._replace(notes=(*result.notes, "no_results"))
        if is_inferred and (_looks_for_loops(limits) or _FAILURE_LIMIT in self._changed):
            result = result._replace(notes=(*result.notes, "inferred_lines"))
        return result


def _other_difference(state: RunState, event: ev.Event) -> _Divergence | None:
    """What else the limits change, after which the record is no guide."""
    if not ev.is_run_event(event):
        return None
    match event:
        case ev.ChildToolStarted():
            if _refuses_sub_run(state, request_of(event), event.at):
                return _Divergence(f"its sub-run {event.run_id} would have been refused a tool")
        case ev.ChildDispatched():
            request = _costing(event.hold.tokens, 0, event.hold.cost_micros)
            if _refuses_sub_run(state, request, event.at):
                return _Divergence(
                    f"its sub-run {event.run_id} would have been refused a model call"
                )
        case ev.ChildSettled():
            cap, output = state.limits.max_output_tokens_per_call, event.charge.output_tokens
            own = reduce(amended, (a.event.changes for a in state.amendments), state.started.limits)
            is_new_cap = cap != own.max_output_tokens_per_call
            if event.charge.basis == "reported" and cap and is_new_cap and output > cap:
                reply = f"a reply to its sub-run {event.run_id}"
                return _Divergence(f"{reply} would have been cut at {cap:,}")
        case ev.ModelCompleted():
            if event.usage and event.call in state.open_calls:
                return _different_cut(state, state.open_calls[event.call].dispatched, event.usage)
        case (
            ev.RunStarted()
            | ev.RunResumed()
            | ev.TurnEvent()
            | ev.RunFinished()
            | ev.StepStarted()
            | ev.StepFinished()
            | ev.DecisionMade()
            | ev.BudgetsBound()
            | ev.DecisionInvalid()
            | ev.PolicyDecided()
            | ev.ApprovalRequested()
            | ev.ApprovalDecided()
            | ev.ModelDispatched()
            | ev.ModelFailed()
            | ev.CallRepriced()
            | ev.RetryScheduled()
            | ev.ToolStarted()
            | ev.ToolEntered()
            | ev.ToolPaused()
            | ev.ToolFinished()
            | ev.ToolReturned()
            | ev.ToolSettled()
            | ev.ChildStarted()
            | ev.ChildStopped()
            | ev.ChildRepriced()
            | ev.StepImported()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitNotice()
            | ev.ChildWarned()
            | ev.HaltEvent()
        ):
            pass
        case _:
            assert_never(event)
    return None


def _refuses_sub_run(state: RunState, request: Request, at: datetime) -> bool:
    if not state.ended:
        return decide(state, request, at) is not None
    # Its limits outlive it, and a sub-run meets them as an ancestor's.
    cap = state.limits.max_output_tokens_per_call
    sub_run = fold([state.started], Limits(max_output_tokens_per_call=cap))
    halt = decide(sub_run, request, at, SharedState(ancestors={"": state}))
    return halt is not None and halt.scope.startswith("ancestor:") and halt.limit is not None


def _different_cut(state: RunState, sent: ev.ModelDispatched, usage: Usage) -> _Divergence | None:
    old, new = sent.max_output_tokens, output_cap(sent.request, state.limits)
    output, choices = usage.output, sent.request.choices or 1
    if new != old and new is not None and output > new * choices:
        return _Divergence(f"a reply of {output:,} tokens would have been cut at {new:,}")
    if new != old and old is not None and output >= old * choices:
        return _Divergence(f"a reply that was cut at {old:,} tokens would have gone on")
    return None


def streaks_of_batches(
    started: ev.RunStarted, steps: list[ev.StepImported]
) -> Iterator[tuple[int, Streaks]]:
    """Each imported step that has tools, with the streaks that rules version 2 counts after it."""
    if not records_user_messages(started):
        steps = _with_inferred_user_messages(steps)
    state = fold([started.model_copy(update={"source": None})], Limits())
    state.streaks = RunStreaks.of(started, 2)
    for event in _as_if_gated(steps, started.at, state.limits):
        if isinstance(event, ev.Event):
            apply(state, event)
        if isinstance(event, ev.StepFinished) and (step := steps[event.step - 1]).tools:
            yield step.step, state.streaks.lines[event.step].continued().streaks


def _as_if_gated(
    steps: list[ev.StepImported], at: datetime, limits: Limits
) -> Iterator[ev.Event | _Divergence]:
    """The events that the gate would have written, with each call's usage as its projection."""
    tools = 0
    for number, step in enumerate(steps, start=1):
        at = step.started_at or at
        place = LinePlace(follows=number - 1, new_user_message=step.new_user_message)
        yield ev.StepStarted(at=at, step=number, place=place)
        if (missing := _left_out(step, limits)) is not None:
            yield _Divergence(f"its source does not record the {missing} of step {number}")
        usage = Usage(input=step.input_tokens or 0, output=step.output_tokens or 0)
        request = _costing(usage.input, usage.output, step.cost_micros)
        # The fold derives holds and charges, so those that the events claim are left out.
        yield ev.ModelDispatched.model_construct(
            at=at, call=number, step=number, request=request, max_output_tokens=None, place=place
        )
        at = step.finished_at or at
        yield ev.ModelCompleted.model_construct(
            at=at, call=number, usage=usage, extras=request.extras, empty=step.empty
        )
        # Tools may have run side by side, so one's end must not delay the start of the next.
        for event in sorted(
            _tool_events(step.tools, number, tools, at), key=lambda event: event.at
        ):
            at = max(at, event.at)
            yield event
        tools += len(step.tools)
        yield ev.StepFinished(at=at, step=number)


def _tool_events(
    tools: Iterable[ev.ImportedTool], asked_by: int, before: int, at: datetime
) -> Iterator[ev.Event]:
    for call, tool in enumerate(sorted(tools, key=lambda t: t.started_at or at), start=before + 1):
        began = tool.started_at or at
        yield ev.ToolStarted(
            at=began,
            call=call,
            name=tool.name,
            arguments=tool.arguments,
            arguments_fingerprint=tool.arguments_fingerprint,
            asked_by=asked_by,
        )
        if tool.fingerprint is not None or tool.failed is not None:  # else nothing was observed
            yield ev.ToolFinished(
                at=max(began, tool.finished_at or began),
                call=call,
                outcome="tool_error" if tool.failed else "tool_result",
                result="",
                fingerprint=tool.fingerprint or f"no result {call}",  # which equals no other
            )


def _with_inferred_user_messages(steps: list[ev.StepImported]) -> list[ev.StepImported]:
    """A model is seldom called again after an answer, unless the user has said something."""
    marked = (
        step.model_copy(update={"new_user_message": not before.tools})
        for before, step in pairwise(steps)
    )
    return [*steps[:1], *marked]


def _looks_for_loops(limits: Limits) -> bool:
    for_a_tool = any(own.loop_threshold for own in limits.tools.values())
    return for_a_tool or bool(limits.cycle_threshold) or limits.loop_threshold < MAX_TOTAL


def _withholds_results(steps: list[ev.StepImported]) -> bool:
    """Whether the source says that a tool was answered, but not with what."""
    tools = (tool for step in steps for tool in step.tools)
    return any(tool.fingerprint is None and tool.failed is not None for tool in tools)


def _left_out(step: ev.StepImported, limits: Limits) -> str | None:
    is_timed = step.started_at or step.finished_at
    if (limits.max_active_time or limits.max_elapsed_time) and not is_timed:
        return "time"
    if limits.max_total_tokens and None in (step.input_tokens, step.output_tokens):
        return "tokens"
    if limits.max_output_tokens_per_call and step.output_tokens is None:
        return "tokens"
    return "cost" if limits.max_cost and step.cost_micros is None else None


def _costing(input_tokens: int, output_tokens: int, micros: int | None) -> ModelRequest:
    return ModelRequest(
        model="(its model)",
        input_tokens=input_tokens,
        input_method="actual",
        output_cap=output_tokens,
        rates=None if micros is None else _AT_COST,
        extras={"micros": micros or 0},
    )


def _sum_or_unknown(amounts: list[int | None]) -> int | None:
    return None if None in amounts else saturate(sum(filter(None, amounts)))
