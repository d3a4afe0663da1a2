"""Anthropic, and its Messages format."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from ledger.log.parsed_item import gather_once
from ledger.prices import BilledUsage, Variant
from ledger.providers.base import (
    AskedTool,
    Assembler,
    Json,
    Reply,
    RequestInfo,
    StreamState,
    ToolResult,
    WireFormat,
    count,
    dig,
    largest_counts,
    objects,
    plain_text,
    positive,
    settings,
    text,
    usage_of,
    variant_of,
)
from ledger.providers.provider import Provider, Sdk, ToolSchema, error_type
from projections.money import Usage
from projections.values import label

GUARDRAIL_ACTION = "amazon-bedrock-guardrailAction"  # Bedrock adds it to a reply, or to any event

_LEAST_THINKING_BUDGET = 1_024
# Tools that the agent runs itself, by the start of their type.
_CLIENT_TOOLS = ("custom", "bash_", "browser_", "computer_", "memory_", "text_editor_", "wait_")
# The kinds of iteration in which a model works on the reply itself.
_TURNS = ("message", "fallback_message")


class Messages(WireFormat):
    """The format of `/v1/messages`."""

    path_end = "/v1/messages"
    catalogue = "anthropic"
    caches_unasked = False
    history_key = "messages"

    def read_request(self, body: Json) -> RequestInfo:
        hosted = [
            tool
            for tool in _declared_tools(body)
            if not str(tool.get("type") or "custom").startswith(_CLIENT_TOOLS)
        ]
        searches = sum(
            positive(tool.get("max_uses")) or 1
            for tool in hosted
            if str(tool["type"]).startswith("web_search")
        )
        edits = objects(dig(body, "context_management", "edits"))
        compacts = body.get("compaction") or any("compact" in str(e.get("type")) for e in edits)
        caps = [positive(each.get("max_tokens")) for each in (body, *_fallbacks(body))]
        return RequestInfo(
            output_cap=0 if body.get("max_tokens") == 0 else caps[0] and max(filter(None, caps)),
            streamed=bool(body.get("stream")),
            variant=variant_of(body, "speed") or (),
            server_tools=bool(
                hosted or compacts or body.get("mcp_servers") or body.get("fallbacks")
            ),
            fees={"web_searches": searches} if searches else {},
            has_unseen_input=bool(body.get("thread")),
        )

    def read_results(self, body: Json) -> Iterator[ToolResult]:
        asked: dict[str | None, AskedTool] = {}
        for message in objects(body.get("messages")):
            asked |= {tool.id: tool for tool in _tools_of(message)}
            for block in objects(message.get("content")):
                if block.get("type") == "tool_result" and block.get("status") != "running":
                    call_id = text(block.get("tool_use_id"))
                    _, name, arguments = asked.get(call_id, (None, None, None))
                    content = plain_text(block.get("content"))
                    status = text(block.get("status"))
                    failed = block.get("is_error") if status is None else status == "failed"
                    yield ToolResult(call_id, name, arguments, content, failed)

    def tools_off(self, body: Json) -> Json:
        has_tools = body.get("tools") or body.get("mcp_servers")
        return {"tool_choice": {"type": "none"}} if has_tools else {}

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        if cap is None:
            return {}
        changes = capped(body, cap)
        if fallbacks := _fallbacks(body):
            # What a fallback leaves out, it has from the request.
            inherited = {key: body.get(key) for key in ("max_tokens", "thinking")}
            changes["fallbacks"] = [each | capped(inherited | each, cap) for each in fallbacks]
        return changes

    def read_reply(self, body: Json) -> Reply:
        usage = body.get("usage")
        parts = _work(settings(usage))
        total = _usage(parts)
        shares = _shares(parts, variant_of(usage, "speed")) if total else ()
        extras = {
            "web_searches": max(0, _sum([usage], "server_tool_use", "web_search_requests")),
            "us_only_inference": int(dig(usage, "inference_geo") == "us"),
        }
        return Reply(
            usage=total,
            tools=tuple(_tools_of(body)),
            id=text(body.get("id")),
            served_model=text(body.get("model")),
            variant=variant_of(usage, "speed"),
            extras=extras if shares else extras | _long_writes(parts, [usage]),
            shares=shares,
            error=body.get("error"),
            has_output=bool(body.get("content")),
        )

    def assembler(self, request: Json) -> Assembler:
        return _Events()

    def stream_events(self, request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
        usage = reply.get("usage") or {"input_tokens": 0, "output_tokens": 0}
        stop = {key: value for key, value in reply.items() if key.startswith("stop_")}
        head = {key: value for key, value in reply.items() if key != "error"} | dict.fromkeys(stop)
        if reply.get("id") or reply.get("content"):
            start: Json = head | {"content": [], "usage": usage | {"output_tokens": 0}}
            yield {"type": "message_start", "message": start}
        for index, block in enumerate(objects(reply.get("content"))):
            empty, deltas = dict(block), []
            for key in ("text", "thinking", "signature"):
                if isinstance(block.get(key), str):
                    empty[key] = ""
                    deltas.append({"type": f"{key}_delta", key: block[key]})
            for citation in objects(block.get("citations")):
                empty["citations"] = []
                deltas.append({"type": "citations_delta", "citation": citation})
            if block.get("input"):
                empty["input"] = {}
                deltas.append(
                    {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                )
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        if reply.get("error"):
            yield {"type": "error", "error": reply["error"]}
        elif is_whole:
            yield {"type": "message_delta", "delta": stop, "usage": usage}
            yield {"type": "message_stop"}


class Anthropic(Provider):
    """Anthropic's API."""

    name = "anthropic"
    formats: ClassVar[tuple[WireFormat, ...]] = (Messages(),)
    free_paths = r"count[_-]tokens(:rawPredict)?|oauth2?/token|cancel|files|skills"
    sdk = Sdk("anthropic", "AnthropicError", has_copy=True)
    url_variable, usual_url = "ANTHROPIC_BASE_URL", "https://api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"
    needed_cap = 4_096

    def chat_path(self, model: str) -> str:
        return Messages.path_end

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def request(self, model: str, messages: list[Json], tools: Sequence[ToolSchema]) -> Json:
        body: Json = {
            "model": model,
            "messages": [m for m in messages if m.get("role") != "system"],
        }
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

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": r.id, "content": r.content, "is_error": r.failed}
            for r in results
        ]
        return [{"role": "user", "content": blocks}]

    def recognises(self, request: Json, reply: Any) -> bool:
        has_our_tools = any("input_schema" in tool for tool in objects(request.get("tools")))
        return has_our_tools or "system" in request or dig(reply, "content") is not None

    def read_tool(self, declared: Any) -> ToolSchema:
        return super().read_tool(declared)._replace(parameters=declared.get("input_schema"))

    def error_body(self, status: int, code: str, message: str) -> Json:
        return {"type": "error", "error": {"type": error_type(status), "message": message}}


