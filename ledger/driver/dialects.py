"""How to word a request to each kind of endpoint. Reading its reply is the wire formats' job."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from ledger.driver.decisions import Call
from ledger.driver.toolbox import ToolSchema
from ledger.providers.base import Json, dig, objects, plain_text

# A call, its result as text, and whether it failed.
Result = tuple[Call, str, bool]


class Dialect(ABC):
    url_variable: ClassVar[str]
    usual_url: ClassVar[str]
    key_variable: ClassVar[str]
    path: ClassVar[str]
    needed_cap: ClassVar[int | None] = None  # for an endpoint that insists on one

    def url(self, base_url: str | None) -> str:
        given = base_url or os.environ.get(self.url_variable) or self.usual_url
        base, mark, query = given.partition("?")
        return base.rstrip("/") + self.path + mark + query

    def headers(self, key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def request(self, messages: list[Json], tools: Sequence[ToolSchema]) -> Json:
        declared = [{"type": "function", "function": tool._asdict()} for tool in tools]
        return {"messages": messages, **({"tools": declared} if tools else {})}

    def text(self, message: Any) -> str:
        content = plain_text(dig(message, "content") or dig(message, "refusal"))
        return content if isinstance(content, str) else ""

    @abstractmethod
    def message(self, reply: Json) -> Any:
        """The assistant's message, fit to be sent back."""

    @abstractmethod
    def was_cut(self, reply: Json) -> bool:
        """Whether the reply ran into its output cap."""

    @abstractmethod
    def results(self, results: Sequence[Result]) -> list[Json]: ...


class _OpenAI(Dialect):
    url_variable, usual_url = "OPENAI_BASE_URL", "https://api.openai.com/v1"
    key_variable, path = "OPENAI_API_KEY", "/chat/completions"

    def message(self, reply: Json) -> Any:
        message = dig(_first_choice(reply), "message")
        if not isinstance(message, dict):
            return None
        # Servers send empty fields, such as `"tool_calls": []`, that they would not take back.
        return {"content": None} | {key: value for key, value in message.items() if value}

    def was_cut(self, reply: Json) -> bool:
        return bool(dig(_first_choice(reply), "finish_reason") == "length")

    def results(self, results: Sequence[Result]) -> list[Json]:
        return [
            {"role": "tool", "tool_call_id": call.id, "content": text} for call, text, _ in results
        ]


class _Anthropic(Dialect):
    url_variable, usual_url = "ANTHROPIC_BASE_URL", "https://api.anthropic.com"
    key_variable, path = "ANTHROPIC_API_KEY", "/v1/messages"
    needed_cap = 4_096

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def request(self, messages: list[Json], tools: Sequence[ToolSchema]) -> Json:
        body: Json = {"messages": [m for m in messages if m.get("role") != "system"]}
        if system := [plain_text(m["content"]) for m in messages if m.get("role") == "system"]:
            body["system"] = "\n\n".join(system)
        if tools:
            body["tools"] = [
                {"name": name, "description": description, "input_schema": parameters}
                for name, description, parameters in tools
            ]
        return body

    def text(self, message: Any) -> str:
        blocks = objects(dig(message, "content"))
        return "".join(str(block.get("text")) for block in blocks if block.get("type") == "text")

    def message(self, reply: Json) -> Any:
        return {"role": "assistant", "content": objects(reply.get("content"))}

    def was_cut(self, reply: Json) -> bool:
        return reply.get("stop_reason") == "max_tokens"

    def results(self, results: Sequence[Result]) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": failed}
            for call, text, failed in results
        ]
        return [{"role": "user", "content": blocks}]


class _Ollama(Dialect):
    url_variable, usual_url = "OLLAMA_HOST", "http://127.0.0.1:11434"
    key_variable, path = "OLLAMA_API_KEY", "/api/chat"

    def url(self, base_url: str | None) -> str:
        url = super().url(base_url)
        if "://" in url:
            return url
        host = url.removesuffix(self.path)  # OLLAMA_HOST is often a bare host, or host and port
        return f"http://{host}{'' if ':' in host else ':11434'}{self.path}"

    def request(self, messages: list[Json], tools: Sequence[ToolSchema]) -> Json:
        return super().request(messages, tools) | {"stream": False}

    def message(self, reply: Json) -> Any:
        return reply.get("message")

    def was_cut(self, reply: Json) -> bool:
        return reply.get("done_reason") == "length"

    def results(self, results: Sequence[Result]) -> list[Json]:
        return [
            {"role": "tool", "tool_name": call.tool, "content": text} for call, text, _ in results
        ]


DIALECTS: dict[str, Dialect] = {"openai": _OpenAI(), "anthropic": _Anthropic(), "ollama": _Ollama()}


def _first_choice(reply: Json) -> Json | None:
    return next(iter(objects(reply.get("choices"))), None)
