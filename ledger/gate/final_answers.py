"""Tool calls that only carry the model's final answer. They are no tools, and count as none."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ledger.gate import operations
from ledger.gate.call_results import ToolReturn
from ledger.gate.draft import Draft
from ledger.gate.failure_texts import reads_as_failure
from ledger.gate.tool_evidence import Offer, ToolServers, reads_as_answer_taken
from ledger.log.json_value import to_json
from ledger.providers.base import AskedTool, ToolResult
from projections import events as ev
from projections.values import label

_REMEMBERED = 32


class _Answer(NamedTuple):
    asked: AskedTool
    step: int | None
    is_presumed: bool


class FinalAnswers:
    """Takes one run's answers out of its tool calls, and counts any that proves to be a tool."""

    def __init__(self, servers: ToolServers, prices_micros: Mapping[str, int]) -> None:
        self._servers, self._prices_micros = servers, prices_micros
        self._real_tools: set[str] = set()
        self.unanswered: dict[str | None, _Answer] = {}  # the latest, by the provider's id

    def without_answers(
        self, draft: Draft, asked: Sequence[AskedTool], step: int | None, offer: Offer
    ) -> list[AskedTool]:
        tools = []
        for tool in asked:
            kind = (
                None if self._is_a_tool(draft, label(tool.name)) else offer.answer_kind(tool.name)
            )
            if kind is None:
                tools.append(tool)
            else:
                answer = _Answer(tool, step, is_presumed=kind == "presumed")
                draft.after_commit.append(partial(self._remember, answer))
        return tools

    def observe_results(self, draft: Draft, results: Sequence[ToolResult]) -> None:
        """An answer that is sent back as invalid is a failure, so that retries cannot run away."""
        if draft.state.is_stopped or not self.unanswered:
            return
        for call_id, result in {result.id: result for result in results}.items():
            answer = self.unanswered.get(call_id)
            if answer is None or result.name not in (None, answer.asked.name):
                continue
            draft.after_commit.append(partial(self.unanswered.pop, call_id, None))
            content = to_json(result.content)
            failed = reads_as_failure(result.content) if result.failed is None else result.failed
            if not answer.is_presumed or b"validation error" in content.data.lower():
                if failed or answer.is_presumed:
                    operations.invalid_decision(draft, content, answer.step)
            elif not reads_as_answer_taken(result.content):
                outcome: ev.ToolOutcome = "tool_error" if failed else "tool_result"
                self._count_late(draft, answer, ToolReturn(outcome, content))

    def _count_late(self, draft: Draft, answer: _Answer, returned: ToolReturn) -> None:
        name, arguments = label(answer.asked.name), to_json(answer.asked.arguments)
        call = draft.state.tool_calls + 1
        draft.add(
            ev.ToolStarted(
                at=draft.at,
                call=call,
                step=answer.step,
                name=name,
                arguments=draft.store_content(arguments),
                observed=True,
                taken_for_answer=True,
            )
        )
        operations.finish_tool(draft, call, arguments, returned)
        draft.after_commit.append(partial(self._real_tools.add, name))

    def _is_a_tool(self, draft: Draft, name: str) -> bool:
        return (
            draft.state.started.rules < 2
            or name in self._real_tools
            or name in self._prices_micros
            or name in draft.state.limits.tools
            or self._servers.is_declared(name)
        )

    def _remember(self, answer: _Answer) -> None:
        self.unanswered[answer.asked.id] = answer
        if len(self.unanswered) > _REMEMBERED:
            del self.unanswered[next(iter(self.unanswered))]