class _Events(Assembler):
    """Builds a message from its stream's events."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._guardrail: Json = {}
        self._blocks: dict[Any, Json] = {}
        self._inputs: dict[Any, str] = {}
        self._has_last_usage = self._has_counted_output = False

    def has_tool_call(self, event: Json) -> bool:
        blocks = [event.get("content_block"), *objects(dig(event, "message", "content"))]
        return any(dig(block, "type") == "tool_use" for block in blocks)

    def take(self, event: Json) -> StreamState:
        index = event.get("index")
        if GUARDRAIL_ACTION in event:
            self._guardrail[GUARDRAIL_ACTION] = event[GUARDRAIL_ACTION]
        match "error" if event.get("error") else event.get("type"):
            case "ping":
                return StreamState.KEEP_ALIVE
            case "message_start":
                self._message = event["message"]
            case "content_block_start":
                self._keep_call_at(index, event["content_block"])
                self._blocks[index] = block = event["content_block"]
                if block.get("type") == "fallback":  # `message_start` named the one that declined
                    self._message["model"] = dig(block, "to", "model")
            case "content_block_delta":
                self._take_delta(index, event["delta"])
            case "message_delta":
                usage = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                self._message |= event.get("delta") or {}
                earlier = self._message.get("usage") or {}
                # With iterations, the top level is only the last of them, and may be smaller.
                self._message["usage"] = (
                    earlier | usage if usage.get("iterations") else largest_counts(earlier, usage)
                )
                self._has_counted_output |= bool(usage.get("output_tokens"))
                if self._message.get("stop_reason"):
                    is_counted = self._has_counted_output or not self._blocks
                    self._has_last_usage = "output_tokens" in usage and is_counted
                    return StreamState.CLOSING
            case "message_stop":
                return StreamState.DONE
            case "error":
                self._message["error"] = event.get("error") or event
                return StreamState.DONE
        return StreamState.MORE

    def early_usage(self) -> Json | None:
        return {"output_tokens": 0} | settings(self._message.get("usage"))

    def body(self, *, closed: bool) -> Json:
        for index, arguments in self._inputs.items():
            with suppress(ValueError):  # empty for a tool without arguments, or cut short
                self._blocks[index]["input"] = json.loads(arguments)
        content = [*objects(self._message.get("content")), *self._blocks.values()]
        usage = self._message.get("usage") if self._has_last_usage else None
        return {**self._message, **self._guardrail, "content": content, "usage": usage}

    def _keep_call_at(self, index: Any, successor: Json) -> None:
        """Some servers use an index again, and a client runs the call that had it before too."""
        block = self._blocks.get(index, {})
        if block.get("type") == "tool_use" and block.get("id") != successor.get("id"):
            self._blocks[moved := object()] = self._blocks.pop(index)
            self._inputs[moved] = self._inputs.pop(index, "")

    def _take_delta(self, index: Any, delta: Json) -> None:
        block = self._blocks[index]
        for key, part in delta.items():
            if key == "partial_json":
                self._inputs[index] = self._inputs.get(index, "") + part
            elif key == "citation":
                block["citations"] = [*(block.get("citations") or ()), part]
            elif key != "type" and isinstance(part, str):
                block[key] = (block.get(key) or "") + part


def _declared_tools(body: Json) -> Iterator[Json]:
    yield from objects(body.get("tools"))
    yield from gather_once(_added_tools, objects(body.get("messages")))


def _added_tools(message: Json) -> list[Json]:
    added = (b for b in objects(message.get("content")) if b.get("type") == "tool_addition")
    return objects([dig(block, "tool", "definition") for block in added])


def _fallbacks(body: Json) -> list[Json]:
    return objects(body.get("fallbacks"))


def capped(attempt: Json, cap: int) -> Json:
    """The keys to change in a request, or in one of its fallbacks."""
    own, thinking = count(attempt.get("max_tokens")), settings(attempt.get("thinking"))
    if own is not None and 0 <= own <= cap:
        return {}
    changes: Json = {"max_tokens": cap}
    if (count(thinking.get("budget_tokens")) or -1) >= cap:
        # The budget must stay below the cap. A quarter is left for the answer where it can be.
        budget = max(_LEAST_THINKING_BUDGET, cap * 3 // 4)
        lowered = {**thinking, "budget_tokens": budget}
        changes["thinking"] = lowered if budget < cap else {"type": "disabled"}
    return changes


def _work(usage: Json) -> list[Json]:
    """All that is billed. The top level leaves out compaction, advisors and declined attempts."""
    parts = objects(usage.get("iterations"))
    turns = [part for part in parts if part.get("type") in _TURNS]
    if turns and _sum(turns, "output_tokens") >= _sum([usage], "output_tokens"):
        return parts
    return [usage, *(part for part in parts if part.get("type") not in _TURNS)]


def _shares(parts: list[Json], served: Variant | None) -> tuple[BilledUsage, ...]:
    """Split the work by model. The requested one goes unnamed, as it may be known by an alias."""
    substitutes = [part.get("model") for part in parts if part.get("type") == "fallback_message"]
    first = next((part.get("model") for part in parts if part.get("type") == "message"), None)
    by_model: dict[str | None, list[Json]] = {}
    for part in parts:
        model = text(part.get("model"))
        is_requested = part.get("type") == "message" and model == first and model not in substitutes
        by_model.setdefault(None if is_requested else model and label(model), []).append(part)
    if set(by_model) == {None}:
        return ()

    def variant(model: str | None, work: list[Json]) -> Variant | None:
        if work[0].get("type") == "advisor_message":
            return ()
        return None if substitutes and model not in substitutes else served

    return tuple(
        BilledUsage(_usage(work), model, variant(model, work), _long_writes(work))
        for model, work in by_model.items()
    )


def _long_writes(*reports: list[Any]) -> dict[str, int]:
    """An iteration need not break its cache writes down, even where the top level does."""
    counts = (_sum(parts, "cache_creation", "ephemeral_1h_input_tokens") for parts in reports)
    return {"cache_write_1h": max(0, *counts)}


def _tools_of(message: Json) -> Iterator[AskedTool]:
    for block in objects(message.get("content")):
        if block.get("type") == "tool_use":
            yield AskedTool(
                text(block.get("id")), text(block.get("name")) or "", block.get("input")
            )


def _sum(parts: list[Any], *path: str) -> int:
    return sum(count(dig(part, *path)) or 0 for part in parts)


def _usage(parts: list[Any]) -> Usage | None:
    first = usage_of(dig(parts[0], "input_tokens"), dig(parts[0], "output_tokens"))
    if first is None:
        return None
    # Here `input_tokens` leaves out the cache's reads and writes.
    read, written = (
        _sum(parts, "cache_read_input_tokens"),
        _sum(parts, "cache_creation_input_tokens"),
    )
    fresh = _sum(parts, "input_tokens")
    return usage_of(fresh + read + written, _sum(parts, "output_tokens"), read, written)
