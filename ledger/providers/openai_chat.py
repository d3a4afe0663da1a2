"""OpenAI's Chat Completions, and the many servers that imitate it."""

import re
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
from projections.money import Usage

_OUTSIDE_THE_COUNTS = ("reasoning_tokens", "citation_tokens")  # Perplexity bills these on top
_CAP_KEYS = ("max_tokens", "max_completion_tokens")
# OpenAI's reasoning models refuse `max_tokens`, and some other servers ignore its successor.
_OPENAI_HOST = re.compile(r"(^|\.)(openai\.com|azure\.com|azure-api\.net)$")
_OPENAI_MODEL = re.compile(r"(ft:)?(gpt-\d|o\d|chatgpt)")
_MISTRAL_MODEL = re.compile(r"(mi[sx]|mini?s|codes|devs|magis|pix)tral", re.IGNORECASE)
_OTHER_MODEL_ON_AZURE = re.compile(r"llama|deepseek|phi-|cohere|grok|kimi|qwen", re.IGNORECASE)
# OpenAI refuses a cap above what a model can write, which for these is little.
_MOST_OUTPUT = ((r"gpt-4o", 16_384), (r"gpt-4o-2024-05-13|gpt-4(-|$)|gpt-3\.5", 4096))
# These obey `max_completion_tokens`, and some of them refuse a request with both keys.
_ONE_KEY_HOST = re.compile(
    r"(^|\.)(cerebras\.ai|googleapis\.com|groq\.com|openrouter\.ai|volces\.com|x\.ai)$"
)
# Settings and models with which the server searches, retrieves, or picks another model.
_SERVER_WORK_KEYS = (
    "data_sources",
    "enable_search",
    "models",
    "plugins",
    "preset",
    "search_parameters",
)
_SERVER_WORK_MODEL = re.compile(
    r"(^|/)(compound|sonar)\b|:online|@preset/|^openrouter/|deep-research|multi-agent"
)


class ChatCompletions(WireFormat):
    """The format of `/chat/completions`."""

    path_end = "/chat/completions"
    catalogue = "openai"
    cap_keys = _CAP_KEYS
    history_key = "messages"

    def read_request(self, body: Json) -> RequestInfo:
        searches = body.get("web_search_options") is not None or _always_searches(body)
        tool_types = {str(tool.get("type", "function")) for tool in objects(body.get("tools"))}
        return RequestInfo(
            # Where both keys are set, servers differ on which one counts.
            output_cap=max(filter(None, (positive(body.get(k)) for k in _CAP_KEYS)), default=None),
            streamed=bool(body.get("stream")),
            choices=_choices(body),
            variant=variant_of(body, "service_tier") or (),
            server_tools=searches
            or _asks_for_server_work(body)
            or not tool_types <= {"function", "custom"},
            fees={"web_searches": 1} if searches else {},
        )

    def read_results(self, body: Json) -> Iterator[ToolResult]:
        asked: dict[str | None, list[AskedTool]] = {}
        for message in objects(body.get("messages")):
            if tools := list(_tools_of(message)):
                asked = {}
                for tool in tools:
                    asked.setdefault(tool.id, []).append(tool)
            elif message.get("role") in ("tool", "function"):
                call_id, content = text(message.get("tool_call_id")), message.get("content")
                _, name, arguments = asked[call_id].pop(0) if asked.get(call_id) else (None,) * 3
                content = plain_text(content)
                yield ToolResult(call_id, name, arguments, content)

    def tools_off(self, body: Json) -> Json:
        choices = {"tools": "tool_choice", "functions": "function_call"}
        return {choice: "none" for offer, choice in choices.items() if body.get(offer)}

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        changes: Json = {}
        if cap is not None:
            keys = [key for key in _CAP_KEYS if body.get(key) is not None]
            if not self._is_openai(body, host):
                if not keys or not _ONE_KEY_HOST.search(host):
                    keys.append("max_tokens")
            elif not keys:
                # Predicted outputs refuse the newer key.
                keys = ["max_tokens" if body.get("prediction") else "max_completion_tokens"]
                model = str(body.get("model"))
                cap = min([cap, *(most for old, most in _MOST_OUTPUT if re.match(old, model))])
            if "n_predict" in body:  # llama.cpp obeys this before either
                keys.append("n_predict")
            for key in keys:
                changes[key] = min(cap, positive(body.get(key)) or cap)
        if _lacks_usage_option(body):
            changes["stream_options"] = {
                **settings(body.get("stream_options")),
                "include_usage": True,
            }
        return changes

    def refused_keys(self, body: Json, host: str) -> frozenset[str]:
        # Mistral's own server reports a stream's usage unasked.
        is_mistral = host.endswith(".mistral.ai") or (
            _OPENAI_HOST.search(host) and _MISTRAL_MODEL.search(self.model_name(body) or "")
        )
        return frozenset({"stream_options", "max_completion_tokens"} if is_mistral else ())

    def _is_openai(self, body: Json, host: str) -> bool:
        model = self.model_name(body) or ""
        is_other = _MISTRAL_MODEL.search(model) or _OTHER_MODEL_ON_AZURE.search(model)
        return bool(_OPENAI_MODEL.match(model) or (_OPENAI_HOST.search(host) and not is_other))

    def read_reply(self, body: Json) -> Reply:
        choices = objects(body.get("choices"))
        messages = [dig(choice, "message") for choice in choices]
        usage = body.get("usage")
        return Reply(
            usage=_usage(usage),
            # Further choices are alternatives, of which an agent acts on one.
            tools=tuple(_tools_of(messages[0])) if messages else (),
            other_choices=tuple(tuple(_tools_of(message)) for message in messages[1:]),
            id=text(body.get("id")),
            served_model=text(body.get("model")),
            variant=variant_of(body, "service_tier"),
            extras=_extras(body, usage),
            has_output=any(map(_says_something, messages)),
            error=body.get("error") or next(filter(None, (c.get("error") for c in choices)), None),
        )

    def assembler(self, request: Json) -> Assembler:
        return _Chunks(_choices(request), _lacks_usage_option(request))

    def stream_events(self, request: Json, reply: Json, is_whole: bool) -> Iterator[Json | str]:
        head = {key: value for key, value in reply.items() if key not in ("usage", "error")}
        head["object"] = "chat.completion.chunk"
        for choice in objects(reply.get("choices")):
            delta, place = (
                dict(choice["message"]),
                {"index": choice["index"], "finish_reason": None},
            )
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


