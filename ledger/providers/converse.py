"""Amazon Bedrock's Converse format."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ledger.log.parsed_item import ParsedItem, once_per_item
from ledger.prices import Variant
from ledger.providers import aws_frames
from ledger.providers.anthropic import Messages, capped
from ledger.providers.base import (
    Assembler,
    Json,
    Reply,
    RequestInfo,
    ToolResult,
    count,
    dig,
    objects,
    positive,
    settings,
    text,
    usage_of,
)
from ledger.providers.converse_stream import ConverseEvents, events_of, is_client_call
from ledger.providers.messages import is_blank
from ledger.providers.named_in_path import NamedInPath

_MODEL_FIELDS = "additionalModelRequestFields"
_THINKING_KEYS = ("thinking", "reasoning_config")
_MEDIA = ("image", "document", "video", "audio")
_TOOL_BLOCKS = ("toolUse", "toolResult", "toolAddition", "toolRemoval")


class Converse(NamedInPath):
    """The format of `/model/ID/converse` and `/model/ID/converse-stream`."""

    path_end = "/converse"
    path_pattern = r"/model/(?P<model>.+)/converse(?P<stream>-stream)?$"
    catalogue = "aws"
    framing = "aws"
    caches_unasked = False
    history_key = "messages"

    def read_request(self, body: Json) -> RequestInfo:
        caps = (dig(body, "inferenceConfig", "maxTokens"), dig(body, _MODEL_FIELDS, "max_tokens"))
        tools = objects(dig(body, "toolConfig", "tools"))
        own_fields = Messages().read_request(settings(body.get(_MODEL_FIELDS)))
        return RequestInfo(
            output_cap=max(filter(None, map(positive, caps)), default=None),
            streamed=bool(self._named["stream"]),
            variant=_tier(body) or (),
            server_tools=own_fields.server_tools or any("systemTool" in tool for tool in tools),
            has_unseen_input=":prompt/" in self._named["model"],
        )

    def is_blank(self, reply: Json) -> bool:
        content = _blocks(dig(reply, "output", "message", "content"))
        return is_blank({"content": content, "stop_reason": reply.get("stopReason")})

    def as_messages(self, body: Json) -> Json:
        declared = objects(dig(body, "toolConfig", "tools"))
        choice = settings(dig(body, "toolConfig", "toolChoice"))
        own_fields = settings(body.get(_MODEL_FIELDS))
        common = {
            "model": self._named["model"],
            "system": _blocks(body.get("system")),
            "messages": list(map(_common_message, objects(body.get("messages")))),
            "tools": [
                *(tool.get("toolSpec") or tool for tool in declared if "cachePoint" not in tool),
                *objects(own_fields.get("tools")),
            ],
            "tool_choice": next(({"type": k, **settings(v)} for k, v in choice.items()), None),
            "output_config": body.get("outputConfig"),
            "prompt_variables": body.get("promptVariables"),
        }
        return own_fields | {key: value for key, value in common.items() if value}

    def read_results(self, body: Json) -> Iterator[ToolResult]:
        return Messages().read_results(self.as_messages(body))

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        if cap is None:
            return {}
        config, fields = settings(body.get("inferenceConfig")), settings(body.get(_MODEL_FIELDS))
        own = self.read_request(body).output_cap
        if own is not None and own <= cap:
            return {}
        lowered = {"max_tokens": cap} if "max_tokens" in fields else {}
        for key in _THINKING_KEYS:
            if thinking := capped({"thinking": fields.get(key)}, cap).get("thinking"):
                lowered[key] = thinking
        changes = {"inferenceConfig": config | {"maxTokens": cap}}
        return changes | ({_MODEL_FIELDS: fields | lowered} if lowered else {})

    def tools_off(self, body: Json) -> Json:
        """No setting forbids tools, and earlier calls need their tools declared. So both go."""
        if not body.get("toolConfig"):
            return {}
        messages = [
            message | {"content": list(_in_words(message.get("content")))}
            for message in objects(body.get("messages"))
        ]
        return {"toolConfig": None, "messages": messages}

    def read_reply(self, body: Json) -> Reply:
        usage, content = settings(body.get("usage")), dig(body, "output", "message", "content")
        # Here `inputTokens` leaves out the cache's reads and writes.
        read, written = (
            count(usage.get(f"cache{kind}InputTokens"))
            or count(usage.get(f"cache{kind}InputTokenCount"))
            or 0
            for kind in ("Read", "Write")
        )
        fresh, guardrail = count(usage.get("inputTokens")), dig(body, "trace", "guardrail")
        is_blocked = body.get("stopReason") == "guardrail_intervened"
        long_writes = (w for w in objects(usage.get("cacheDetails")) if w.get("ttl") == "1h")
        is_optimized = dig(body, "performanceConfig", "latency") == "optimized"
        hosted = (dig(block, "toolUse", "type") == "server_tool_use" for block in objects(content))
        return Reply(
            usage=usage_of(
                None if fresh is None else fresh + read + written,
                usage.get("outputTokens"),
                read,
                written,
            ),
            tools=Messages().read_reply({"content": _blocks(content)}).tools,
            served_model=text(dig(body, "trace", "promptRouter", "invokedModelId")),
            variant=_tier(body),
            extras={
                "cache_write_1h": sum(positive(w.get("inputTokens")) or 0 for w in long_writes),
                "guardrail": int(is_blocked or bool(guardrail)),
                "optimized_latency": int(is_optimized),
                "system_tool_calls": sum(hosted),
            },
            error=body.get("error"),
            is_unbilled=is_blocked and not dig(guardrail, "outputAssessments"),
            has_output=bool(content) and not is_blocked,
        )

    def completed(self, reply: Reply, request: Json, headers: Mapping[str, str]) -> Reply:
        """A guardrail that lets all pass shows in the reply only if its trace is on."""
        if not dig(request, "guardrailConfig", "guardrailIdentifier"):
            return reply
        return reply._replace(extras={**reply.extras, "guardrail": 1})

    def assembler(self, request: Json) -> Assembler:
        return ConverseEvents()

    def write_stream(self, request: Json, reply: Json, *, is_whole: bool) -> Iterator[bytes]:
        for name, event in events_of(reply, is_whole=is_whole):
            yield aws_frames.event_frame(name, event)
        if reply.get("error"):
            yield aws_frames.exception_frame(settings(reply["error"]))


def _tier(body: Json) -> Variant | None:
    chosen = text(dig(body, "serviceTier", "type"))
    return None if chosen is None else (("service_tier", chosen),)


@once_per_item
def _common_message(message: Json) -> Json:
    return ParsedItem({"role": message.get("role"), "content": _blocks(message.get("content"))})


def _blocks(content: Any) -> list[Json]:
    """As Anthropic's blocks, and without the cache marks, which move from request to request."""
    return [_block(block) for block in objects(content) if "cachePoint" not in block]


