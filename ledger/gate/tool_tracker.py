"""A run's tools, whether they come through the gate or are read from a model's traffic.

A tool that a reply asks for is counted at once, as observed. If it then reaches the gate, it takes
over that record, so it is never counted twice.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from ledger.declared_tools import DeclaredTools, unclaimed_entries
from ledger.frameworks.signals import Signal
from ledger.frameworks.tools import needs_review
from ledger.gate import operations
from ledger.gate.call_results import ToolReturn
from ledger.gate.draft import Draft, Refused
from ledger.gate.failure_texts import reads_as_failure
from ledger.gate.final_answers import FinalAnswers
from ledger.gate.fingerprints import canonical
from ledger.gate.line_tracker import LineTracker
from ledger.gate.paid_tools import is_chargeable, waive
from ledger.gate.partial_results import PartialResults
from ledger.gate.result_matcher import AwaitedTool, ResultMatcher
from ledger.gate.tool_evidence import Offer, Server, ToolServers, reads_as_rejection
from ledger.log.content import ContentReader
from ledger.log.content_log import ContentLog
from ledger.log.json_value import JsonValue, to_json
from ledger.log.store import Store
from ledger.providers.base import AskedTool, Json, ToolResult, WireFormat
from ledger.providers.conversation import ConversationPosition
from projections import events as ev
from projections.requests import ProceedRequest
from projections.run_state import RunState
from projections.tool_charges import tool_request
from projections.unrun_texts import NOT_RUN
from projections.values import label

_MOST_CARRIED_TOOLS = 128


class ToolTracker:
    """Counts each of a run's tool calls once, and records how it ended."""

    def __init__(self, prices_micros: Mapping[str, int], declared: DeclaredTools) -> None:
        self._servers = ToolServers(declared)
        self._answers_given = FinalAnswers(self._servers, prices_micros)
        self._entered: dict[int, AwaitedTool] = {}  # while they run, in case they pause
        self._prices_micros = prices_micros
        self.partial_results = PartialResults()
        self.lines = LineTracker()
        self._awaited: dict[int, AwaitedTool] = {}  # observed tools with no result yet, by call
        self._carried: set[int] = set()  # those of them that an earlier turn asked for
        self._matcher = ResultMatcher(self._awaited)

    @property
    def awaits_results(self) -> bool:
        return bool(self._awaited or self._answers_given.unanswered)

    def awaits(self, name: str) -> bool:
        return any(tool.name == name for tool in self._awaited.copy().values())

    def carry_over(self, state: RunState, store: Store, run_id: str) -> None:
        """Await the tools that earlier turns left to be run, in any process. Safe to repeat."""
        self._awaited.clear()
        self._carried.clear()
        left = [tool for tool in state.open_tools.values() if not tool.is_running]
        carried = [(tool.version, tool.started) for tool in left[-_MOST_CARRIED_TOOLS:]]
        if not carried:
            return
        reader = ContentReader(store, run_id, ContentLog.of(carried))
        for _, started in carried:
            value, form = reader.read(started.arguments)
            # The digest stands in for arguments that were not kept.
            arguments = to_json(value if form in ("exact", "redacted") else started.arguments)
            call_id = started.asked_as if started.observed else f"paused call {started.call}"
            # It may have run between the turns, outside the gate, which no count here can tell.
            self._awaited[started.call] = tool = AwaitedTool(
                call_id, started.name, arguments, ConversationPosition(), unclaimed_before=-1
            )
            self._carried.add(started.call)
            self._matcher.note_carried(tool)

    def start(
        self,
        draft: Draft,
        name: str,
        arguments: JsonValue,
        callers_step: int | None,
        call_id: str | None = None,
    ) -> int:
        """Admit a tool call and return its number, which may be that of an observed one."""
        name = label(name)
        call = self.find(draft, name, arguments, call_id)
        return self.admit(draft, call, name, arguments, callers_step)

    def find(
        self,
        draft: Draft,
        name: str,
        arguments: JsonValue,
        call_id: str | None,
        but: frozenset[int] = frozenset(),
    ) -> int | None:
        """The awaited call that is most like this one."""
        same_name = [n for n, tool in self._awaited.items() if tool.name == name and n not in but]
        if not same_name:
            return None
        # A framework fills in defaults and converts types, so the arguments may not match.
        given = _members(arguments)
        return max(
            same_name,
            key=lambda c: (
                call_id is not None and self._awaited[c].id == call_id,
                _likeness(_members(self._awaited[c].arguments), given),
                is_chargeable(draft, c),
                c if c in self._carried else draft.state.tool_calls + 1,
            ),
        )

    def unlike(self, name: str, arguments: JsonValue, *, carried_only: bool) -> frozenset[int]:
        """The awaited calls of a tool that were asked for with other arguments."""
        given = _members(arguments)
        return frozenset(
            call
            for call, tool in self._awaited.items()
            if tool.name == name and not _members(tool.arguments) <= given
            if call in self._carried or not carried_only
        )

    def close_unrun(self, draft: Draft, call: int, why: str, not_run: ev.NotRun) -> None:
        waive(draft, call)
        returned = ToolReturn("tool_error", to_json(why), not_run=not_run)
        self.finish(draft, call, self._awaited[call].arguments, returned)
        draft.after_commit.append(partial(self._awaited.pop, call))

    def admit(
        self,
        draft: Draft,
        call: int | None,
        name: str,
        arguments: JsonValue,
        callers_step: int | None,
        approval: int | None = None,
    ) -> int:
        """Enter the awaited `call`, or start a new one. `approval` is the grant that it uses."""
        if call is None:
            request = tool_request([name], self._prices_micros)
            draft.check_or_halt(request, arguments)
            step = operations.current_step(draft, callers_step)
            return operations.start_tool(
                draft, name, arguments, step, price_micros=request.cost_micros, approval=approval
            )
        try:
            draft.check_or_halt(ProceedRequest(), arguments)
        except Refused:
            if draft.state.ended or draft.state.started.key is None:  # or a later turn may run it
                waive(draft, call)
            if draft.state.ended and self._is_unentered(draft, call):
                self._close_at_end(draft, call)
            raise
        kept = draft.store_content(arguments)
        draft.add(ev.ToolEntered(at=draft.at, call=call, arguments=kept, approval=approval))
        draft.after_commit.append(partial(self._note_entry, call))
        return call

    def _note_entry(self, call: int) -> None:
        self._entered[call] = tool = self._awaited.pop(call)
        self._servers.entered.add(tool.name)

    def pause(self, draft: Draft, call: int, arguments: JsonValue, signal: Signal) -> None:
        """Record that a tool handed control back. Its next entry goes on with the same call."""
        if (tool := draft.state.open_tools.get(call)) is None:
            return
        detail, deferred = draft.store_content(signal.value), signal.means == "deferred"
        draft.add(
            ev.ToolPaused(
                at=draft.at, call=call, signal=signal.type, detail=detail, deferred=deferred
            )
        )
        if draft.state.ended and not deferred:
            waive(draft, call)
        # With no id of a model's, it must match no result in the traffic.
        awaited = self._entered.get(call) or AwaitedTool(
            f"paused call {call}", tool.started.name, arguments, ConversationPosition()
        )
        draft.after_commit.append(partial(self._awaited.__setitem__, call, awaited))

    def pause_for_review(self, draft: Draft) -> None:
        """As a run completes, record the decorated tools that its framework holds for a person."""
        for call, tool in () if draft.state.ended else self._awaited.items():
            if (
                self._is_unentered(draft, call)
                and self._server(tool) == "decorated"
                and needs_review(tool.name, tool.offer.agents_tools)
            ):
                detail = draft.store_content(to_json(None))
                draft.add(ev.ToolPaused(at=draft.at, call=call, signal=ev.REVIEW, detail=detail))

    def close_unentered(self, draft: Draft) -> None:
        """As a run ends or a turn is cut short, record the decorated tools never entered."""
        for call, tool in self._awaited.items():
            if self._is_unentered(draft, call) and self._server(tool) in ("decorated", "declared"):
                self._close_at_end(draft, call)
            elif draft.state.ended:  # or a later turn may run it
                held = draft.state.open_tools.get(call)
                if held and held.waits_for_a_person:
                    waive(draft, call)

    def _is_unentered(self, draft: Draft, call: int) -> bool:
        tool = draft.state.open_tools.get(call)
        if tool is None or draft.state.started.rules < 2:
            return False
        return not tool.is_running and tool.paused is None

    def _close_at_end(self, draft: Draft, call: int) -> None:
        waive(draft, call)
        has_ended = draft.state.ended
        why = f"the {'run' if has_ended else 'turn'} ended before this tool was entered"
        not_run: ev.NotRun = "run_ended" if has_ended else "turn_ended"
        returned = ToolReturn("tool_error", to_json(why), not_run=not_run)
        self.finish(draft, call, self._awaited[call].arguments, returned)

    def _server(self, tool: AwaitedTool) -> Server:
        return self._servers.of(tool.name, tool.offer, tool.unclaimed_before)

    def _judged(self, draft: Draft, call: int, result: object, seen: ToolReturn) -> ToolReturn:
        """A result from the traffic, with what is known of whether the tool ran."""
        tool = draft.state.open_tools.get(call)
        if tool is None or tool.is_running or draft.state.started.rules < 2:
            return seen
        not_run: ev.NotRun
        if reads_as_rejection(result):
            not_run = "rejected"
        elif result == NOT_RUN:  # from `tool_results`, which says so only where that is known
            not_run = "not_entered"
        elif tool.paused is not None:
            if tool.paused.deferred:
                return seen
            if unclaimed_entries[tool.started.name] != self._awaited[call].unclaimed_before:
                return seen._replace(unconfirmed=True)
            not_run = "rejected"
        elif (server := self._server(self._awaited[call])) == "decorated":
            not_run = "not_entered"
        else:
            return seen._replace(unconfirmed=server != "other")
        waive(draft, call)
        return seen._replace(outcome="tool_error", not_run=not_run)

    def finish(
        self,
        draft: Draft,
        call: int,
        arguments: JsonValue,
        returned: ToolReturn,
    ) -> None:
        """Record what a tool gave, and keep it for `Halted.partial`."""
        tool = draft.state.open_tools.get(call)
        operations.finish_tool(draft, call, arguments, returned)
        draft.after_commit.append(partial(self._entered.pop, call, None))
        if tool is not None:
            keep = partial(self.partial_results.add, tool.started.name, arguments, returned)
            draft.after_commit.append(keep)

    def observe_calls(
        self,
        draft: Draft,
        asked: Sequence[AskedTool],
        step: int | None,
        position: ConversationPosition | None = None,
        offer: Offer | None = None,
    ) -> None:
        """Count the tools of one reply, all or none. A driver counts its own."""
        if draft.state.started.is_driven:
            return
        origin = position or ConversationPosition()
        offer = offer or Offer()
        tools = [
            AwaitedTool(
                t.id,
                label(t.name),
                to_json(t.arguments),
                origin,
                offer._replace(body={}),
                unclaimed_entries[label(t.name)],
            )
            for t in self._answers_given.without_answers(draft, asked, step, offer)
        ]
        if asked:
            note = partial(self.lines.note_tools, origin.call, asked, are_answers=not tools)
            draft.after_commit.append(note)
        if tools:
            draft.check_or_halt(tool_request((tool.name for tool in tools), self._prices_micros))
        for tool in tools:
            call = operations.start_tool(
                draft,
                tool.name,
                tool.arguments,
                step,
                price_micros=self._prices_micros.get(tool.name, 0),
                observed=True,
                asked_by=origin.call,
                asked_as=tool.id,
            )
            draft.after_commit.append(partial(self._awaited.__setitem__, call, tool))
        draft.after_commit.append(partial(self._matcher.note_reply, tools))

    def results_in(
        self, wire: WireFormat, body: Json, position: ConversationPosition
    ) -> list[ToolResult]:
        """A request's results. The older ones are left out where none of them could be matched."""
        return self._matcher.results_in(wire, body, position, self._answers_given.unanswered)

    def observe_results(
        self,
        draft: Draft,
        results: Sequence[ToolResult],
        position: ConversationPosition | None = None,
    ) -> None:
        """Close the observed tools that a request answers."""
        position = position or ConversationPosition()
        matched = self._matcher.match(results, position)
        if origins := {self._awaited[call].origin for call in matched}:
            draft.after_commit.append(partial(self._matcher.note_results, origins, position))
        for call, result in sorted(matched.items()):
            arguments, failed = self._awaited[call].arguments, result.failed
            if failed is None:
                failed = reads_as_failure(result.content, arguments.value())
            outcome: ev.ToolOutcome = "tool_error" if failed else "tool_result"
            seen = ToolReturn(outcome, to_json(result.content))
            self.finish(draft, call, arguments, self._judged(draft, call, result.content, seen))
            draft.after_commit.append(partial(self._awaited.pop, call))
        self._answers_given.observe_results(draft, results)


def _members(arguments: JsonValue) -> set[bytes]:
    """Each argument with its name, or the whole where they have no names."""
    whole = canonical(arguments)
    named = JsonValue(whole).value()
    return {to_json(pair).data for pair in named.items()} if isinstance(named, dict) else {whole}


def _likeness(asked: set[bytes], given: set[bytes]) -> tuple[int, int]:
    return len(asked & given), -len(asked - given)
