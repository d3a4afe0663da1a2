"""A model that plays a scenario, and keeps its own account. It uses none of Haltledger's code."""

import json
import math
import re
import threading
from fractions import Fraction

from tests.agents import wire_formats
from tests.support.provider import Response

KEY = "not-a-real-key"
# The mock's own dollars per million tokens of input, cached input and output. `exec` is given
# them, since public prices change with the date.
RATES = {
    "claude-haiku-5-5": ("0.1", "0.01", "0.5"),
    "claude-sonnet-4-5": ("3", "0.3", "15"),
    "gemini-2.5-pro": ("1.25", "0.125", "10"),
    "gpt-5": ("1.25", "0.125", "10"),
    "gpt-6.3-astra": ("1", "0.05", "10"),
    "gpt-5.4-nano": ("0.2", "0.02", "1.25"),
}
_ENDPOINTS = {
    r"/v1/messages": wire_formats.messages,
    r"/v1/responses": wire_formats.responses,
    r"/v1/chat/completions": wire_formats.chat_completions,
    r"/v1beta/models/(?P<model>[^:]+):(?:streamG|g)enerateContent": wire_formats.generate_content,
}
_CAP_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_USUAL_OUTPUT, _UNCAPPED_OUTPUT = 90, 128_000


class MockModel:
    def __init__(self, agent, scenario):
        self._agent, self._scenario = agent, scenario
        self._turns, self._lock = scenario.turns(), threading.Lock()
        self.answers, self.rejections = [], []

    def __call__(self, request):
        if "upgrade" in request.headers:
            return Response({"error": {"message": "no WebSockets here"}}, 426)
        path = request.path.partition("?")[0]
        for pattern, wire_format in _ENDPOINTS.items():
            if found := re.fullmatch(pattern, path):
                if fault := _fault(request):
                    return self._reject(400, fault)
                model = found.groupdict().get("model") or request.body["model"]
                if model not in RATES:
                    return self._reject(404, f"no such model: {model}")
                with self._lock:
                    return wire_format(self._answer(model, request.body), request)
        return self._reject(404, f"no such path: {path}")

    def account(self):
        """What was served, under the names that `haltledger runs --json` uses."""
        return {
            "model_calls": len(self.answers),
            "input_tokens": sum(answer.input_tokens for answer in self.answers),
            "cached_input_tokens": sum(answer.cached_tokens for answer in self.answers),
            "output_tokens": sum(answer.output_tokens for answer in self.answers),
            "cost_micros": sum(map(_cost_micros, self.answers)),
        }

    def _answer(self, model, body):
        text, tools, output = "A title", [], _USUAL_OUTPUT
        if self._agent.is_main_call(body):
            text, tools = self._agent.reply(next(self._turns, None))
            if self._scenario.fills_the_cap:
                output = _cap(body) or _UNCAPPED_OUTPUT
        output = min(output, _cap(body) or output)
        input_tokens = len(json.dumps(body)) // 4
        cached = input_tokens // 2 if self.answers else 0
        number = len(self.answers) + 1
        self.answers.append(
            wire_formats.Answer(
                number, model, text, tools, input_tokens, cached, output, output // 3
            )
        )
        return self.answers[-1]

    def _reject(self, status, message):
        self.rejections.append(message)
        return Response({"error": {"type": "invalid_request_error", "message": message}}, status)


def _cap(body):
    caps = [*map(body.get, _CAP_KEYS), body.get("generationConfig", {}).get("maxOutputTokens")]
    return next(filter(None, caps), None)


def _fault(request):
    """Why a provider would refuse the request, as far as a proxy could be to blame."""
    if not any(KEY in value for value in request.headers.values()):
        return "the key is missing"
    if request.body.get("thinking", {}).get("budget_tokens", 0) >= (_cap(request.body) or 1):
        return "max_tokens must be greater than thinking.budget_tokens"
    if request.body.get("model") == "gpt-5" and "max_tokens" in request.body:
        return "gpt-5 takes no max_tokens"
    return None


def _cost_micros(answer):
    rates = map(Fraction, RATES[answer.model])
    tokens = answer.input_tokens - answer.cached_tokens, answer.cached_tokens, answer.output_tokens
    return math.ceil(sum(rate * count for rate, count in zip(rates, tokens, strict=True)))
