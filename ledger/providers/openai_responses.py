"""OpenAI's Responses."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from ledger.log.parsed_item import gather_once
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
    text,
    usage_of,
    variant_of,
)
from ledger.providers.openai_chat import billed_output

# Tools that the agent runs itself. Every other kind runs at the provider.
_CLIENT_TOOLS = {
    "apply_patch",
    "computer",
    "computer_use_preview",
    "custom",
    "function",
    "local_shell",
    "namespace",
    "shell",
}
# The items that call those tools, and the key that holds each one's arguments.
_CALLS = {
    "apply_patch_call": "operation",
    "computer_call": "action",
    "custom_tool_call": "input",
    "function_call": "arguments",
    "local_shell_call": "action",
    "shell_call": "action",
    "tool_search_call": "arguments",
}
_CALL_EVENTS = tuple(f"response.{kind}" for kind in _CALLS)  # as in `..._arguments.delta`
_FEES = {"web_search": "web_searches", "file_search": "storage_searches"}
COMPACTION_OUTPUT_TOKENS = 8_000
_RESPONSE_ENDS = ("completed", "incomplete", "failed")
_LAST_EVENTS = tuple(f"response.{end}" for end in (*_RESPONSE_ENDS, "cancelled"))


class Responses(WireFormat):
    """The format of `/responses`."""

    path_end = "/responses"
    catalogue = "openai"
    least_output_cap = 16
    poll_path: ClassVar[str | None] = r"/(?!(input_tokens|compact)$)[^/]+(/cancel)?"
    cap_keys = ("max_output_tokens",)
    history_key = "input"

    def read_request(self, body: Json) -> RequestInfo:
        added = gather_once(_added_tools, objects(body.get("input")))
        hosted = [
            str(tool.get("type"))
            for tool in (*objects(body.get("tools")), *added)
            if str(tool.get("type")) not in _CLIENT_TOOLS
            or dig(tool, "environment", "type") not in (None, "local")
        ]
        uses = positive(body.get("max_tool_calls")) or 1
        return RequestInfo(
            output_cap=positive(body.get("max_output_tokens")),
            streamed=bool(body.get("stream")),
            variant=variant_of(body, "service_tier") or (),
            server_tools=bool(hosted or _asks_for_server_work(body)),
            fees={fee: uses for kind, fee in _FEES.items() if any(kind in t for t in hosted)},
            follows=text(body.get("previous_response_id")),
            has_unseen_input=bool(body.get("conversation") or body.get("prompt")),
            can_be_followed=True,
        )

    def read_results(self, body: Json) -> Iterator[ToolResult]:
        asked: dict[str | None, AskedTool] = {}
        for item in objects(body.get("input")):
            if (tool := _tool_of(item)) is not None:
                asked[tool.id] = tool
            elif item.get("type") == "tool_search_output":
                yield ToolResult(text(item.get("call_id")), None, None, item.get("tools"))
            elif str(item.get("type")).removesuffix("_output") in _CALLS:
                call_id = text(item.get("call_id")) or text(item.get("id"))
                _, name, arguments = asked.get(call_id, (None, None, None))
                failed = True if item.get("status") == "failed" else None
                yield ToolResult(call_id, name, arguments, plain_text(item.get("output")), failed)

    def tools_off(self, body: Json) -> Json:
        # A stored prompt, or an item of the input, can bring tools of its own.
        has_tools = any(holder.get("tools") for holder in (body, *objects(body.get("input"))))
        return {"tool_choice": "none"} if has_tools or body.get("prompt") else {}

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        return {} if cap is None else {"max_output_tokens": cap}

    def refused_keys(self, body: Json, host: str) -> frozenset[str]:
        return frozenset(self.cap_keys if host == "chatgpt.com" else ())

    def read_reply(self, body: Json) -> Reply:
        items, usage = objects(body.get("output")), body.get("usage")
        details = dig(usage, "input_tokens_details")
        # A hosted shell's call comes with its own output.
        answered = {i.get("call_id") for i in items if str(i.get("type")).endswith("_output")}
        # Opening or searching within a page is part of a search, and has no fee of its own.
        kinds = Counter(
            str(i.get("type")) for i in items if dig(i, "action", "type") in (None, "search")
        )
        extras = {
            **{fee: kinds[f"{kind}_call"] for kind, fee in _FEES.items()},
            # These are billed too, at rates that the catalogue lacks.
            "image_generations": kinds["image_generation_call"],
            "code_containers": len({text(i.get("container_id")) for i in items} - {None}),
            "cache_write_12h": positive(
                dig(details, "cache_write_tokens_details", "ttl_12h_tokens")
            )
            or 0,
        }
        # One item can stand for several searches, or for a free one.
        if (searches := count(dig(body, "tool_usage", "web_search", "num_requests"))) is not None:
            extras["web_searches"] = max(0, searches)
        elif searches := positive(dig(usage, "tool_calls_details", "search_web", "invocation")):
            extras["web_searches"] = searches
        for side in ("input", "output"):
            for kind in ("audio", "image"):
                tokens = dig(usage, f"{side}_tokens_details", f"{kind}_tokens")
                extras[f"{side}_{kind}"] = positive(tokens) or 0
        output_tokens = billed_output(
            count(dig(usage, "input_tokens")),
            count(dig(usage, "output_tokens")),
            count(dig(usage, "total_tokens")),
            positive(dig(usage, "output_tokens_details", "reasoning_tokens")),
        )
        return Reply(
            usage=usage_of(
                dig(usage, "input_tokens"),
                output_tokens,
                dig(details, "cached_tokens") or dig(details, "cache_read_input_tokens"),
                dig(details, "cache_write_tokens") or dig(details, "cache_creation_input_tokens"),
            ),
            tools=tuple(t for t in map(_tool_of, items) if t is not None and t.id not in answered),
            id=text(body.get("id")),
            served_model=text(body.get("model")),
            variant=variant_of(body, "service_tier"),
            extras=extras,
            error=body.get("error"),
            has_output=bool(items),
            is_pending=body.get("status") in ("queued", "in_progress") and not body.get("error"),
        )

    def assembler(self, request: Json) -> Assembler:
        return _Events(request)

    def stream_events(self, request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
        begun: Json = reply | {"status": "in_progress", "output": [], "usage": None, "error": None}
        events: list[Json] = [{"type": "response.created", "response": begun}]
        for index, item in enumerate(objects(reply.get("output"))):
            place = {"output_index": index, "item_id": item.get("id")}
            events += (
                {**place, **event, "type": f"response.{kind}"} for kind, event in _item_events(item)
            )
        status = reply.get("status")
        if reply.get("error") and status != "failed":
            is_bare = dig(reply, "error", "type") == "error"
            events.append(reply["error"] if is_bare else {"type": "error", "error": reply["error"]})
        elif is_whole or status in _RESPONSE_ENDS:
            end = status if status in _RESPONSE_ENDS else "completed"
            events.append({"type": f"response.{end}", "response": reply})
        return (event | {"sequence_number": number} for number, event in enumerate(events))


class Compaction(Responses):
    """The format of `/responses/compact`, which takes no cap. An allowance is held in its place."""

    path_end = "/responses/compact"
    is_turn = False
    poll_path = None
    least_output_cap = COMPACTION_OUTPUT_TOKENS

    def read_request(self, body: Json) -> RequestInfo:
        info = super().read_request(body)
        return info._replace(output_cap=COMPACTION_OUTPUT_TOKENS, server_tools=True, fees={})

    def refused_keys(self, body: Json, host: str) -> frozenset[str]:
        return frozenset(self.cap_keys)

    def read_reply(self, body: Json) -> Reply:
        # Its items are the history that was kept, and ask for nothing.
        return super().read_reply({**body, "output": []})


class _Events(Assembler):
    """Builds a response from its stream's events."""

    def __init__(self, request: Json) -> None:
        self._response: Json = {}
        self._items: list[Json] = []
        self._calls: dict[str, Json] = {}  # as the stream showed them, by their place
        self._hosted_places: set[str] = set()
        shells = [tool for tool in objects(request.get("tools")) if tool.get("type") == "shell"]
        self._has_hosted_shell = bool(shells) and all(map(_is_hosted, shells))
        # A client resumes after the last number that it saw, so nothing numbered may overtake.
        self._can_resume = not request or bool(request.get("background"))

    def has_tool_call(self, event: Json) -> bool:
        if str(event.get("type")).startswith(_CALL_EVENTS):
            return _place(event) not in self._hosted_places
        items = objects([event.get("item"), *objects(dig(event, "response", "output"))])
        return any(map(self._is_client_call, items))

    def _is_client_call(self, item: Json) -> bool:
        is_shell = item.get("type") == "shell_call"
        is_hosted = is_shell and (self._has_hosted_shell or _is_hosted(item))
        return _tool_of(item) is not None and not is_hosted

    def take(self, event: Json) -> StreamState:
        kind = event.get("type")
        if kind in ("keepalive", "ping") and not self._can_resume:
            return StreamState.KEEP_ALIVE
        for item in objects([event.get("item")]):
            if self._is_client_call(item):
                self._calls[_place(event)] = item
            elif item.get("type") in _CALLS:
                self._hosted_places.add(_place(event))
        if isinstance(event.get("response"), dict):
            usage = largest_counts(self._response.get("usage"), event["response"].get("usage"))
            self._response = event["response"] | ({"usage": usage} if usage else {})
        self.began_output |= "output_index" in event or "delta" in event
        if kind == "response.output_item.done":
            self._items += objects([event.get("item")])
        if kind == "error" or event.get("error"):
            self._response["error"] = event.get("error") or event
            return StreamState.CLOSING
        return StreamState.DONE if kind in _LAST_EVENTS else StreamState.MORE

    def early_usage(self) -> Json | None:
        return self._response.get("usage")

    def body(self, *, closed: bool) -> Json:
        output = objects(self._response.get("output")) or self._items
        listed = [item.get("call_id") for item in output if self._is_client_call(item)]
        if closed and len(listed) < len(self._calls):  # a client runs those that it saw go by
            output = output + [c for c in self._calls.values() if c.get("call_id") not in listed]
        response = {**self._response, "output": output}
        return response if closed else {**response, "usage": None}


def _added_tools(item: Json) -> list[Json]:
    return objects(item.get("tools")) if item.get("type") == "additional_tools" else []


def _asks_for_server_work(body: Json) -> bool:
    return bool(
        any(map(body.get, ("context_management", "models", "plugins")))
        or dig(body, "multi_agent", "enabled")
        or dig(body, "reasoning", "mode") == "pro"
        or re.search(r":online|deep-research|multi-agent", str(body.get("model")))
    )


def _place(event: Json) -> str:
    return str(event.get("output_index", dig(event, "item", "call_id")))


def _is_hosted(shell: Json) -> bool:
    return dig(shell, "environment", "type") not in (None, "local")


def _tool_of(item: Json) -> AskedTool | None:
    kind = str(item.get("type"))
    if kind not in _CALLS or (kind == "tool_search_call" and item.get("execution") != "client"):
        return None
    name = text(item.get("name")) or kind.removesuffix("_call")
    return AskedTool(text(item.get("call_id")), name, item.get(_CALLS[kind], item.get("actions")))


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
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