class _Chunks(Assembler):
    """Builds a completion from its stream's chunks."""

    def __init__(self, choices: int, usage_is_ours: bool) -> None:
        self._expected, self._usage_is_ours = choices, usage_is_ours
        self._head: Json = {}
        self._usage_is_behind = False  # output has come since the last count
        self._choices: dict[int, Json] = {}
        self._calls: dict[int, list[Json]] = {}

    def has_tool_call(self, event: Json) -> bool:
        return any(
            dig(choice, part, key)
            for choice in objects(event.get("choices"))
            for part in ("delta", "message")
            for key in ("tool_calls", "function_call")
        )

    def take(self, event: Json) -> StreamState:
        choices = objects(event.get("choices"))
        for key in ("id", "created", "model", "service_tier", "error"):
            if event.get(key):
                self._head[key] = event[key]
        if any(_says_something(choice.get("delta")) for choice in choices):
            self._usage_is_behind = True
        for holder in (event.get("x_groq"), *choices, event):
            if usage := dig(holder, "usage"):
                is_first = "usage" not in self._head
                self._head["usage"] = largest_counts(self._head.get("usage"), usage)
                if is_first or dig(usage, "completion_tokens") or dig(usage, "total_tokens"):
                    self._usage_is_behind = False
        for choice in choices:
            self._take_choice(choice)
        if self._usage_is_ours and event.get("usage") and not choices and not event.get("error"):
            # Code that did not ask for this chunk may read `choices[0]` of it.
            return StreamState.OURS
        finished = sum(bool(choice["finish_reason"]) for choice in self._choices.values())
        return (
            StreamState.CLOSING
            if finished >= self._expected or event.get("error")
            else StreamState.MORE
        )

    def early_usage(self) -> Json | None:
        return self._head.get("usage")

    def body(self, *, closed: bool) -> Json:
        is_whole = closed and not self._usage_is_behind
        head = {key: value for key, value in self._head.items() if is_whole or key != "usage"}
        for index, calls in self._calls.items():
            self._choices[index]["message"]["tool_calls"] = [
                {key: value for key, value in call.items() if key != "index"} for call in calls
            ]
        choices = [choice for _, choice in sorted(self._choices.items())]
        return {"object": "chat.completion", **head, "choices": choices}

    def _take_choice(self, part: Json) -> None:
        index = count(part.get("index")) or 0
        choice = self._choices.setdefault(
            index, {"index": index, "message": {"role": "assistant"}, "finish_reason": None}
        )
        choice["finish_reason"] = part.get("finish_reason") or choice["finish_reason"]
        delta = dict(part.get("delta") or {})
        # Some servers give the calls whole, in a `message`.
        whole = None if index in self._calls else dig(part, "message", "tool_calls")
        for fragment in objects(delta.pop("tool_calls", None) or whole):
            calls = self._calls.setdefault(index, [])
            # Some servers number every call 0, or not at all, so a new id also begins a new call.
            call = next((c for c in reversed(calls) if c.get("index") == fragment.get("index")), {})
            if not call or text(fragment.get("id")) not in (None, call.get("id")):
                calls.append(call := {})
            _extend(call, fragment)
        _extend(choice["message"], delta)


