"""Ollama's native chat."""

from collections.abc import Iterator
from typing import Any

from ledger.providers.base import (
    AskedTool,
    Assembler,
    Json,
    Reply,
    RequestInfo,
    StreamState,
    ToolResult,
    WireFormat,
    dig,
    objects,
    positive,
    settings,
    text,
    usage_of,
)


class OllamaChat(WireFormat):
    path_end = "/api/chat"
    catalogue = ""
    framing = "lines"

    def read_request(self, body: Json) -> RequestInfo:
        cap = positive(dig(body, "options", "num_predict"))
        return RequestInfo(output_cap=cap, streamed=body.get("stream") is not False)

    def read_results(self, body: Json) -> Iterator[ToolResult]:
        # Results carry no id. They answer the calls before them by name, or else in order.
        unanswered: list[AskedTool] = []
        for message in objects(body.get("messages")):
            if message.get("role") == "assistant":
                unanswered = list(_tools_of(message))
            elif message.get("role") == "tool":
                name, arguments = text(message.get("tool_name")), None
                if tool := next((t for t in unanswered if name in (None, t.name)), None):
                    unanswered.remove(tool)
                    _, name, arguments = tool
                yield ToolResult(None, name, arguments, message.get("content"))

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        if cap is None:
            return {}
        return {"options": {**settings(body.get("options")), "num_predict": cap}}

    def read_reply(self, body: Json) -> Reply:
        # Ollama leaves out a count of zero, as for a prompt that was all in its cache.
        counts = [body.get(f"{key}_count") for key in ("prompt_eval", "eval", "prompt_eval_cached")]
        return Reply(
            usage=None if counts[:2] == [None, None] else usage_of(*(part or 0 for part in counts)),
            tools=tuple(_tools_of(body.get("message"))),
            served_model=text(body.get("model")),
            error=body.get("error"),
        )

    def assembler(self, request: Json) -> Assembler:
        return _Lines()


class _Lines(Assembler):
    def __init__(self) -> None:
        self._last: Json = {}
        self._message: Json = {"role": "assistant", "content": ""}

    def take(self, event: Json) -> StreamState:
        self._last |= event
        for key in ("content", "thinking", "tool_calls"):
            if part := dig(event, "message", key):
                self._message[key] = self._message[key] + part if key in self._message else part
        return StreamState.DONE if event.get("done") or event.get("error") else StreamState.MORE

    def body(self, *, closed: bool) -> Json:
        return {**self._last, "message": self._message}


def _tools_of(message: Any) -> Iterator[AskedTool]:
    for call in objects(dig(message, "tool_calls")):
        name = text(dig(call, "function", "name")) or ""
        yield AskedTool(None, name, dig(call, "function", "arguments"))
