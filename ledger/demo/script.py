"""A clock that is set by hand, and a conversation whose model says what it is told to."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from decimal import Decimal
from random import Random
from typing import Any

from ledger.gate.run import Run
from projections.money import Price, Usage

LARGE, SMALL, MINI = "demo-large", "demo-small", "demo-mini"
PRICES = {
    LARGE: Price(input=Decimal(15), output=Decimal(75), cached_input=Decimal("1.50")),
    SMALL: Price(input=Decimal(3), output=Decimal(15), cached_input=Decimal("0.30")),
    MINI: Price(input=Decimal("0.80"), output=Decimal(4)),
}
_TOOL_LIST_TOKENS = 2_400  # which a real request would carry

Message = dict[str, Any]


class ScriptedClock:
    def __init__(self, now: datetime, dice: Random) -> None:
        self.now, self._dice = now, dice

    def __call__(self) -> datetime:
        return self.now

    def wait(self, least_seconds: float, most_seconds: float) -> None:
        self.now += timedelta(seconds=round(self._dice.uniform(least_seconds, most_seconds), 3))


class Conversation:
    """Its requests and replies have the form of OpenAI's chat completions."""

    def __init__(self, clock: ScriptedClock, model: str, instructions: str) -> None:
        self._clock, self._model = clock, model
        self._messages: list[Message] = [{"role": "system", "content": instructions}]
        self._attached_tokens = _TOOL_LIST_TOKENS
        self._call_id = ""

    def hear(self, text: str) -> None:
        self._messages.append({"role": "user", "content": text})

    def answer(self, run: Run, text: str) -> None:
        with run.step():
            self._reply(run, {"role": "assistant", "content": text})

    def use(
        self,
        run: Run,
        thought: str,
        tool: str,
        arguments: Message,
        result: object,
        *,
        more_tokens: int = 0,
    ) -> None:
        """One step with a tool. `result` is its value, its error, or a function that gives it."""
        with self.step_that_asks(run, thought, tool, arguments):
            with run.tool_call(tool, arguments) as call:
                self._clock.wait(0.1, 2)
                value = result() if callable(result) else result
                (call.failed if isinstance(value, Exception) else call.record)(value)
            self.add_result(value)
        self._attached_tokens += more_tokens

    @contextmanager
    def step_that_asks(
        self, run: Run, thought: str, tool: str, arguments: Message
    ) -> Iterator[None]:
        self._call_id = f"call_{len(self._messages)}"
        function = {"name": tool, "arguments": json.dumps(arguments)}
        calls = [{"id": self._call_id, "type": "function", "function": function}]
        with run.step():
            self._reply(run, {"role": "assistant", "content": thought, "tool_calls": calls})
            yield

    def add_result(self, value: object) -> None:
        text = str(value) if isinstance(value, str | Exception) else json.dumps(value)
        self._messages.append({"role": "tool", "tool_call_id": self._call_id, "content": text})

    def _reply(self, run: Run, message: Message) -> None:
        request = {"model": self._model, "messages": list(self._messages)}
        usage = Usage(
            input=self._attached_tokens + len(json.dumps(request)) // 4,
            cached_input=2_048 if len(self._messages) > 2 else 0,
            output=90 + len(json.dumps(message)) // 2,
        )
        ending = "tool_calls" if "tool_calls" in message else "stop"
        choice = {"index": 0, "message": message, "finish_reason": ending}
        reply = {"object": "chat.completion", "model": self._model, "choices": [choice]}
        with run.model_call(self._model, request, input_tokens=usage.input) as call:
            self._clock.wait(0.8, 6)
            call.record(reply, usage)
        self._messages.append(message)
