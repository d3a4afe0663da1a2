"""Which content a run's events name, and what each value is to its run."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, assert_never

from projections import events as ev
from projections.calls import Entry
from projections.requests import ToolRequest

Kind = Literal["goal", "prompt", "reply", "decision", "arguments", "result", "error", "note"]


class Named(NamedTuple):
    """One value, and the event that names it."""

    version: int
    kind: Kind
    digest: str


def named_values(entries: Iterable[Entry]) -> Iterator[Named]:
    """In the order of the log. An imported step that was corrected adds only what is new."""
    imported: set[tuple[int, int, str]] = set()
    for version, event in entries:
        for place, (kind, digest) in enumerate(_values(event)):
            if digest is None:
                continue
            if isinstance(event, ev.StepImported):
                if (event.step, place, digest) in imported:
                    continue
                imported.add((event.step, place, digest))
            yield Named(version, kind, digest)


def _values(event: ev.RunEvent) -> list[tuple[Kind, str | None]]:
    match event:
        case ev.ModelDispatched():
            return [("prompt", event.body)]
        case ev.ModelCompleted():
            return [("reply", event.reply), ("error", event.error)]
        case ev.ToolStarted() | ev.ToolEntered():
            return [("arguments", event.arguments)]
        case ev.ToolFinished() | ev.ToolReturned():
            return [("result" if event.outcome == "tool_result" else "error", event.result)]
        case ev.RunStarted():
            return [("goal", event.source.goal if event.source else event.goal)]
        case ev.RunFinished():
            return [("result", event.result), ("error", event.error), ("note", event.note)]
        case ev.KeyReleased():
            return [("note", event.note)]
        case ev.ModelFailed() | ev.TurnEnded():
            return [("error", event.error)]
        case ev.DecisionMade():
            return [("decision", event.calls), ("reply", event.message)]
        case ev.DecisionInvalid():
            return [("error", event.detail)]
        case ev.PolicyDecided() | ev.ApprovalRequested():
            return [("arguments", event.arguments), ("note", event.reason)]
        case ev.ApprovalDecided():
            return [("arguments", event.arguments), ("note", event.note)]
        case ev.ToolPaused():
            return [("note", event.detail)]
        case ev.LimitExceeded() | ev.LoopDetected():
            return [
                ("arguments" if isinstance(event.request, ToolRequest) else "prompt", event.body)
            ]
        case ev.StepImported():
            values: list[tuple[Kind, str | None]] = [("reply", event.reply)]
            for tool in event.tools:
                values.append(("arguments", tool.arguments))
                values.append(("error" if tool.failed else "result", tool.result))
            return values
        case (
            ev.RunResumed()
            | ev.TurnStarted()
            | ev.BudgetsBound()
            | ev.StepStarted()
            | ev.StepFinished()
            | ev.CallRepriced()
            | ev.RetryScheduled()
            | ev.ToolSettled()
            | ev.ChildEvent()
            | ev.Amendment()
            | ev.EndImported()
            | ev.LimitNotice()
        ):
            return []
        case _:
            assert_never(event)
