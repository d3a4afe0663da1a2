"""Choose the events that a timeline shows, and group them by step. No content is read yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, assert_never

from ledger.queries.rows import ms_between
from ledger.queries.run.calls import ModelCallFigures, Observed, call_figures
from ledger.queries.run.history import History
from projections import events as ev

Ending = Literal["complete", "fail"]
_DECIDED_ENDINGS: dict[str | None, Ending] = {None: "complete", "goal_failed": "fail"}


@dataclass
class Step:
    number: int
    calls: str | None = None  # the digest of a driven agent's decision
    refused: Literal["model", "tool"] | None = None  # the only call that it was opened for
    ending: Ending | None = None


class Attempt(NamedTuple):
    figures: ModelCallFigures
    body: str
    reply: str | None
    error: str | None


class Abort(NamedTuple):
    event: ev.PolicyDecided


class Answered(NamedTuple):
    event: ev.ApprovalDecided
    tool: str | None
    waited_ms: int


class Happening(NamedTuple):
    version: int
    at: datetime
    step: int | None
    what: (
        Step
        | Attempt
        | Observed
        | Abort
        | Answered
        | ev.RetryScheduled
        | ev.ApprovalRequested
        | ev.RunResumed
        | ev.TurnStarted
        | ev.ChildStarted
    )


def happenings_by_step(history: History) -> list[list[Happening]]:
    """Each step followed by its work, and each stretch of work that is outside any step."""
    groups: list[list[Happening]] = []
    steps: dict[int | None, tuple[Step, list[Happening]]] = {}
    for happening in _happenings(history):
        if isinstance(happening.what, Step):
            groups.append([happening])
            steps[happening.step] = happening.what, groups[-1]
        elif happening.step in steps:
            steps[happening.step][1].append(happening)
        elif groups and not isinstance(groups[-1][0].what, Step):
            groups[-1].append(happening)
        else:
            groups.append([happening])

    state, before = history.state, history.before_stop
    if history.halt and before and before.open_steps:
        step, group = steps[max(before.open_steps)]
        request = history.halt.request
        if len(group) == 1 and (request.kind == "model" or request.kind == "tool"):
            step.refused = request.kind
    if steps and state.finished and state.started.is_driven:
        last, _ = steps[state.steps]
        last.ending = _DECIDED_ENDINGS.get(state.finished.reason)
    return groups


def _happenings(history: History) -> Iterator[Happening]:
    models, tools = history.calls.models, history.calls.tools
    decided = {e.step: e.calls for _, e in history.entries if isinstance(e, ev.DecisionMade)}
    step, waiting_since, asked_tool = None, history.state.started.at, None
    for version, event in history.entries:
        at = event.at
        match event:
            case ev.StepStarted():
                step = event.step
                yield Happening(version, at, step, Step(step, decided.get(step)))
            case ev.StepFinished():
                if event.step == step:
                    step = None
            case ev.ModelDispatched():
                call = models[event.call]
                figures = call_figures(call, history.state.started.limits)
                attempt = Attempt(figures, event.body, call.reply, call.error)
                yield Happening(version, at, None if event.request.wrap_up else event.step, attempt)
            case ev.RetryScheduled():
                yield Happening(version, at, models[event.request.call].dispatched.step, event)
            case ev.ToolStarted():
                tool = tools[event.call]
                yield Happening(version, (tool.entered or event).at, event.step, tool)
            case ev.DecisionInvalid() | ev.PolicyDecided(decision="deny"):
                yield Happening(version, at, event.step, event)
            case ev.PolicyDecided(decision="abort"):
                yield Happening(version, at, step, Abort(event))
            case ev.ApprovalRequested():
                waiting_since, asked_tool = at, event.name
                yield Happening(version, at, step, event)
            case ev.ApprovalDecided():
                answered = Answered(event, asked_tool, ms_between(waiting_since, at))
                yield Happening(version, at, step, answered)
                waiting_since = at
            case ev.TurnStarted():
                yield Happening(version, at, None, event)
            case ev.TurnEnded():
                step = None
            case ev.RunResumed() | ev.ChildStarted(run_version=1, parent=history.run_id):
                yield Happening(version, at, step, event)
            case (
                ev.DecisionMade()
                | ev.ModelCompleted()
                | ev.ModelFailed()
                | ev.CallRepriced()
                | ev.BudgetsBound()
                | ev.ToolEntered()
                | ev.ToolPaused()
                | ev.ToolFinished()
                | ev.ToolReturned()
                | ev.ToolSettled()
            ):
                pass  # shown with its step or its call
            case (
                ev.RunStarted()
                | ev.RunFinished()
                | ev.KeyReleased()
                | ev.HaltEvent()
                | ev.PolicyDecided()
                | ev.ChildEvent()
                | ev.StepImported()
                | ev.Amendment()
                | ev.EndImported()
                | ev.LimitNotice()
            ):
                pass  # told outside the timeline, if at all
            case _:
                assert_never(event)