def _extend(whole: Json, delta: Json) -> None:
    for key, part in delta.items():
        if isinstance(part, dict):
            _extend(whole.setdefault(key, {}), part)
        elif key in ("role", "id", "type", "name", "index") or key not in whole:
            if part is not None and not whole.get(key):
                whole[key] = part
        elif isinstance(part, str | list) and type(whole[key]) is type(part):
            whole[key] = whole[key] + part


def _says_something(message: Any) -> bool:
    return any(value for key, value in settings(message).items() if key != "role")


def _extras(body: Json, usage: Any) -> dict[str, int]:
    """What is billed at a rate of its own."""
    searches = (
        dig(usage, "num_search_queries")
        or dig(usage, "server_tool_use_details", "web_search_requests")
        or dig(usage, "server_tool_use", "web_search_requests")
    )
    extras = {"web_searches": positive(searches) or int(_always_searches(body))}
    for side, key in (("input", "prompt"), ("output", "completion")):
        for kind in ("audio", "image", "video"):
            tokens = dig(usage, f"{key}_tokens_details", f"{kind}_tokens")
            extras[f"{side}_{kind}"] = positive(tokens) or 0
    long_writes = dig(usage, "prompt_tokens_details", "cache_creation_token_details")
    extras["cache_write_1h"] = positive(dig(long_writes, "ephemeral_1h_input_tokens")) or 0
    if _is_perplexitys(usage):
        extras |= {key: positive(usage.get(key)) or 0 for key in _OUTSIDE_THE_COUNTS}
    return extras


def _is_perplexitys(usage: Any) -> bool:
    return any(dig(usage, key) is not None for key in ("citation_tokens", "num_search_queries"))


def _asks_for_server_work(body: Json) -> bool:
    is_named = _SERVER_WORK_MODEL.search(str(body.get("model")))
    return bool(is_named) or any(map(body.get, _SERVER_WORK_KEYS))


def _always_searches(body: Json) -> bool:
    return bool(re.search(r"-search-(preview|api)", str(body.get("model"))))


def _choices(body: Json) -> int:
    asked = body.get("n")
    if isinstance(asked, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", asked):
        asked = int(asked)  # as a lenient server would
    return positive(asked) or 1


def _lacks_usage_option(body: Json) -> bool:
    return bool(body.get("stream")) and dig(body, "stream_options", "include_usage") is None


def _tools_of(message: Any) -> Iterator[AskedTool]:
    calls = objects(dig(message, "tool_calls"))
    if not calls and dig(message, "function_call"):
        calls = [{"function": message["function_call"]}]
    for call in calls:
        tool = call.get("function") or call.get("custom")
        arguments = dig(tool, "arguments" if call.get("function") else "input")
        yield AskedTool(text(call.get("id")), text(dig(tool, "name")) or "", arguments)


def billed_output(
    prompt: int | None, output: int | None, total: int | None, reasoning: int | None = None
) -> int | None:
    """The output tokens to charge. Some servers bill reasoning that only the total includes."""
    if prompt is not None and total is not None and 0 <= (output or 0) < total - prompt:
        return total - prompt
    if not total and reasoning and output is not None and 0 <= output < reasoning:
        return output + reasoning  # it cannot be a part of a smaller count
    return output


def _usage(reported: Any) -> Usage | None:
    prompt, output, total = (
        count(dig(reported, f"{part}_tokens")) for part in ("prompt", "completion", "total")
    )
    if not _is_perplexitys(reported):
        reasoning = positive(dig(reported, "completion_tokens_details", "reasoning_tokens"))
        output = billed_output(prompt, output, total, reasoning)
    details = dig(reported, "prompt_tokens_details")
    cached = (
        dig(details, "cached_tokens")
        or dig(reported, "prompt_cache_hit_tokens")
        or dig(reported, "cached_tokens")
        or dig(reported, "cache_read_input_tokens")
    )
    written = dig(details, "cache_write_tokens") or dig(reported, "cache_creation_input_tokens")
    return usage_of(prompt, output, cached, written)
