"""Pair each of a run's calls with its outcome, and say what became of a tool call."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal, NamedTuple

from projections import events as ev
from projections.amendments import amended
from projections.limits import Limits
from projections.tool_charges import ToolBill, charge_tool, hold_tool

ToolResult = Literal["done", "failed", "unknown", "unmarked"]


class Entry(NamedTuple):
    """An event, and its place in the run's stream."""

    version: int
    event: ev.RunEvent


def tool_result(
    effect: str | None, outcome: str | None, overdue: bool, late_outcome: str | None
) -> ToolResult:
    """What became of a tool call in the world, whatever the agent was told.

    So an answer that came late still counts. A call that was given up on is in doubt, unless its
    tool is `read_only` and has no effect to doubt.
    """
    if outcome is None:
        return "unknown"
    if outcome == "unmarked":
        return "unmarked"
    match late_outcome or (None if overdue else outcome):
        case "tool_result":
            return "done"
        case "tool_error":
            return "failed"
    return "failed" if effect == "read_only" else "unknown"


@dataclass
class ModelCall:
    """One attempt. A provisional outcome stands until a later one replaces it."""

    version: int
    dispatched: ev.ModelDispatched
    outcome: ev.ModelCompleted | ev.ModelFailed | None = None
    outcome_version: int | None = None
    was_retried: bool = False
    pending: Entry | None = None  # the reply that its caller got, if that had no usage yet
    correction: ev.CallRepriced | None = None  # the latest one, of this outcome
    changes: tuple[Limits, ...] = ()  # of the amendments before it

    @property
    def reply(self) -> str | None:
        """The digest of the reply, if one came."""
        return self.outcome.reply if isinstance(self.outcome, ev.ModelCompleted) else None

    @property
    def error(self) -> str | None:
        """The digest of the error, if there was one."""
        return self.outcome.error if self.outcome else None

    def sent_under(self, first_limits: Limits) -> Limits:
        """The limits that set its cap and its hold, given those that its run began with."""
        return reduce(amended, self.changes, first_limits)


@dataclass
class ToolCall:
    version: int
    started: ev.ToolStarted
    entered: ev.ToolEntered | None = None
    paused: ev.ToolPaused | None = None  # unless it was entered again
    finished: ev.ToolFinished | None = None
    finished_version: int | None = None
    returned: ev.ToolReturned | None = None  # after it was overdue
    returned_version: int | None = None
    bill: ToolBill | None = None  # None for a free tool
    settlement: ev.ToolSettlement | None = None  # the latest that charged it

    @property
    def cost_micros(self) -> int:
        return self.bill.charge.cost_micros if self.bill else 0

    @property
    def is_observed(self) -> bool:
        """Whether its outcome, if it has one, was only read from a model's traffic."""
        if self.paused is not None:
            return self.finished is not None
        return self.started.observed and self.entered is None

    @property
    def arguments(self) -> str:
        """The digest of the arguments as the function got them."""
        return (self.entered and self.entered.arguments) or self.started.arguments

    @property
    def is_in_doubt(self) -> bool:
        if self.finished is None and self.paused is not None:
            return False
        if self.finished is not None and self.finished.unconfirmed:
            return True
        finished, late_outcome = self.finished, self.returned.outcome if self.returned else None
        outcome, overdue = (finished.outcome, finished.overdue) if finished else (None, False)
        return tool_result(self.started.effect, outcome, overdue, late_outcome) == "unknown"


@dataclass
class Calls:
    """A run's calls by number, in the order that they started. It takes events that fold."""

    models: dict[int, ModelCall] = field(default_factory=dict)
    tools: dict[int, ToolCall] = field(default_factory=dict)
    changes: tuple[Limits, ...] = ()  # of the amendments so far

    def take(self, version: int, event: ev.Event) -> None:
        match event:
            case ev.ModelDispatched():
                self.models[event.call] = ModelCall(version, event, changes=self.changes)
            case ev.Amendment(changes=Limits() as changes):
                self.changes += (changes,)
            case ev.ModelCompleted() | ev.ModelFailed():
                model = self.models[event.call]
                model.outcome, model.outcome_version = event, version
                if isinstance(event, ev.ModelCompleted) and event.provisional:
                    model.pending = Entry(version, event)
                model.correction = None
            case ev.CallRepriced(tool=True):
                tool = self.tools[event.call]
                tool.bill = tool.bill and tool.bill.corrected(event.cost_micros)
            case ev.CallRepriced() if event.call in self.models:  # not so in an imported run
                self.models[event.call].correction = event
            case ev.RetryScheduled():
                self.models[event.request.call].was_retried = True
            case ev.ToolStarted():
                self.tools[event.call] = ToolCall(
                    version,
                    event,
                    bill=hold_tool(event.price_micros) if event.price_micros else None,
                )
            case ev.ToolEntered():
                self.tools[event.call].entered, self.tools[event.call].paused = event, None
            case ev.ToolPaused():
                self.tools[event.call].paused = event
            case ev.ToolFinished():
                tool = self.tools[event.call]
                tool.finished, tool.finished_version = event, version
            case ev.ToolReturned():
                tool = self.tools[event.call]
                tool.returned, tool.returned_version = event, version
        if isinstance(event, ev.ToolSettlement):
            tool = self.tools[event.call]
            if (charge := charge_tool(tool.bill, event)) is not None:
                tool.bill, tool.settlement = ToolBill(tool.started.price_micros, charge), event


def pair_calls(entries: Iterable[Entry]) -> Calls:
    calls = Calls()
    for version, event in entries:
        calls.take(version, event)
    return calls