def _block(block: Json) -> Json:
    if "text" in block:
        return {"type": "text", "text": block["text"]}
    if "json" in block:
        return {"type": "text", "text": json.dumps(block["json"], ensure_ascii=False)}
    if call := settings(block.get("toolUse")):
        return {
            "type": "tool_use" if is_client_call(call) else "server_tool_use",
            "id": call.get("toolUseId"),
            "name": call.get("name"),
            "input": call.get("input"),
        }
    if result := settings(block.get("toolResult")):
        return {
            "type": "tool_result",
            "tool_use_id": result.get("toolUseId"),
            "content": _blocks(result.get("content")),
            # Frameworks say "success" of any result that they have, so only an error is a mark.
            "is_error": True if result.get("status") == "error" else None,
        }
    if thought := settings(block.get("reasoningContent")):
        if "redactedContent" in thought:
            return {"type": "redacted_thinking", "data": thought["redactedContent"]}
        return {"type": "thinking", **settings(thought.get("reasoningText"))}
    if (guarded := settings(block.get("guardContent"))).get("image"):
        return _block(guarded)
    kind = next((kind for kind in _MEDIA if kind in block), None)
    return block if kind is None else {**settings(block[kind]), "type": kind}


def _in_words(content: Any) -> Iterator[Json]:
    """A message's blocks, with each tool call and result as text."""
    for block in objects(content):
        if result := settings(block.get("toolResult")):
            said = {key: value for key, value in result.items() if key != "content"}
            yield {"text": json.dumps({"toolResult": said}, ensure_ascii=False)}
            yield from _in_words(result.get("content"))
        elif any(key in block for key in (*_TOOL_BLOCKS, "json")):
            yield {"text": json.dumps(block.get("json", block), ensure_ascii=False)}
        elif str(block.get("text")).strip():  # blank text is allowed only in a result
            yield block
