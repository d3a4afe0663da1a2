"""A ready agent: it shows the model the goal and the steps so far, and does what the model says."""

from collections.abc import Iterator
from dataclasses import dataclass

from ledger.driver.agent import Turn
from ledger.driver.decisions import Complete, Decision, PastStep
from ledger.driver.toolbox import InvalidDecision
from ledger.log.json_value import to_json
from ledger.providers.base import Json, ToolResult
from ledger.providers.provider import Provider

_DENIALS = ("policy_denied", "rejected")


@dataclass(frozen=True)
class ToolAgent:
    """Calls tools until the model answers in text, which completes the run."""

    instructions: str = ""

    def __call__(self, turn: Turn) -> Decision:
        return Conversation(self.instructions)(turn)


class Conversation:
    """A `ToolAgent` within one run, which words each step only once."""

    def __init__(self, instructions: str) -> None:
        self._messages: list[Json] = []
        if instructions:
            self._messages.append({"role": "system", "content": instructions})
        self._steps_worded: int | None = None

    def __call__(self, turn: Turn) -> Decision:
        if self._steps_worded is None:
            self._messages.append({"role": "user", "content": _as_text(turn.goal)})
        for step in turn.steps[self._steps_worded :]:
            self._messages += _messages_of(step, turn.model.provider)
        self._steps_worded = len(turn.steps)
        answer = turn.model.ask(self._messages, tools=turn.tools)
        if answer.was_cut:
            # Half an answer is no result, and half a call's arguments can still be valid.
            raise InvalidDecision("the reply was cut at its output cap; say less")
        return answer.calls or Complete(answer.text)


def _messages_of(step: PastStep, provider: Provider) -> Iterator[Json]:
    if not step.calls:
        yield {"role": "user", "content": f"Error: {step.result}"}
        return
    yield step.message
    results = []
    for call, seen in zip(step.calls, step.observations, strict=True):
        failed = seen.kind != "tool_result"
        said = _as_text(seen.result)
        if failed:
            said = f"Denied: {said}" if seen.kind in _DENIALS else f"Error: {said}"
        elif seen.arguments != call.arguments:
            said = f"An approver changed the arguments to {_as_text(seen.arguments)}. {said}"
        results.append(ToolResult(call.id, call.tool, call.arguments, said, failed))
    yield from provider.results(results)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value).data.decode()
