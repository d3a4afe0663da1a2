"""Decide a run again under other limits.

Up to its first refusal, the run would have gone as recorded. What comes after that is what the
limits would have saved. Each run is tried alone: its budgets, its ancestors and its sub-runs are
taken to have gone as they did.
"""

import re
from collections.abc import Collection
from itertools import chain
from typing import Literal, NamedTuple

from projections import events as ev
from projections.amendments import amended
from projections.batches import is_in_batch
from projections.figures import total_if_known
from projections.halts import Halt, describe
from projections.imported import ImportedRun, records_user_messages
from projections.limits import Limits
from projections.recorded_requests import request_behind
from projections.requests import ApprovalCheck, ProceedRequest, Request
from projections.rules import decide, gauges
from projections.run_streaks import RunStreaks
from projections.state import apply, fold
from projections.turns import ends_only_the_turn
from projections.whatif.divergence import Divergence, other_difference
from projections.whatif.imported_steps import (
    as_if_gated,
    looks_for_loops,
    with_inferred_user_messages,
    withholds_results,
)
from projections.whatif.lines import InferredLines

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
        self._divergence: Divergence | None = None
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
        if isinstance(event, ev.ToolStarted) and is_in_batch(event):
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
            total_if_known([tokens for tokens, _ in self._saved.values()]),
            total_if_known(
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
            self._divergence = other_difference(state, event)
        else:
            halt = decide(state, request, event.at)
            if recorded is not None and recorded.via and recorded.limit in self._changed:
                self._divergence = Divergence(
                    f"it was halted with its sub-run {recorded.via}; see that run"
                )
            elif recorded is not None and self._still_holds(recorded, halt, request):
                self._halted_as_recorded = not ends_only_the_turn(self._started, recorded)
            elif halt is not None:
                self._divergence = Divergence(describe(halt, request), halt)
            elif recorded is not None:
                self._divergence = Divergence(f"its halt for {recorded.reason} would not have come")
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
            steps = with_inferred_user_messages(steps)
        self._steps = len(steps)
        for event in as_if_gated(steps, began, limits):
            if isinstance(event, Divergence):
                self._divergence = event
            else:
                self._follow(event)
            if self._divergence is not None:
                # The events that a halt names are stand-ins, which no log holds.
                detail = re.sub(r" \(events [\d, ]*\)", "", self._divergence.detail)
                self._divergence = self._divergence._replace(detail=detail)
                break
        for call, step in enumerate(steps[self._state.model_calls :]):
            tokens = total_if_known([step.input_tokens, step.output_tokens])
            self._saved[call] = tokens, step.cost_micros
        result = self._verdict(None, run.ending.succeeded if run.ending else None)
        if result.verdict != "unknown" and (limits.max_cost or limits.max_total_tokens):
            result = result._replace(notes=(*result.notes, "actual_usage"))
        if _FAILURE_LIMIT in self._changed and not source.marks_failures:
            result = result._replace(notes=(*result.notes, "no_failure_marks"))
        if looks_for_loops(limits) and withholds_results(steps):
            result = result._replace(notes=(*result.notes, "no_results"))
        if is_inferred and (looks_for_loops(limits) or _FAILURE_LIMIT in self._changed):
            result = result._replace(notes=(*result.notes, "inferred_lines"))
        return result
