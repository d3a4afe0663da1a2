"""Ollama, with its native chat, generation and embeddings."""

from collections.abc import Iterator, Sequence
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
from ledger.providers.embeddings import Embeddings
from ledger.providers.provider import Provider, Sdk, ToolSchema

_GENERATED_KEYS = ("response", "thinking")


class OllamaChat(WireFormat):
    """The format of `/api/chat`."""

    path_end = "/api/chat"
    catalogue = ""
    framing = "lines"
    omits_cached_input = True
    history_key = "messages"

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

    def tools_off(self, body: Json) -> Json:
        return {"tools": []} if body.get("tools") else {}  # it has no tool_choice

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
            has_output=any(dig(body, "message", k) for k in ("content", "thinking", "tool_calls")),
        )

    def assembler(self, request: Json) -> Assembler:
        return _Lines()

    def stream_events(self, request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
        if "model" in reply:
            head = {key: reply[key] for key in ("model", "created_at", "message") if key in reply}
            yield head | {"done": False}
        if reply.get("error"):
            yield {"error": reply["error"]}
        elif reply.get("done"):
            yield reply | {"message": {"role": "assistant", "content": ""}}


class OllamaGenerate(OllamaChat):
    """The format of `/api/generate`, which has one prompt and no tools."""

    path_end = "/api/generate"

    def as_messages(self, body: Json) -> Json:
        said = {"role": "user", "content": body.get("prompt"), "images": body.get("images")}
        rest = {key: value for key, value in body.items() if key not in ("prompt", "images")}
        return rest | {"messages": [said]}

    def is_blank(self, reply: Json) -> bool:
        return reply.get("done_reason") == "stop" and not str(reply.get("response", "")).strip()

    def read_reply(self, body: Json) -> Reply:
        has_output = any(map(body.get, _GENERATED_KEYS))
        return super().read_reply(body)._replace(has_output=has_output)

    def assembler(self, request: Json) -> Assembler:
        return _GeneratedLines()

    def stream_events(self, request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
        if "model" in reply:
            keys = ("model", "created_at", *_GENERATED_KEYS)
            yield {key: reply[key] for key in keys if key in reply} | {"done": False}
        if reply.get("error"):
            yield {"error": reply["error"]}
        elif reply.get("done"):
            yield {key: reply[key] for key in reply if key != "thinking"} | {"response": ""}


class OllamaEmbeddings(Embeddings):
    """Ollama's native embeddings."""

    path_end = "/api/embed"
    catalogue = ""


class Ollama(Provider):
    """Ollama's native API."""

    name = "ollama"
    formats = (OllamaChat(), OllamaGenerate(), OllamaEmbeddings())
    free_paths = r"api/(show|pull|push|create|copy|blobs/[^/]+)"
    sdk = Sdk("ollama")
    url_variable, usual_url = "OLLAMA_HOST", "http://127.0.0.1:11434"
    key_variable = "OLLAMA_API_KEY"

    def url(self, base_url: str | None, path: str = "") -> str:
        host = super().url(base_url)
        if "://" not in host:  # OLLAMA_HOST is often a bare host, or host and port
            base_url = f"http://{host}" if ":" in host else f"http://{host}:11434"
        return super().url(base_url, path)

    def chat_path(self, model: str) -> str:
        return OllamaChat.path_end

    def request(self, model: str, messages: list[Json], tools: Sequence[ToolSchema]) -> Json:
        return super().request(model, messages, tools) | {"stream": False}

    def recognises(self, request: Json, reply: Any) -> bool:
        return request.get("stream") is False and not dig(reply, "choices")

    def message(self, reply: Json) -> Any:
        return reply.get("message")

    def was_cut(self, reply: Json) -> bool:
        return reply.get("done_reason") == "length"

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        return [{"role": "tool", "tool_name": r.name, "content": r.content} for r in results]

    def error_body(self, status: int, code: str, message: str) -> Json:
        return {"error": message}

    def error_event(self, body: bytes, content_type: str) -> bytes | None:
        return super().error_event(body, content_type) or body + b"\n"


class _Lines(Assembler):
    """Builds a reply from its stream's lines."""

    def __init__(self) -> None:
        self._last: Json = {}
        self._message: Json = {"role": "assistant", "content": ""}

    def has_tool_call(self, event: Json) -> bool:
        return bool(dig(event, "message", "tool_calls"))

    def take(self, event: Json) -> StreamState:
        self._last |= event
        for key in ("content", "thinking", "tool_calls"):
            if part := dig(event, "message", key):
                self._message[key] = self._message[key] + part if key in self._message else part
        return StreamState.DONE if event.get("done") or event.get("error") else StreamState.MORE

    def body(self, *, closed: bool) -> Json:
        return {**self._last, "message": self._message}


class _GeneratedLines(Assembler):
    """Builds a reply of `/api/generate` from its stream's lines."""

    def __init__(self) -> None:
        self._reply: Json = {}

    def take(self, event: Json) -> StreamState:
        joined = {
            key: self._reply.get(key, "") + (text(event[key]) or "")
            for key in _GENERATED_KEYS
            if key in event
        }
        self._reply |= event | joined
        return StreamState.DONE if event.get("done") or event.get("error") else StreamState.MORE

    def body(self, *, closed: bool) -> Json:
        return dict(self._reply)


def _tools_of(message: Any) -> Iterator[AskedTool]:
    for call in objects(dig(message, "tool_calls")):
        name = text(dig(call, "function", "name")) or ""
        yield AskedTool(None, name, dig(call, "function", "arguments"))
