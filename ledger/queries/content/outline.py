"""A run as the facts that `diff` compares, live or imported, with no id and no time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ledger.queries.run.history import History
from projections import events as ev
from projections.full_dump import dump_in_full
from projections.imported import ImportedRun
from projections.requests import ToolRequest


class Fact(NamedTuple):
    """Either content, by its digest, or a value from the log."""

    of: str  # "run", "model_call", "tool_call", "decision" or "refused"
    number: int | None  # among those of its kind, from 1
    version: int
    what: str
    digest: str | None = None
    value: Any = None

    @property
    def key(self) -> tuple[str, int | None, str]:
        return self.of, self.number, self.what


def outline(history: History) -> list[Fact]:
    """In the order in which they happened."""
    started = history.state.started
    goal = started.source.goal if started.source else started.goal
    facts = [
        Fact("run", None, 1, "limits", value=dump_in_full(started.limits)),
        Fact("run", None, 1, "goal", goal),
        *(_imported(history) if started.source else _live(history)),
    ]
    stated = (fact for fact in facts if fact.digest or fact.value is not None)
    return sorted(stated, key=lambda fact: fact.version)


def _live(history: History) -> Iterator[Fact]:
    for number, call in enumerate(history.calls.models.values(), 1):
        yield Fact("model_call", number, call.version, "model", value=call.dispatched.request.model)
        yield Fact("model_call", number, call.version, "prompt", call.dispatched.body)
        if (outcome := call.outcome) is not None:
            place = "model_call", number, call.outcome_version or call.version
            if isinstance(outcome, ev.ModelCompleted):
                yield Fact(*place, "reply", outcome.reply)
            yield Fact(*place, "error", outcome.error)
    for number, tool in enumerate(history.calls.tools.values(), 1):
        yield Fact("tool_call", number, tool.version, "tool", value=tool.started.name)
        yield Fact("tool_call", number, tool.version, "arguments", tool.arguments)
        if (finished := tool.finished) is not None:
            what = "result" if finished.outcome == "tool_result" else "error"
            yield Fact("tool_call", number, tool.finished_version or 0, what, finished.result)
        if (late := tool.returned) is not None:
            yield Fact("tool_call", number, tool.returned_version or 0, "late_result", late.result)
    yield from _decisions(history)
    if history.stop and isinstance(halt := history.stop.event, ev.HaltEvent):
        what = "arguments" if isinstance(halt.request, ToolRequest) else "prompt"
        yield Fact("refused", None, history.stop.version, what, halt.body)
    finished_run, last = history.state.finished, history.entries[-1].version
    reason = finished_run.reason if finished_run else None
    ending = f"{history.status} ({reason})" if reason else history.status
    yield Fact("run", None, last, "ending", value=ending)
    if finished_run:
        yield Fact("run", None, last, "result", finished_run.result)
        yield Fact("run", None, last, "error", finished_run.error)


def _decisions(history: History) -> Iterator[Fact]:
    """What a policy or a person decided, and the agent's decisions that were invalid."""
    number = 0
    for version, event in history.entries:
        match event:
            case ev.PolicyDecided(decision="allow"):
                continue
            case ev.PolicyDecided() | ev.ApprovalRequested():
                number += 1
                verdict = event.decision if isinstance(event, ev.PolicyDecided) else "asked"
                yield Fact("decision", number, version, "verdict", value=f"{verdict}: {event.name}")
                yield Fact("decision", number, version, "arguments", event.arguments)
            case ev.ApprovalDecided():
                number += 1
                yield Fact("decision", number, version, "verdict", value=event.decision)
                if event.arguments:
                    yield Fact("decision", number, version, "arguments", event.arguments)
            case ev.DecisionInvalid():
                number += 1
                yield Fact("decision", number, version, "error", event.detail)


def _imported(history: History) -> Iterator[Fact]:
    run = ImportedRun.of(event for _, event in history.entries)
    versions: dict[int, int] = {}  # a corrected step keeps its first place
    for version, event in history.entries:
        if isinstance(event, ev.StepImported):
            versions.setdefault(event.step, version)
    tools = 0
    for number, step in enumerate(run.steps, 1):
        version = versions[step.step]
        yield Fact("model_call", number, version, "model", value=step.model or "unknown")
        yield Fact("model_call", number, version, "reply", step.reply)
        for tool in step.tools:
            tools += 1
            yield Fact("tool_call", tools, version, "tool", value=tool.name)
            yield Fact("tool_call", tools, version, "arguments", tool.arguments)
            yield Fact(
                "tool_call", tools, version, "error" if tool.failed else "result", tool.result
            )
    reason, succeeded = (
        (run.ending.stop_reason, run.ending.succeeded) if run.ending else (None, None)
    )
    last = history.entries[-1].version
    yield Fact("run", None, last, "ending", value=f"imported ({reason})" if reason else "imported")
    yield Fact("run", None, last, "succeeded", value=succeeded)
