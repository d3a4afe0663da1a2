"""OpenAI, and the many servers that imitate it. Its formats have files of their own."""

import json
from collections.abc import Sequence
from typing import Any

from ledger.providers.base import Json, ToolResult, dig, objects
from ledger.providers.embeddings import Embeddings
from ledger.providers.openai_chat import ChatCompletions
from ledger.providers.openai_responses import Compaction, Responses
from ledger.providers.provider import Provider, Sdk, error_type


class OpenAI(Provider):
    """OpenAI's API. The driver speaks Chat Completions to it."""

    name = "openai"
    formats = (ChatCompletions(), Responses(), Compaction(), Embeddings())
    free_paths = (
        r"input_tokens|moderations|cancel"
        r"|files|file_batches|uploads|vector_stores|conversations|assistants|skills|threads"
        # An id, unlike an endpoint below a deployment with one of these names, is no plain word.
        r"|(uploads|vector_stores|conversations|assistants|skills)/(?![a-z]+$)[^/]+"
        r"(/(parts|complete|items|versions))?"
        r"|threads/[^/]+/messages"
    )
    sdk = Sdk("openai", "OpenAIError", has_copy=True, websocket_url_attribute="websocket_base_url")
    url_variable, usual_url = "OPENAI_BASE_URL", "https://api.openai.com/v1"
    key_variable = "OPENAI_API_KEY"

    def chat_path(self, model: str) -> str:
        return ChatCompletions.path_end

    def message(self, reply: Json) -> Any:
        message = dig(_first_choice(reply), "message")
        if not isinstance(message, dict):
            return None
        # Servers send empty fields, such as `"tool_calls": []`, that they would not take back.
        return {"content": None} | {key: value for key, value in message.items() if value}

    def was_cut(self, reply: Json) -> bool:
        return bool(dig(_first_choice(reply), "finish_reason") == "length")

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": r.id, "content": r.content} for r in results]

    def error_body(self, status: int, code: str, message: str) -> Json:
        error = {"message": message, "type": error_type(status), "param": None, "code": code}
        return {"error": error}

    def error_event(self, body: bytes, content_type: str) -> bytes | None:
        """OpenAI's SDKs raise for `error`. Vercel's also checks the fields of a Responses event."""
        error = json.loads(body)["error"]
        event = {**error, "type": "error", "sequence_number": 0, "error": error}
        return super().error_event(json.dumps(event).encode(), content_type)


def _first_choice(reply: Json) -> Json | None:
    return next(iter(objects(reply.get("choices"))), None)
