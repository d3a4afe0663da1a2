"""Turn a stored reply back into a stream. The log keeps the whole, so each part comes at once."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from ledger.providers.base import Json, WireFormat, dig, objects

_RESPONSE_ENDS = ("completed", "incomplete", "failed")


def frames(wire: WireFormat, request: Json, reply: Json, *, is_whole: bool) -> Iterator[bytes]:
    """A reply that was not whole stops where it stopped."""
    for event in _EVENTS[wire.path_end](request, reply, is_whole):
        data = event if isinstance(event, str) else json.dumps(event)
        name = f"event: {event['type']}\n" if dig(event, "type") else ""
        yield (f"{name}data: {data}\n\n" if wire.framing == "sse" else f"{data}\n").encode()


def _chat(request: Json, reply: Json, is_whole: bool) -> Iterator[Json | str]:
    head = {key: value for key, value in reply.items() if key not in ("usage", "error")}
    head["object"] = "chat.completion.chunk"
    for choice in objects(reply.get("choices")):
        delta, place = dict(choice["message"]), {"index": choice["index"], "finish_reason": None}
        calls = objects(delta.pop("tool_calls", None))
        for part in delta, *({"tool_calls": [{**c, "index": i}]} for i, c in enumerate(calls)):
            yield head | {"choices": [place | {"delta": part}]}
        if reason := choice.get("finish_reason"):
            yield head | {"choices": [place | {"delta": {}, "finish_reason": reason}]}
    if reply.get("error"):
        yield {"error": reply["error"]}
    elif is_whole:
        if reply.get("usage") and dig(request, "stream_options", "include_usage"):
            yield head | {"choices": [], "usage": reply["usage"]}
        yield "[DONE]"


def _messages(request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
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
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    if reply.get("error"):
        yield {"type": "error", "error": reply["error"]}
    elif is_whole:
        yield {"type": "message_delta", "delta": stop, "usage": usage}
        yield {"type": "message_stop"}


def _responses(request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
    begun: Json = reply | {"status": "in_progress", "output": [], "usage": None, "error": None}
    events: list[Json] = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(objects(reply.get("output"))):
        place = {"output_index": index, "item_id": item.get("id")}
        events += ({**place, **event, "type": f"response.{kind}"} for kind, event in _item(item))
    status = reply.get("status")
    if reply.get("error") and status != "failed":
        is_bare = dig(reply, "error", "type") == "error"
        events.append(reply["error"] if is_bare else {"type": "error", "error": reply["error"]})
    elif is_whole or status in _RESPONSE_ENDS:
        end = status if status in _RESPONSE_ENDS else "completed"
        events.append({"type": f"response.{end}", "response": reply})
    return (event | {"sequence_number": number} for number, event in enumerate(events))


def _item(item: Json) -> Iterator[tuple[str, Json]]:
    grown: dict[Any, Json] = {
        "message": {"content": []},
        "reasoning": {"summary": []},
        "function_call": {"arguments": ""},
    }
    kind = item.get("type")
    yield "output_item.added", {"item": item | grown.get(kind, {})}
    if kind == "function_call":
        yield "function_call_arguments.delta", {"delta": item.get("arguments")}
        yield "function_call_arguments.done", {k: item.get(k) for k in ("name", "arguments")}
    for index, part in enumerate(objects(item.get("content")) if kind == "message" else ()):
        key = "refusal" if part.get("type") == "refusal" else "text"
        place = {"content_index": index, "logprobs": []}
        yield "content_part.added", place | {"part": part | {key: ""}}
        yield f"{part.get('type')}.delta", place | {"delta": part.get(key)}
        for number, note in enumerate(objects(part.get("annotations"))):
            noted = {"annotation_index": number, "annotation": note}
            yield "output_text.annotation.added", place | noted
        yield f"{part.get('type')}.done", place | {key: part.get(key)}
        yield "content_part.done", place | {"part": part}
    for index, part in enumerate(objects(item.get("summary"))):
        place = {"summary_index": index}
        yield "reasoning_summary_part.added", place | {"part": part | {"text": ""}}
        yield "reasoning_summary_text.delta", place | {"delta": part.get("text")}
        yield "reasoning_summary_text.done", place | {"text": part.get("text")}
        yield "reasoning_summary_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _ollama(request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
    if "model" in reply:
        head = {key: reply[key] for key in ("model", "created_at", "message") if key in reply}
        yield head | {"done": False}
    if reply.get("error"):
        yield {"error": reply["error"]}
    elif reply.get("done"):
        yield reply | {"message": {"role": "assistant", "content": ""}}


_EVENTS: dict[str, Callable[[Json, Json, bool], Iterator[Any]]] = {
    "/chat/completions": _chat,
    "/v1/messages": _messages,
    "/responses": _responses,
    "/api/chat": _ollama,
}
