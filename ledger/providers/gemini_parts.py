"""Read the turns and parts of a Gemini conversation.

Google's servers take each field in camelCase or snake_case, and one object in place of a list.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any

from ledger.log.parsed_item import ParsedItem, gather_once, map_once
from ledger.providers.base import (
    AskedTool,
    Json,
    ToolResult,
    dig,
    objects,
    plain_text,
    settings,
    text,
)

_CAPITAL = re.compile("[A-Z]")
# The key under which Google's SDKs and agents put a result that is no object.
_RESULT_KEYS = ("output", "result", "content")
_MEDIA_KEYS = ("inlineData", "fileData")


def key_in(holder: Any, name: str) -> str:
    """The spelling of a camelCase name that `holder` uses."""
    return (
        _snake(name) if name not in settings(holder) and _snake(name) in settings(holder) else name
    )


def field(value: Any, *path: str) -> Any:
    for name in path:
        value = settings(value).get(key_in(value, name))
    return value


def listed(value: Any, name: str) -> list[Json]:
    given = field(value, name)
    return [given] if isinstance(given, dict) else objects(given)


def whole_number(value: Any) -> Any:
    """A number may come as a string."""
    return int(value) if isinstance(value, str) and re.fullmatch("-?[0-9]{1,18}", value) else value


def tools_of(turn: Any) -> Iterator[AskedTool]:
    """The calls in a turn that the client is to run."""
    for part in listed(turn, "parts"):
        if isinstance(call := field(part, "functionCall"), dict):
            name = text(call.get("name")) or ""
            yield AskedTool(text(call.get("id")), name, call.get("args") or {})


def results_of(request: Json) -> Iterator[ToolResult]:
    """A result answers a call before it by id, or else the first unanswered one of its name."""
    unanswered: list[AskedTool] = []
    was_model = False
    for turn in listed(request, "contents"):
        is_model = turn.get("role") == "model"
        if is_model:  # a chat keeps each piece of a streamed reply as a turn of its own
            unanswered = [*(unanswered if was_model else ()), *tools_of(turn)]
        was_model = is_model
        for part in listed(turn, "parts"):
            if not isinstance(given := field(part, "functionResponse"), dict):
                continue
            call_id, name, arguments = text(given.get("id")), text(given.get("name")), None
            same_name = [tool for tool in unanswered if tool.name == name]
            if same_name:
                tool = next((tool for tool in same_name if tool.id == call_id), same_name[0])
                unanswered.remove(tool)
                call_id, arguments = call_id or tool.id, tool.arguments
            yield ToolResult(call_id, name, arguments, *_outcome(given.get("response")))


def last_results_of(request: Json, turns: int) -> list[ToolResult]:
    """The end of `results_of`, from the start of a reply that is at least `turns` from the end."""
    contents = listed(request, "contents")
    start = max(0, len(contents) - turns)
    while start and not contents[start].get("role") == "model" != contents[start - 1].get("role"):
        start -= 1
    return list(results_of({"contents": contents[start:]}))


def call_ids_of(request: Json) -> list[str | None]:
    """Every id that one of `results_of` can have: its own, or its call's."""
    return gather_once(_call_ids_in, listed(request, "contents"))


def _call_ids_in(turn: Json) -> list[str | None]:
    return [
        text(given.get("id"))
        for part in listed(turn, "parts")
        for name in ("functionCall", "functionResponse")
        if isinstance(given := field(part, name), dict)
    ]


def with_numbered_ids(request: Any) -> Any:
    """A request with its calls' ids numbered in order, as a client may make them up at random."""
    numbers: dict[str, int] = {}

    def numbered(part: Json) -> Json:
        return part | {
            key: part[key] | {"id": numbers.setdefault(call_id, len(numbers) + 1)}
            for key in (key_in(part, "functionCall"), key_in(part, "functionResponse"))
            if (call_id := text(dig(part, key, "id")))
        }

    turns = [
        turn | {"parts": list(map(numbered, listed(turn, "parts")))}
        for turn in listed(request, "contents")
    ]
    return request | {"contents": turns} if numbers else request


