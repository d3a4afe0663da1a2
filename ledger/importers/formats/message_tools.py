"""Find tool calls and their results in messages, whichever library wrote them.

These messages are content, so a part of an unexpected shape is passed over and is no error.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ledger.importers.formats.json_node import Node

_HOLDERS = ("choices", "candidates", "messages", "contents", "message", "input", "output")
_PARTS = ("content", "parts")
_CALL_TYPES = ("tool_call", "tool-call", "tool_use", "function_call", "custom_tool_call")
_CALL_KEYS = ("tool_calls", "toolCalls", "function_call", "functionCall")
_RESULT_TYPES = (
    *("tool_call_response", "tool_result", "tool-result"),
    *("function_call_output", "custom_tool_call_output"),
)
_IDS = ("tool_call_id", "tool_use_id", "toolCallId", "call_id", "id")


class Asked(NamedTuple):
    """A tool call in a reply."""

    id: str | None
    name: str
    arguments: object


class Answer(NamedTuple):
    """A tool's result in a prompt."""

    id: str | None
    result: object
    failed: bool | None


def asked_in(reply: object) -> Iterator[Asked]:
    for part in _objects(reply):
        if part.get("type") in _CALL_TYPES:
            yield from calls_in(part)
        elif listed := Node(part).first(*_CALL_KEYS).parsed():
            yield from calls_in(listed)
        else:
            for key in (*_HOLDERS, *_PARTS):
                yield from asked_in(part.get(key))


def calls_in(listed: object) -> Iterator[Asked]:
    """The tool calls in a list that holds nothing else."""
    for item in _objects(listed):
        call = next(_objects(item.get("tool_call")), item)
        body = Node(next(_objects(call.get("function")), call))
        if isinstance(name := body.first("name", "toolName").value, str) and name:
            yield Asked(_id(call), name, body.first("arguments", "input", "args").parsed())


def answers_in(prompt: object) -> Iterator[Answer]:
    for part in _objects(prompt):
        if part.get("type") in _RESULT_TYPES:
            result = Node(part).first("response", "result", "output", "content").value
            yield Answer(_id(part), result, True if part.get("is_error") is True else None)
        elif isinstance(own := part.get("function_response", part.get("functionResponse")), dict):
            yield Answer(_id(own), own.get("response"), None)
        elif inner := [a for key in (*_HOLDERS, *_PARTS) for a in answers_in(part.get(key))]:
            yield from inner
        elif part.get("role") in ("tool", "function"):
            yield Answer(_id(part), Node(part).first(*_PARTS).value, None)


def _objects(value: object) -> Iterator[dict[str, Any]]:
    return (one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict))


def _id(part: dict[str, Any]) -> str | None:
    return next((part[key] for key in _IDS if isinstance(part.get(key), str) and part[key]), None)
