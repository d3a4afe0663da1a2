"""A run's log, read as the calls that its code made and what each of them got."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Literal, NamedTuple, assert_never

from ledger.errors import LedgerError
from ledger.log.json_value import JsonValue, to_json
from ledger.log.store import Store
from ledger.log.streams import LATEST
from ledger.providers.gemini_parts import with_numbered_ids
from ledger.queries.run.history import read_history
from projections import events as ev
from projections.approvals import Approval
from projections.calls import Entry, ModelCall, ToolCall, pair_calls
from projections.requests import ModelRequest, ToolRequest

Kind = Literal["model", "tool", "step", "invalid"]
Outcome = ev.ModelCompleted | ev.ModelFailed | ev.ToolFinished | ev.ToolPaused

# What stops a program from outside. Its code would not do that again.
INTERRUPTS = ("CancelledError", "GeneratorExit", "KeyboardInterrupt", "Signalled", "Stopped")
_NOUNS = {
    "model": "a model request",
    "tool": "a tool call",
    "step": "a new step",
    "invalid": "an invalid decision",
}


class ReplayRequest(NamedTuple):
    """What code asks of its run. The log leaves out the `name` of a tool refused for time."""

    kind: Kind
    name: str | None = None
    value: Any = None

    def key(self) -> bytes:
        return sha256(to_json(self._compared(), sort_keys=True).data).digest()

    def shown(self) -> Any:
        if self.kind == "tool":
            return {"tool": self.name, "arguments": self.value}
        return self._compared()

    def _compared(self) -> Any:
        return with_numbered_ids(self.value) if self.kind == "model" else self.value

    def __str__(self) -> str:
        return f"a call of {self.name}" if self.name else _NOUNS[self.kind]


@dataclass(eq=False)
class RecordedCall:
    """It was open from event `began` to event `ended`."""

    kind: Kind
    name: str | None
    digest: str | None
    step: int | None
    began: int
    ended: int = LATEST
    key: bytes = b""
    outcome: Outcome | None = None
    halts: bool = False  # the halt was raised in place of its outcome
    was_retried: bool = False
    model: str | None = None
    wraps_up: bool = False
    is_the_drivers: bool = False  # a tool that the driver ran, which no code asks for
    inside: "RecordedCall | None" = None  # the tool whose own work it may be


class Recording:
    """Reading one refuses a log with findings, and any content that is not exact."""

    def __init__(
        self, store: Store, run_id: str, compared: Callable[[Any], Any] = lambda body: body
    ) -> None:
        self.compared = compared  # gives the part of a model request that must come again
        history = read_history(store, run_id)
        if history.findings:
            raise LedgerError(
                f"the audit of run {run_id} has findings, so its log cannot be played back; "
                f"see: haltledger audit {run_id}"
            )
        if history.state.started.is_imported:
            raise LedgerError(f"run {run_id} was imported, so its requests were not recorded")
        if history.state.lifted_halts:
            raise LedgerError(
                f"run {run_id} was reopened, so no one pass of its code made it; "
                f"see what it did with: haltledger show {run_id}"
            )
        self.run_id, self.state = run_id, history.state
        self.status = "waiting" if history.status == "expired" else history.status  # as recorded
        self.entries, self.content = history.entries, history.reader
        self.is_driven = self.state.started.is_driven
        ends = (version for version, event in self.entries if isinstance(event, ev.RunFinished))
        self.start_version = 1  # a turn's recording begins later
        self.answers: Mapping[int, Approval] = {}  # that a turn begins with
        self.end_version = next(ends, LATEST)
        self.calls = self._read_calls()
        for call in self.calls:
            call.key = self.asked(call).key()
            for field in ("reply", "error", "result", "detail"):
                self.exact(getattr(call.outcome, field, None), f"the {field} in event {call.ended}")
        _mark_work_of_tools(self.calls)

    @property
    def is_cut_short(self) -> bool:
        """Whether something other than the code or a limit ended the recording."""
        end = self.state.finished
        return (
            end is None
            or end.abandoned
            or end.reason in ("operator_cancelled", "caller_cancelled", "store_unavailable")
            or end.error_type in INTERRUPTS
        )

    @property
    def last(self) -> tuple[int | None, int]:
        """The step and the event at which it ends."""
        return self.state.steps or None, min(self.end_version, self.state.version)

    def exact(self, digest: str | None, what: str = "a value") -> JsonValue:
        return to_json(None) if digest is None else self.content.exact(digest, what)

    def asked(self, call: RecordedCall) -> ReplayRequest:
        """Read when needed, because a long conversation repeats itself in every request."""
        what = f"the request in event {call.began}"
        value = call.digest and self.content.exact_request(call.digest, what)
        value = self.compared(value) if call.kind == "model" else value
        return ReplayRequest(call.kind, call.name, value)

    def polled(self, reply_id: str) -> ev.ModelCompleted | None:
        """The answer that brought the usage of a background reply, if a poll got one."""
        for call in pair_calls(self.entries).models.values():
            first, last = call.pending and call.pending.event, call.outcome
            is_meant = isinstance(first, ev.ModelCompleted) and first.pending_id == reply_id
            if is_meant and isinstance(last, ev.ModelCompleted) and not last.provisional:
                return last
        return None

    def ending(self) -> dict[str, Any]:
        """How the run ended, in the form that a replay's ending is compared with."""
        end = self.state.finished
        if end is None:
            return {"status": self.status}
        kept = {"error": end.error, "result": end.result}
        told = {key: self.exact(d, f"the {key}").value() for key, d in kept.items() if d}
        return {"status": end.status, **({"reason": end.reason} if end.reason else {}), **told}

    def _read_calls(self) -> list[RecordedCall]:
        calls: list[RecordedCall] = []
        paired = pair_calls(self.entries)
        models: dict[int, RecordedCall] = {}
        tools: dict[int, RecordedCall] = {}  # the latest entry of each
        for version, event in self.entries:
            new = None
            match event:
                case ev.StepStarted(implicit=False) if not self.is_driven:
                    new = RecordedCall("step", None, None, event.step, version, version)
                case ev.DecisionInvalid() if not self.is_driven:
                    new = RecordedCall("invalid", None, event.detail, event.step, version, version)
                case ev.ModelDispatched():
                    new = models[event.call] = _model_call(paired.models[event.call])
                case ev.ToolStarted(observed=False) | ev.ToolEntered():
                    new = tools[event.call] = _tool_call(paired.tools[event.call], version)
                    new.digest = event.arguments or new.digest
                case ev.ToolPaused(signal=ev.REVIEW):
                    pass  # its function was never called
                case ev.ApprovalRequested() if not self.is_driven:
                    asked = event.name, event.arguments, event.step
                    new = RecordedCall("tool", *asked, version, version, halts=True)
                case ev.ToolPaused():
                    tools[event.call].outcome, tools[event.call].ended = event, version
                case ev.HaltEvent():
                    new = self._refused_call(version, event)
                    before = self.entries[version - 2].event
                    comes_with_outcome = event.request.kind in ("tool", "retry", "proceed", "usage")
                    if new is None and comes_with_outcome and isinstance(before, ev.ModelOutcome):
                        # A time limit can also pass while a command is silent.
                        models[before.call].halts = self.is_driven or before.at == event.at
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
                    | ev.ModelCompleted()
                    | ev.ModelFailed()
                    | ev.CallRepriced()
                    | ev.RetryScheduled()
                    | ev.ToolStarted()
                    | ev.ToolFinished()
                    | ev.ToolReturned()
                    | ev.ToolSettled()
                    | ev.ChildEvent()
                    | ev.StepImported()
                    | ev.Amendment()
                    | ev.EndImported()
                    | ev.LimitNotice()
                ):
                    pass  # the code asked for nothing
                case _:
                    assert_never(event)
            request = (
                event.request if isinstance(event, ev.ModelDispatched | ev.HaltEvent) else None
            )
            if isinstance(request, ModelRequest) and request.resends in models:
                unseen = models[request.resends]  # the code never got that error
                calls = [call for call in calls if call is not unseen]
            if new is not None:
                calls.append(new)
        return calls

    def _refused_call(self, version: int, halt: ev.HaltEvent) -> RecordedCall | None:
        request, kind = halt.request, halt.request.kind
        step = self.state.steps + (kind == "step")
        if halt.body is None:
            is_asked = kind == "step" and not self.is_driven
            return (
                RecordedCall("step", None, None, step, version, version, halts=True)
                if is_asked
                else None
            )
        if kind in ("step", "model"):
            return RecordedCall("model", None, halt.body, step, version, version, halts=True)
        name = request.names[0] if isinstance(request, ToolRequest) else None
        return RecordedCall("tool", name, halt.body, step, version, version, halts=True)


