"""How far a driven run has come. It is read from the log, so that any process can go on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, assert_never

from ledger.driver.decisions import Call, PastStep
from ledger.errors import Observation
from ledger.gate.approvals import refusal_text
from ledger.log.content import ContentReader
from ledger.log.json_value import JsonValue
from projections import events as ev
from projections.calls import Calls, ToolCall

WHOLE_DECISION = -1  # the place of an observation about a decision that had no usable calls


@dataclass
class OpenStep:
    """The step under way: its calls, and what is known of each so far."""

    number: int
    calls: tuple[Call, ...] = ()
    message: Any = None
    seen: dict[int, Observation] = field(default_factory=dict)
    asked: dict[int, Any] = field(default_factory=dict)  # the arguments that a person was shown
    edited: dict[int, JsonValue] = field(default_factory=dict)  # and those that they gave instead
    # Calls that may have taken effect before their process died, and what is known of them.
    in_doubt: dict[int, tuple[ev.ToolStarted, Any]] = field(default_factory=dict)

    @property
    def is_decided(self) -> bool:
        return bool(self.calls or self.seen)

    @property
    def unresolved(self) -> list[int]:
        return [index for index in range(len(self.calls)) if index not in self.seen]

    def observe(self, index: int, kind: Any, result: Any) -> None:
        call = None if index == WHOLE_DECISION else self.calls[index]
        tool, arguments = (call.tool, call.arguments) if call else (None, None)
        if index in self.edited:
            arguments = self.edited[index].value()
        self.seen[index] = Observation(tool, arguments, kind, result)

    def closed(self) -> PastStep:
        return PastStep(self.calls, tuple(s for _, s in sorted(self.seen.items())), self.message)


@dataclass
class Progress:
    """A driven run's goal, its finished steps and the step under way."""

    goal: Any
    steps: list[PastStep] = field(default_factory=list)
    current: OpenStep | None = None


def read_progress(events: Iterable[ev.Event], content: ContentReader) -> Progress:
    """Raises `LedgerError` unless all that the agent was shown is still there, exactly."""
    progress, step = Progress(None), OpenStep(0)
    calls, running = Calls(), set[int]()
    asked_index = 0
    timed_out: ToolCall | None = None  # the call that the open request would repeat

    def value(digest: str | None, what: str) -> Any:
        return digest and content.exact(digest, f"{what} in step {step.number}").value()

    for version, event in enumerate(filter(ev.is_run_event, events), start=1):
        calls.take(version, event)
        match event:
            case ev.RunStarted(goal=str(goal)):
                progress.goal = content.exact(goal, "the goal").value()
            case ev.StepStarted():
                progress.current = step = OpenStep(event.step)
                running = set()
            case ev.StepFinished():
                progress.steps.append(step.closed())
                progress.current = None
            case ev.DecisionMade():
                step.calls = tuple(Call(**call) for call in value(event.calls, "the decision"))
                step.message = value(event.message, "the model's message")
            case ev.DecisionInvalid():
                index = WHOLE_DECISION if event.index is None else event.index
                step.observe(index, "invalid_decision", value(event.detail, "an error"))
            case ev.PolicyDecided(decision="deny"):
                step.observe(event.index, "policy_denied", value(event.reason, "a denial"))
            case ev.ApprovalRequested():
                asked_index = event.index
                step.asked[event.index] = value(event.arguments, "a call's arguments")
                is_timeout = event.repeats and event.index not in step.in_doubt
                timed_out = calls.tools[event.repeats or 0] if is_timeout else None
            case ev.ApprovalDecided(arguments=str(edited)):
                step.edited[asked_index] = content.exact(edited, "the approved arguments")
            case ev.ApprovalDecided(goes_on=True):
                step.observe(asked_index, "rejected", refusal_text(event, content))
            case ev.ApprovalDecided(decision="skipped") if timed_out and timed_out.finished:
                step.observe(
                    asked_index, "interrupted", value(timed_out.finished.result, "an error")
                )
            case ev.RunResumed() if timed_out:
                if (late := timed_out.returned) is not None:  # it stands in for the second try
                    step.observe(asked_index, late.outcome, value(late.result, "a tool's result"))
                timed_out = None
            case ev.ApprovalDecided(decision="skipped") if asked_index not in step.seen:
                step.observe(asked_index, "interrupted", step.in_doubt.pop(asked_index)[1])
            case ev.ToolStarted(index=int(index)):
                running.add(event.call)
                step.seen.pop(index, None)
                step.in_doubt.pop(index, None)
            case ev.ToolFinished() if event.call in running:
                tool, result = calls.tools[event.call], value(event.result, "a tool's result")
                # After a timeout the agent sees an error, and only a repeat needs a person.
                if event.outcome == "interrupted" and tool.is_in_doubt:
                    step.in_doubt[tool.started.index or 0] = (tool.started, result)
                else:
                    step.observe(tool.started.index or 0, event.outcome, result)
            case ev.ToolReturned() if not calls.tools[event.call].is_in_doubt:
                # The old owner was only standing still, and the doubt is over.
                for index, (started, _) in list(step.in_doubt.items()):
                    if started.call == event.call:
                        del step.in_doubt[index]
                        step.observe(index, event.outcome, value(event.result, "a tool's result"))
            case (
                ev.RunStarted()
                | ev.RunResumed()
                | ev.TurnEvent()
                | ev.BudgetsBound()
                | ev.RunFinished()
                | ev.PolicyDecided()
                | ev.ApprovalDecided()
                | ev.ModelDispatched()
                | ev.ModelCompleted()
                | ev.ModelFailed()
                | ev.CallRepriced()
                | ev.RetryScheduled()
                | ev.ToolStarted()
                | ev.ToolEntered()
                | ev.ToolPaused()
                | ev.ToolFinished()
                | ev.ToolReturned()
                | ev.ToolSettled()
                | ev.ChildEvent()
                | ev.StepImported()
                | ev.Amendment()
                | ev.EndImported()
                | ev.LimitNotice()
                | ev.HaltEvent()
            ):
                pass
            case _:
                assert_never(event)
    return progress
