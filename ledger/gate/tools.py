"""A run's tools, whether they come through the gate or are read from a model's traffic.

A tool that a reply asks for is counted at once, as observed. If it then reaches the gate, it takes
over that record, so it is never counted twice.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ledger.gate import moves
from ledger.gate.draft import Draft
from ledger.gate.fingerprints import canonical
from ledger.gate.journal import Journal
from ledger.gate.partial_results import ToolSuccess
from ledger.log.snapshots import Snapshot, snapshot
from ledger.providers.wire.base import AskedTool, ToolResult
from ledger.providers.wire.turn import Turn
from projections import events as ev
from projections.requests import ProceedRequest, ToolRequest
from projections.values import label

# How plain agents, the Agents SDK and LangChain begin a failure, and pydantic-ai ends one.
_FAILURE_START = re.compile(
    r"\s*(?:[\w.]{0,60}(?:error|exception)\s?[:(]|error\s*$|traceback \(most recent call last\)"
    r"|error (?:calling|executing|invoking|running|while)\b|an error occurred|<tool_use_error>"
    r"|tool '[^']*' failed after \d+ attempt)",
    re.IGNORECASE,
)
_FAILURE_END = "Fix the errors and try again."
_REMEMBERED_CONVERSATIONS = 32


class _Awaited(NamedTuple):
    id: str | None
    name: str
    arguments: Snapshot
    asker: Turn

    @property
    def identity(self) -> int:
        return _identity(self.id, self.name, self.arguments)


class Tools:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._is_driven = journal.state.started.goal is not None
        self._awaited: dict[int, _Awaited] = {}  # observed tools with no result yet, by call
        self._asked: Counter[int] = Counter()  # every observed tool's `_identity`
        self._ids: Counter[str | None] = Counter()  # how many replies have used each
        self._answerers: list[Turn] = []  # of each conversation, the last request with a result

    @property
    def awaits_results(self) -> bool:
        return bool(self._awaited)

    def start(self, draft: Draft, name: str, arguments: Snapshot, callers_step: int | None) -> int:
        name = label(name)
        same_name = [call for call, tool in self._awaited.items() if tool.name == name]
        if not same_name:
            draft.admit(ToolRequest(names=(name,)), arguments)
            return moves.start_tool(draft, name, arguments, moves.current_step(draft, callers_step))
        # A framework fills in defaults and converts types, so the arguments may not match.
        given = _members(arguments)
        call = max(same_name, key=lambda c: _likeness(_members(self._awaited[c].arguments), given))
        draft.admit(ProceedRequest(), arguments)
        draft.add(ev.ToolEntered(at=draft.at, call=call, arguments=draft.keep(arguments)))
        draft.after_commit.append(partial(self._awaited.pop, call))
        return call

    def finish(
        self,
        draft: Draft,
        call: int,
        arguments: Snapshot,
        outcome: ev.ToolOutcome,
        result: Snapshot,
        error_type: str | None = None,
    ) -> None:
        tool = draft.state.open_tools.get(call)
        moves.finish_tool(draft, call, arguments, outcome, result, error_type)
        if tool is not None and outcome == "tool_result":
            success = ToolSuccess(tool.started.name, arguments, result)
            draft.after_commit.append(partial(self._journal.partial_results.add, success))

    def observe_calls(
        self, draft: Draft, asked: Sequence[AskedTool], step: int | None, turn: Turn | None = None
    ) -> None:
        """Count the tools of one reply, all or none. A driver counts its own."""
        if self._is_driven:
            return
        asker = turn or Turn({})
        tools = [_Awaited(t.id, label(t.name), snapshot(t.arguments), asker) for t in asked]
        if tools:
            draft.admit(ToolRequest(names=tuple(tool.name for tool in tools)))
        for tool in tools:
            call = moves.start_tool(draft, tool.name, tool.arguments, step, observed=True)
            draft.after_commit.append(partial(self._awaited.__setitem__, call, tool))
        draft.after_commit.append(partial(self._asked.update, {tool.identity for tool in tools}))
        draft.after_commit.append(partial(self._ids.update, {tool.id for tool in tools}))

    def observe_results(
        self, draft: Draft, results: Sequence[ToolResult], turn: Turn | None = None
    ) -> None:
        """Close the observed tools that a request answers."""
        turn = turn or Turn({})
        matched = self._match(results, turn)
        if askers := {self._awaited[call].asker for call in matched}:
            draft.after_commit.append(partial(self._move_on, askers, turn))
        for call, result in sorted(matched.items()):
            failed = reads_as_failure(result.content) if result.failed is None else result.failed
            outcome: ev.ToolOutcome = "tool_error" if failed else "tool_result"
            arguments = self._awaited[call].arguments
            self.finish(draft, call, arguments, outcome, snapshot(result.content))
            draft.after_commit.append(partial(self._awaited.pop, call))

    def _move_on(self, askers: set[Turn], turn: Turn) -> None:
        others = (other for other in self._answerers if other not in askers)
        self._answerers = [turn, *others][:_REMEMBERED_CONVERSATIONS]

    def _continued(self, turn: Turn) -> Turn | None:
        """Which of the requests whose tools are awaited comes before `turn` in its conversation."""
        askers = [tool.asker for tool in self._awaited.values() if self._ids[tool.id] > 1]
        asker = max(reversed(askers), key=lambda asker: asker.nearness_to(turn), default=None)
        if asker is None or asker.is_named_by(turn) or asker.is_extended_by(turn):
            return asker
        # It may only repeat the old results of a conversation that awaits nothing.
        shared = asker.shared_with(turn)
        return None if any(other.shared_with(turn) > shared for other in self._answerers) else asker

    def _match(self, results: Sequence[ToolResult], turn: Turn) -> dict[int, ToolResult]:
        # Some servers use one id again and again, or none. So match the newest first, and by the
        # arguments too before falling back on the id and name alone.
        matched: dict[int, ToolResult] = {}
        unused, continued = list(reversed(results)), self._continued(turn)
        for by_arguments in (True, False):
            for call, tool in reversed(self._awaited.items()):
                uses = self._asked[tool.identity] if by_arguments else self._ids[tool.id]
                if call in matched or (uses > 1 and tool.asker is not continued):
                    continue
                for place, result in enumerate(unused):
                    if self._answers(result, tool, by_arguments):
                        matched[call] = unused.pop(place)
                        break
        return matched

    def _answers(self, result: ToolResult, tool: _Awaited, by_arguments: bool) -> bool:
        # A framework makes up an id for a call that came without one.
        if tool.id not in (None, result.id) or label(result.name or tool.name) != tool.name:
            return False
        identity = _identity(tool.id, tool.name, snapshot(result.arguments))
        if by_arguments:
            return identity == tool.identity
        # With the very arguments of another call, it is that call's result, sent again.
        return result.arguments is None or identity not in self._asked


def _members(arguments: Snapshot) -> set[bytes]:
    """Each argument with its name, or the whole where they have no names."""
    whole = canonical(arguments)
    named = Snapshot(whole).value()
    return {snapshot(pair).data for pair in named.items()} if isinstance(named, dict) else {whole}


def _likeness(asked: set[bytes], given: set[bytes]) -> tuple[int, int]:
    return len(asked & given), -len(asked - given)


def _identity(call_id: str | None, name: str, arguments: Snapshot) -> int:
    return hash((call_id, name, canonical(arguments)))


def reads_as_failure(content: object) -> bool:
    """Most formats have no flag for a failed tool, so its result has to say so."""
    if isinstance(content, str):
        if _FAILURE_START.match(content) or content.endswith(_FAILURE_END):
            return True
        try:
            content = json.loads(content)
        except (ValueError, RecursionError):
            return False
    return isinstance(content, dict) and any(map(content.get, ("error", "is_error", "isError")))
