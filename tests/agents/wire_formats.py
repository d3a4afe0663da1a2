"""One answer of the mock, as each provider would send it: whole, or as a stream of events."""

import json
from dataclasses import dataclass

from tests.support.provider import sse, streamed


@dataclass
class Answer:
    number: int
    model: str
    text: str
    tools: list  # of (name, arguments)
    input_tokens: int  # with the cached ones
    cached_tokens: int
    output_tokens: int  # with the reasoning
    reasoning_tokens: int

    def calls(self, prefix):
        return [(f"{prefix}_{self.number}_{n}", *tool) for n, tool in enumerate(self.tools)]


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def messages(answer, request):
    blocks = [{"type": "text", "text": answer.text}] + [
        {"type": "tool_use", "id": id_, "name": name, "input": arguments}
        for id_, name, arguments in answer.calls("toolu")
    ]
    usage = {
        "input_tokens": answer.input_tokens - answer.cached_tokens,
        "cache_read_input_tokens": answer.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": answer.output_tokens,
    }
    end = {"stop_reason": "tool_use" if answer.tools else "end_turn", "stop_sequence": None}
    head = {"id": f"msg_{answer.number}", "type": "message", "role": "assistant"}
    head["model"] = answer.model
    if not request.body.get("stream"):
        return {**head, **end, "content": blocks, "usage": usage}
    first = {**head, **dict.fromkeys(end), "content": [], "usage": {**usage, "output_tokens": 1}}
    events = [{"type": "message_start", "message": first}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
        else:
            parts = _halves(json.dumps(block["input"]))
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    last = {"type": "message_delta", "delta": end, "usage": usage}
    return streamed(sse(*events, last, {"type": "message_stop"}))


def _call_item(id_, name, arguments):
    call = {"id": f"item_{id_}", "call_id": id_, "name": name}
    if isinstance(arguments, str):
        return {**call, "type": "custom_tool_call", "input": arguments}
    return {**call, "type": "function_call", "arguments": json.dumps(arguments)}


def responses(answer, request):
    text = {"type": "output_text", "text": answer.text, "annotations": []}
    said = {"type": "message", "id": f"msg_{answer.number}", "role": "assistant", "content": [text]}
    items = [said, *(_call_item(*call) for call in answer.calls("call"))]
    items = [{**item, "status": "completed"} for item in items]
    usage = {
        "input_tokens": answer.input_tokens,
        "input_tokens_details": {"cached_tokens": answer.cached_tokens},
        "output_tokens": answer.output_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.input_tokens + answer.output_tokens,
    }
    head = {"id": f"resp_{answer.number}", "object": "response", "created_at": 1}
    head |= {"model": answer.model, "service_tier": request.body.get("service_tier", "default")}
    whole = {**head, "status": "completed", "output": items, "usage": usage}
    if not request.body.get("stream"):
        return whole
    events = [("created", {"response": {**head, "status": "in_progress", "output": []}})]
    for index, item in enumerate(items):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            empty = {"content": []}
            deltas = [("output_text.delta", {**place, "content_index": 0, "delta": answer.text})]
        else:
            key = "input" if "input" in item else "arguments"
            empty, kind = {key: ""}, f"{item['type']}_{key}.delta"
            deltas = [(kind, {**place, "delta": part}) for part in _halves(item[key])]
        begun = {**item, **empty, "status": "in_progress"}
        events += [
            ("output_item.added", {"output_index": index, "item": begun}),
            *deltas,
            ("output_item.done", {"output_index": index, "item": item}),
        ]
    events.append(("completed", {"response": whole}))
    numbered = (
        {"type": f"response.{kind}", "sequence_number": number, **fields}
        for number, (kind, fields) in enumerate(events)
    )
    return streamed(sse(*numbered))


def chat_completions(answer, request):
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for id_, name, given in answer.calls("call")
    ]
    usage = {
        "prompt_tokens": answer.input_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        "completion_tokens": answer.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.input_tokens + answer.output_tokens,
    }
    head = {"id": f"chatcmpl-{answer.number}", "created": 1, "model": answer.model}
    message, reason = {"role": "assistant", "content": answer.text}, "stop"
    if calls:
        reason = "tool_calls"
    if not request.body.get("stream"):
        message |= {"tool_calls": calls} if calls else {}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    head["object"] = "chat.completion.chunk"
    deltas = [message, *({"tool_calls": [{"index": n, **call}]} for n, call in enumerate(calls))]
    chunks = [
        {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        for delta, finish in [*((delta, None) for delta in deltas), ({}, reason)]
    ]
    if request.body.get("stream_options", {}).get("include_usage"):
        chunks.append({**head, "choices": [], "usage": usage})
    return streamed(sse(*chunks, "[DONE]"))


def generate_content(answer, request):
    def chunk(parts, usage, **end):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **end}
        about = {"modelVersion": answer.model, "responseId": f"reply-{answer.number}"}
        return {"candidates": [candidate], "usageMetadata": usage, **about}

    usage = {
        "promptTokenCount": answer.input_tokens,
        "cachedContentTokenCount": answer.cached_tokens,
        "candidatesTokenCount": answer.output_tokens - answer.reasoning_tokens,
        "thoughtsTokenCount": answer.reasoning_tokens,
        "totalTokenCount": answer.input_tokens + answer.output_tokens,
    }
    first, *rest = [{"text": text} for text in _halves(answer.text)] + [
        {"functionCall": {"name": name, "args": arguments}} for name, arguments in answer.tools
    ]
    if ":streamGenerateContent" not in request.path:
        return chunk([{"text": answer.text}, *rest[1:]], usage, finishReason="STOP")
    so_far = dict.fromkeys(["promptTokenCount", "totalTokenCount"], answer.input_tokens)
    return streamed(sse(chunk([first], so_far), chunk(rest, usage, finishReason="STOP")))
