"""A run's state: what the fold in state.py derives, and the rules read."""

from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from projections import events as ev
from projections.amendments import Amended
from projections.approvals import NO_APPROVALS, ApprovalState
from projections.charges import Charge, Totals
from projections.excess import Excess
from projections.limits import Limits
from projections.reasons import ENDINGS, Status, status_after
from projections.requests import Substitute
from projections.run_streaks import RunStreaks
from projections.sub_runs import Descendants
from projections.timeouts import TimedOutTools
from projections.tool_charges import ToolBill
from projections.turns import Turn


class OpenCall(NamedTuple):
    """A model call that can still get an outcome."""

    dispatched: ev.ModelDispatched
    hold: Charge
    counted: Charge  # the hold, or the estimate of a provisional outcome
    request_id: str | None = None  # as that outcome gave it


class OpenTool(NamedTuple):
    """A tool call that has no outcome yet, and the version of the event that started it."""

    started: ev.ToolStarted
    version: int
    was_entered: bool = False
    paused: ev.ToolPaused | None = None

    @property
    def is_running(self) -> bool:
        """Whether it passed the gate and has not paused since."""
        return (self.was_entered or not self.started.observed) and self.paused is None

    @property
    def waits_for_a_person(self) -> bool:
        return self.paused is not None and not self.paused.deferred


_NO_TOTALS, _FIRST_TURN = Totals(), Turn()
_NO_DESCENDANTS, _NO_TIMEOUTS = Descendants(), TimedOutTools()


@dataclass
class RunState:
    """All that the rules need to know of a run, as of its latest event."""

    started: ev.RunStarted  # but with the budgets that bind it now
    limits: Limits
    now: datetime
    owner: str | None  # None while the run is idle, or waits for a person
    streaks: RunStreaks
    version: int = 1
    halt: ev.HaltEvent | None = None
    finished: ev.RunFinished | None = None
    is_idle: bool = False  # nobody is in it, and it can be entered
    turn: Turn = _FIRST_TURN
    halted_turns: dict[str, int] = field(default_factory=dict)  # by reason
    was_admitted: bool = True  # False while every entry has been refused
    key_released: ev.KeyReleased | None = None
    amendments: tuple[Amended, ...] = ()
    cut_steps: tuple[ev.StepStarted, ...] = ()  # that its end closed, for a driver to go on with

    elapsed: timedelta = timedelta()
    active: timedelta = timedelta()
    outlived: timedelta = timedelta()  # how long its descendants have run since it ended
    steps: int = 0
    last_step: ev.StepStarted | None = None
    open_steps: dict[int, ev.StepStarted] = field(default_factory=dict)

    model_calls: int = 0
    open_calls: dict[int, OpenCall] = field(default_factory=dict)
    settled: Totals = _NO_TOTALS
    held: Totals = _NO_TOTALS
    estimated_micros: int = 0  # the part of `settled` that no provider reported
    impossible_usage_version: int | None = None
    substitutes: frozenset[Substitute] = frozenset()
    excesses: tuple[Excess, ...] = ()  # the latest
    descendants: Descendants = _NO_DESCENDANTS
    noticed: frozenset[ev.NoticeKey] = frozenset()
    wrap_ups: int = 0
    is_wrapped_up: bool = False  # since its latest halt

    tool_calls: int = 0
    failed_tool_calls: int = 0
    held_back_calls: int = 0  # of `tool_calls`, those that count only if a later turn runs them
    calls_by_tool: dict[str, int] = field(default_factory=dict)  # an amendment may limit any
    open_tools: dict[int, OpenTool] = field(default_factory=dict)
    overdue_tools: frozenset[int] = frozenset()
    timed_out: TimedOutTools = _NO_TIMEOUTS
    tool_bills: dict[int, ToolBill] = field(default_factory=dict)  # that can still change
    approval_state: ApprovalState = NO_APPROVALS

    def copy(self) -> Self:
        """A state to try events on. Its cost depends on what is open, not on the history."""
        twin = object.__new__(type(self))
        twin.__dict__ = values = self.__dict__.copy()
        for name in _DICT_FIELDS:
            values[name] = values[name].copy()
        return twin

    @property
    def ended(self) -> bool:
        return (self.finished or self.stop_reason or self.started.source) is not None

    @property
    def is_stopped(self) -> bool:
        """Whether the run has ended, or is between turns. Either way no work can start."""
        return self.ended or self.is_idle

    @property
    def is_turn_cut_short(self) -> bool:
        """Whether it is idle after a turn that a halt, an exception or a hang-up ended."""
        ended = self.turn.ended if self.is_idle else None
        return ended is not None and ended.status not in ("completed", "waiting")

    @property
    def is_key_free(self) -> bool:
        return self.status == "completed" or self.key_released is not None

    @property
    def turn_steps(self) -> int:
        return self.steps - self.turn.steps_before

    @property
    def standing_halt(self) -> ev.HaltEvent | None:
        """The halt that stopped the run, or its last turn if nobody has entered it since."""
        return self.halt or (self.turn.halt if self.is_idle and not self.ended else None)

    @property
    def stop_reason(self) -> str | None:
        """The reason that `run.finished` must give, where an event before it settles that."""
        return self.approval_state.stop_reason if self.halt is None else self.halt.reason

    @property
    def status(self) -> Status:
        if self.started.source is not None:
            return "imported"
        if self.finished is not None:
            return self.finished.status
        if self.stop_reason in ENDINGS:
            return status_after(self.stop_reason)
        if self.approval_state.paused:
            return "waiting"
        return "idle" if self.is_idle else "running"

    @property
    def lifted_halts(self) -> list[ev.RunFinished]:
        """The endings that a reopening took back."""
        return [each.ending for each in self.amendments if each.ending is not None]

    @property
    def past_halts(self) -> int:
        """How many halts it has gone on from: those of single turns, and those that were lifted."""
        return sum(self.halted_turns.values()) + len(self.lifted_halts)

    @property
    def is_reopened(self) -> bool:
        """Whether it waits to be resumed after a halt. A keyed run starts a turn instead."""
        return self.is_idle and self.started.key is None and not self.ended

    @property
    def known_family_micros(self) -> int:
        """What it and its sub-runs have settled and hold, as far as that has a price."""
        return sum(part.cost_micros for part in self._family_totals())

    @property
    def has_unpriced_family_calls(self) -> bool:
        """Whether `known_family_micros`, and so the gauge of `max_cost`, leaves calls out."""
        return any(part.unpriced_calls for part in self._family_totals())

    def _family_totals(self) -> tuple[Totals, ...]:
        return self.settled, self.held, self.descendants.settled, self.descendants.held

    @property
    def held_tools(self) -> list[int]:
        """The paid tool calls whose price is still held."""
        return [call for call, bill in self.tool_bills.items() if bill.charge.basis == "held"]

    def times_at(self, at: datetime) -> tuple[timedelta, timedelta]:
        """Active and elapsed time, were the clock to show `at`."""
        if at <= self.now or self.finished is not None:
            return self.active, self.elapsed
        passed = at - self.now
        is_active = (self.open_steps or self.descendants.running) and not self.approval_state.paused
        return self.active + passed if is_active else self.active, self.elapsed + passed

    def family_times_at(self, at: datetime) -> tuple[timedelta, timedelta]:
        """The times that its descendants meet. They go on for one that outlives the run."""
        if self.finished is None:
            return self.times_at(at)
        now = max(self.now, at)
        passed = now - self.now if self.descendants.running else timedelta()
        return self.active + self.outlived + passed, now - self.started.at


_DICT_FIELDS = tuple(each.name for each in fields(RunState) if each.default_factory is dict)