def _model_call(call: ModelCall) -> RecordedCall:
    sent, outcome = call.dispatched, call.outcome
    recorded = RecordedCall("model", None, sent.body, sent.step, call.version)
    recorded.was_retried, recorded.wraps_up = call.was_retried, sent.request.wrap_up
    recorded.model = sent.request.model
    # A provisional outcome was written on behalf of code that never saw it.
    if call.outcome_version and not (isinstance(outcome, ev.ModelFailed) and outcome.provisional):
        recorded.outcome, recorded.ended = outcome, call.outcome_version
    if call.pending is not None and isinstance(first := call.pending.event, ev.ModelCompleted):
        recorded.outcome, recorded.ended = first, call.pending.version
    return recorded


def _tool_call(call: ToolCall, began: int) -> RecordedCall:
    started, ended = call.started, call.finished_version or LATEST
    recorded = RecordedCall("tool", started.name, call.arguments, started.step, began, ended)
    recorded.is_the_drivers = started.index is not None
    if call.finished is not None and call.finished.outcome != "interrupted":
        recorded.outcome = call.finished
    return recorded


def stretches(entries: list[Entry]) -> Iterator[list[Entry]]:
    """A driven run's events, cut wherever a step begins or another owner takes over."""
    stretch: list[Entry] = []
    for entry in entries:
        if isinstance(entry.event, ev.StepStarted | ev.RunResumed):
            yield stretch
            stretch = []
        stretch.append(entry)
    yield stretch


def _mark_work_of_tools(calls: list[RecordedCall]) -> None:
    """A tool does not run, so what it asked for itself will not be asked for again.

    The log does not say who made a call. A model request within a tool's span is taken for the
    tool's, as is what follows it there. A tool within a tool's span is taken for a parallel one.
    """
    running: list[RecordedCall] = []
    asked_a_model: set[RecordedCall] = set()
    for call in calls:
        running = [tool for tool in running if tool.ended > call.began]
        for tool in running:
            # While a driver's tools run, its agent does not.
            outlasts_it = call.ended > tool.ended and tool.outcome and not tool.is_the_drivers
            if outlasts_it or call.is_the_drivers:
                continue
            if call.kind == "model":
                asked_a_model.add(tool)
            let_the_halt_out = call.halts and getattr(tool.outcome, "error_type", None) == "Halted"
            if tool in asked_a_model or tool.is_the_drivers or let_the_halt_out:
                call.inside = tool
                break
        if call.kind == "tool":
            running.append(call)
