"""Turn one writer's committed events into spans.

A run's span lasts while this process has the run: for one turn, or until it waits for a person.
A call can outlast it. If a later outcome replaces a call's first, it gets a second span with the
same number. Nothing here raises into a run.
"""

import logging
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanContext, SpanKind, StatusCode, TracerProvider

from ledger.background.span_ends import span_ends
from ledger.background.threads import is_collecting
from ledger.gate.traces import attributes
from ledger.gate.traces.attributes import Attributes
from projections import events as ev
from projections.run_state import RunState

SpanKey = tuple[Literal["run", "model", "tool"], int]  # with the number of a call
RUN: SpanKey = ("run", 0)

_MAX_REMEMBERED_RUNS = 10_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# The id of the run whose span is the current one, or is above it.
_INSIDE = context.create_key("haltledger-run")
# For a sub-run or a wrap-up, which may know the run only by its id.
_latest_spans: OrderedDict[str, SpanContext] = OrderedDict()


class RunSpans:
    def __init__(self, provider: TracerProvider, writer: object, run_id: str) -> None:
        self._tracer, self._run_id = provider.get_tracer(attributes.LIBRARY), run_id
        self._open: dict[SpanKey, Span] = {}
        self._run_context: Context | None = None  # kept after its span has ended
        self._owner: str | None = None
        self._calls: dict[int, ev.ModelDispatched] = {}  # whose outcome may still come
        self._tools: dict[int, ev.ToolStarted] = {}  # likewise
        self._pid = os.getpid()
        weakref.finalize(writer, self.abandon)

    def take(self, before: RunState, events: Sequence[ev.Event], after: RunState) -> None:
        """Follow one commit, on the thread that made it. The writer's lock is held."""
        try:
            was_open = bool(self._open)
            for event in events:
                self._take(before, event, after)
            self._end_what_is_over(events, after)
            if (was_open or events) and self._run_context is not None and not self._open:
                span_ends.wait()
        except Exception:
            logging.getLogger("haltledger").exception("a span of run %s is lost", self._run_id)

    def make_current(self, key: SpanKey = RUN) -> Callable[[], None] | None:
        """Put the application's own spans beneath this one. Returns how to undo that."""
        if (span := self._open.get(key)) is None or is_collecting():
            return None
        outer = context.get_current()
        context.attach(context.set_value(_INSIDE, self._run_id, trace.set_span_in_context(span)))

        def undo() -> None:
            # Not `detach`, which fails when a framework leaves the block in another context.
            if not is_collecting() and trace.get_current_span() is span:
                context.attach(outer)

        return undo

    def abandon(self) -> None:
        """End the spans that no commit will end."""
        for key in self._open.copy() if self._pid == os.getpid() else ():
            if (span := self._open.pop(key, None)) is not None:
                span_ends.add(partial(_end, span, {attributes.ERROR: "interrupted"}, None))

    def _take(self, before: RunState, event: ev.Event, after: RunState) -> None:
        match event:
            case ev.RunStarted() | ev.TurnStarted() | ev.RunResumed(recovery=False):
                self._owner = event.owner
                self._start_run(after, event.at)
            case ev.HaltEvent() if event.request.kind in ("start", "turn") and not self._open:
                self._start_run(after, event.at)  # a turn that was refused
            case ev.LimitNotice() if RUN in self._open:
                said = attributes.of_halt(event)
                self._open[RUN].add_event(f"haltledger.{event.type}", said, _ns(event.at))
            case ev.ModelDispatched():
                self._calls[event.call] = event
                self._start_model_call(event, parent := self._parent_of_call())
                caller = trace.get_current_span().get_span_context()
                if parent is not None and caller.is_valid:
                    caller_id = trace.format_span_id(caller.span_id)
                    self._open["model", event.call].set_attribute(attributes.CALLER, caller_id)
            case ev.ModelCompleted() | ev.ModelFailed() if event.call in self._calls:
                if ("model", event.call) not in self._open:
                    self._start_model_call(self._calls[event.call], self._run_context)
                self._end(("model", event.call), attributes.of_model_outcome(event), event.at)
            case _ if self._run_context is not None:
                self._take_of_tool(before, event)

    def _take_of_tool(self, before: RunState, event: ev.Event) -> None:
        match event:
            case ev.ToolStarted():
                self._tools[event.call] = event
                if not event.observed:
                    self._start_tool(event, event.at, self._parent_of_call())
            case ev.ToolEntered() | ev.ToolFinished() | ev.ToolReturned():
                key: SpanKey = ("tool", event.call)
                if event.call in before.open_tools:  # an earlier turn may have left it
                    self._tools.setdefault(event.call, before.open_tools[event.call].started)
                if (started := self._tools.get(event.call)) is None:
                    return
                if isinstance(event, ev.ToolEntered):
                    self._start_tool(started, event.at, self._parent_of_call())
                else:
                    self._start_tool(started, started.at, self._run_context)
                    self._end(key, attributes.of_tool_outcome(event), event.at)
            case ev.ToolPaused():
                self._end(("tool", event.call), {attributes.UNCOUNTED: True}, event.at)

    def _end_what_is_over(self, events: Sequence[ev.Event], state: RunState) -> None:
        """Go by the state, because another process may have written the end."""
        for call in [call for call in self._calls if call not in state.open_calls]:
            del self._calls[call]
            self._end(("model", call), {}, state.now)
        for call in [call for call in self._tools if call not in state.open_tools]:
            if call not in state.overdue_tools:
                del self._tools[call]
                self._end(("tool", call), {}, state.now)
        if RUN not in self._open or (state.status == "running" and state.owner == self._owner):
            return
        at = max([state.now, *(event.at for event in events)])
        if (halt := state.standing_halt) is not None:
            for span in self._open.values():
                span.add_event("haltledger.halt", attributes.of_halt(halt), _ns(halt.at))
        for call, tool in state.open_tools.items() if state.finished else ():
            if not tool.is_running:  # a reply asked for it, and no result was seen
                bill = state.tool_bills.get(call)
                cost: Attributes = {attributes.COST: bill.charge.cost_micros} if bill else {}
                self._start_tool(tool.started, tool.started.at, self._run_context)
                self._end(("tool", call), cost, at)
        self._end(RUN, attributes.of_ending(state), at)

    def _start_run(self, state: RunState, at: datetime) -> None:
        above = next(iter(state.started.ancestors), None)
        parent = None if above is None else _beneath(above)
        self._start(RUN, *attributes.of_run(self._run_id, state), at, parent)
        self._run_context = trace.set_span_in_context(self._open[RUN], Context())
        _latest_spans.pop(self._run_id, None)
        _latest_spans[self._run_id] = self._open[RUN].get_span_context()
        if len(_latest_spans) > _MAX_REMEMBERED_RUNS:
            _latest_spans.popitem(last=False)

    def _start_model_call(self, event: ev.ModelDispatched, parent: Context | None) -> None:
        self._start(("model", event.call), *attributes.of_model_call(event), event.at, parent)

    def _start_tool(self, event: ev.ToolStarted, at: datetime, parent: Context | None) -> None:
        self._start(("tool", event.call), *attributes.of_tool(event), at, parent)

    def _parent_of_call(self) -> Context | None:
        """None is the current context."""
        if self._run_context is None:
            return _beneath(self._run_id)
        current = trace.get_current_span()
        # A call inside another's span would be read as a second record of that one.
        is_in_a_call = any(key[0] == "model" and s is current for key, s in self._open.items())
        is_inside = context.get_value(_INSIDE) == self._run_id and not is_in_a_call
        return None if is_inside else self._run_context

    def _start(
        self, key: SpanKey, name: str, said: Attributes, at: datetime, parent: Context | None
    ) -> None:
        if key not in self._open:
            kind = SpanKind.CLIENT if key[0] == "model" else SpanKind.INTERNAL
            said = said | {attributes.RUN_ID: self._run_id}
            self._open[key] = self._tracer.start_span(name, parent, kind, said, start_time=_ns(at))

    def _end(self, key: SpanKey, said: Attributes, at: datetime) -> None:
        if (span := self._open.pop(key, None)) is not None:
            span_ends.add(partial(_end, span, said, _ns(at)))


def _beneath(run_id: str) -> Context | None:
    """The run's span, or None where the current one is inside it or in another trace."""
    known, current = _latest_spans.get(run_id), trace.get_current_span().get_span_context()
    if known is None or context.get_value(_INSIDE) == run_id:
        return None
    if current.is_valid and current.trace_id != known.trace_id:
        return None
    return trace.set_span_in_context(trace.NonRecordingSpan(known))


def _end(span: Span, said: Attributes, at_ns: int | None) -> None:
    span.set_attributes(said)
    if attributes.ERROR in said:
        span.set_status(StatusCode.ERROR)
    span.end(at_ns)


def _ns(at: datetime) -> int:
    return (at - _EPOCH) // timedelta(microseconds=1) * 1_000