def media_kinds(request: Json) -> list[str]:
    """The first half of each attachment's media type, such as "audio"."""
    return gather_once(_media_kinds_in, listed(request, "contents"))


def _media_kinds_in(turn: Json) -> list[str]:
    return [kind for kind in map(_media_kind, listed(turn, "parts")) if kind is not None]


def as_messages(request: Json) -> Json:
    """A request's prompt in the shape of Anthropic's Messages, which the common readers know."""
    tools = [each for tool in listed(request, "tools") for each in _declared(tool)]
    config, calling = field(request, "generationConfig"), field(request, "toolConfig")
    calling = field(calling, "functionCallingConfig")
    allowed = field(calling, "allowedFunctionNames")
    choice: Json | None = None
    if str(field(calling, "mode")).upper() == "ANY":
        is_named = isinstance(allowed, list) and len(allowed) == 1
        choice = {"type": "tool", "name": allowed[0]} if is_named else {"type": "any"}
    shape = {
        "system": _blocks(field(request, "systemInstruction")),
        "tools": tools,
        "tool_choice": choice,
        "seed": field(config, "seed"),
        "output_format": field(config, "responseSchema") or field(config, "responseJsonSchema"),
        "cached_content": field(request, "cachedContent"),
        "messages": list(_messages(request)),
    }
    return {key: value for key, value in shape.items() if value}


def _messages(request: Json) -> Iterator[Json]:
    messages = map_once(_message, listed(request, "contents"))
    for role, turns in groupby(messages, itemgetter("role")):
        if len(alike := list(turns)) > 1 and role == "assistant":
            yield {"role": role, "content": [block for each in alike for block in each["content"]]}
        else:
            yield from alike


def _message(turn: Json) -> Json:
    role = "assistant" if turn.get("role") == "model" else "user"
    return ParsedItem({"role": role, "content": _blocks(turn)})


def _blocks(turn: Any) -> list[Json]:
    return [_block(part) for part in listed(turn, "parts")]


def _block(part: Json) -> Json:
    signature = field(part, "thoughtSignature")
    signed = {"signature": signature} if signature else {}
    if isinstance(call := field(part, "functionCall"), dict):
        return {"type": "tool_use", "name": call.get("name"), "input": call.get("args")} | signed
    if isinstance(result := field(part, "functionResponse"), dict):
        return {
            "type": "tool_result",
            "tool_use_id": result.get("id"),
            "name": result.get("name"),
            "response": result.get("response"),
            "content": _blocks(result),
        }
    if (kind := _media_kind(part)) is not None:
        source = next(filter(None, (field(part, key) for key in _MEDIA_KEYS)))
        return {"type": "image" if kind == "image" else "file", "source": source} | signed
    return {"type": "text", "text": part["text"]} | signed if "text" in part else part


def _media_kind(part: Json) -> str | None:
    media = next(filter(None, (field(part, key) for key in _MEDIA_KEYS)), None)
    # Only a link to a video needs no type.
    return media and (text(field(media, "mimeType")) or "video").partition("/")[0].lower()


def _declared(tool: Json) -> Iterator[Json]:
    yield from (each | {"type": "function"} for each in listed(tool, "functionDeclarations"))
    for key, value in tool.items():
        if key != key_in(tool, "functionDeclarations") and value is not None:
            yield {"type": _snake(key), "settings": value}


def _outcome(response: Any) -> tuple[object, bool | None]:
    """A result without its wrapper, and True if it is given as an error."""
    if not isinstance(response, dict):
        return response, None
    if error := response.get("error"):
        return error if len(response) == 1 else response, True
    if len(response) == 1 and (key := next(iter(response))) in _RESULT_KEYS:
        return plain_text(response[key]), None
    return response, None


@lru_cache(maxsize=256)
def _snake(name: str) -> str:
    return _CAPITAL.sub(lambda capital: f"_{capital[0].lower()}", name)
