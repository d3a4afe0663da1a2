"""Tell what a request or a reply says from the fields that a provider wraps around it."""

from collections.abc import Collection
from typing import Any

# Beside one of these, a field is the provider's. Elsewhere "id" may be an order's.
_MARKS = frozenset(
    {"role", "type", "object", "choices", "message", "function", "model", "messages"}
    | {"stopReason", "toolUseId"}
    | {"candidates", "finishReason", "thoughtSignature", "traceId", "user_prompt_id", "contents"}
)
_IDS_AND_TIMES = frozenset({
    "responseId", "traceId", "user_prompt_id", "session_id", "thoughtSignature", "createTime",
    "usageMetadata", "avgLogprobs", "chunkLayout",
    "id", "call_id", "tool_call_id", "tool_use_id", "item_id", "previous_response_id",
    "system_fingerprint", "signature", "encrypted_content", "obfuscation", "usage", "timings",
    "created", "created_at", "completed_at",
    "total_duration", "load_duration", "prompt_eval_duration", "eval_duration",
    "toolUseId", "metrics",
})  # fmt: skip
_LABELS = frozenset(
    {"role", "type", "object", "index", "finish_reason", "stop_reason"}
    | {"stopReason", "finishReason"}
)
NOT_COMPARED = _IDS_AND_TIMES
# An id is worth finding, as when a provider's support asks about a reply.
NOT_SEARCHED = _LABELS | {name for name in _IDS_AND_TIMES if not name.endswith(("id", "Id"))}


def without(fields: Collection[str], value: Any) -> Any:
    """A request or reply less some of the provider's fields. A tool's input stays whole."""
    if isinstance(value, list):
        return [without(fields, item) for item in value]
    if not isinstance(value, dict):
        return value
    is_envelope = not _MARKS.isdisjoint(value)
    return {
        key: _inside(fields, key, item)
        for key, item in value.items()
        if not (is_envelope and key in fields)
    }


def _inside(fields: Collection[str], key: str, item: Any) -> Any:
    if key in ("functionCall", "functionResponse") and isinstance(item, dict):
        return {name: part for name, part in item.items() if name not in fields}
    return item if _is_tool_data(key, item) else without(fields, item)


def _is_tool_data(key: str, value: object) -> bool:
    if key == "content" and isinstance(value, dict) and "parts" in value:  # a turn of Gemini's
        return False
    return isinstance(value, dict) and key in (
        "input",
        "arguments",
        "content",
        "parameters",
        "input_schema",
        "inputSchema",
        "json",
    )
