"""The formats of the Gemini API, which Vertex AI and Code Assist speak too."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any, ClassVar, Self

from ledger.prices import Variant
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
from ledger.providers.gemini_parts import (
    as_messages,
    call_ids_of,
    field,
    key_in,
    last_results_of,
    listed,
    media_kinds,
    results_of,
    tools_of,
    whole_number,
)
from ledger.providers.gemini_stream import Chunks, chunks_of, has_counts
from ledger.providers.named_in_path import NamedInPath
from projections.money import Usage

_LEAST_THINKING_BUDGET = 512  # that every model takes
_CLIENT_TOOLS = ("function", "computer_use")
_SEARCH_TOOLS = ("google_search", "google_search_retrieval", "enterprise_web_search")
# These pay once for a prompt that was grounded, and later models for each query.
_PAYS_BY_PROMPT = re.compile(r"gemini-[12]\.")
_MEDIA = ("audio", "image", "video")
# Words in the name of a model that makes such media without being asked to.
_MAKES = {"audio": "tts|audio", "image": "image|banana", "video": "omni"}
_TIER = re.compile("priority|flex")


class GenerateContent(NamedInPath):
    """The format of `:generateContent` and `:streamGenerateContent`."""

    catalogue = "google"
    path_end = ":generateContent"
    path_pattern = r"/(?P<model>[^/]+):(?P<method>generateContent|streamGenerateContent)$"
    cap_keys: ClassVar[tuple[str, ...]] = ("generationConfig",)

    def read_request(self, body: Json) -> RequestInfo:
        return self._read_request(body, self._named["model"])

    def _read_request(self, body: Json, model: str | None) -> RequestInfo:
        config = field(body, "generationConfig")
        kinds = {
            tool.get("type") for tool in as_messages({"tools": body.get("tools")}).get("tools", ())
        }
        wanted = str(field(config, "responseModalities")).lower()
        made = (k for k, words in _MAKES.items() if k in wanted or re.search(words, model or ""))
        given = {kind if kind in _MEDIA else "image" for kind in media_kinds(body)}
        return RequestInfo(
            output_cap=positive(whole_number(field(config, "maxOutputTokens"))),
            streamed=self._named["method"].startswith("stream"),
            choices=positive(whole_number(field(config, "candidateCount"))) or 1,
            variant=_tier(field(body, "serviceTier")) or (),
            server_tools=bool(kinds.difference(_CLIENT_TOOLS)),
            fees={"web_searches": 1} if kinds.intersection(_SEARCH_TOOLS) else {},
            has_unseen_input=bool(field(body, "cachedContent") or field(body, "continuationToken")),
            input_media=tuple(sorted(given)),
            output_media=tuple(made),
        )

    def read_results(self, body: Json) -> Iterator[ToolResult]:
        return results_of(self._request_in(body))

    def read_last_results(self, body: Json, items: int) -> list[ToolResult]:
        return last_results_of(self._request_in(body), items)

    def may_have_results(self, body: Json, call_ids: set[str | None]) -> bool:
        return not call_ids.isdisjoint(call_ids_of(self._request_in(body)))

    def _request_in(self, body: Json) -> Json:
        return body

    def as_messages(self, body: Json) -> Json:
        return as_messages(body) | {"model": self._named["model"]}

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        """The cap counts thinking too, so a quarter is left for the answer where it can be."""
        config = settings(field(body, "generationConfig"))
        own = positive(whole_number(field(config, "maxOutputTokens")))
        if cap is None or (own is not None and own <= cap):
            return {}
        config = config | {key_in(config, "maxOutputTokens"): cap}
        thinking = settings(field(config, "thinkingConfig"))
        budget = count(whole_number(field(thinking, "thinkingBudget"))) or 0
        if budget >= cap:
            lowered = min(budget, max(_LEAST_THINKING_BUDGET, cap * 3 // 4))
            thinking = thinking | {key_in(thinking, "thinkingBudget"): lowered}
            config[key_in(config, "thinkingConfig")] = thinking
        return {key_in(body, "generationConfig"): config}

    def tools_off(self, body: Json) -> Json:
        """Google's own tools ignore the mode, so they are taken out."""
        tools = listed(body, "tools")
        if not tools:
            return {}
        functions = [each for tool in tools for each in listed(tool, "functionDeclarations")]
        config = {"functionCallingConfig": {"mode": "NONE"}} if functions else {}
        kept = [{"functionDeclarations": functions}] if functions else []
        return {"tools": kept, key_in(body, "toolConfig"): config}

    def read_reply(self, body: Json) -> Reply:
        counts = body.get("usageMetadata") or body.get("usage")  # the latter is `early_usage`
        candidates = objects(body.get("candidates"))
        first, *others = [tuple(tools_of(each.get("content"))) for each in candidates] or [()]
        served = text(body.get("modelVersion"))
        fees = _fees(candidates, served or self._named["model"])
        return Reply(
            usage=read_usage(counts),
            tools=first,
            other_choices=tuple(others),
            id=text(body.get("responseId")),
            served_model=served and served.removeprefix("models/"),
            variant=_tier(dig(counts, "serviceTier") or dig(counts, "trafficType")),
            extras=_media_tokens(counts) | fees | self._regional_fee(),
            error=body.get("error"),
            has_output=any(part != {"text": ""} for part in _parts(candidates)),
        )

    def is_blank(self, reply: Json) -> bool:
        candidates = objects(reply.get("candidates"))
        has_ended = dig(reply, "promptFeedback", "blockReason") or any(
            each.get("finishReason") not in (None, "CONTINUATION") for each in candidates
        )
        return bool(has_ended) and all(
            part.get("thought")
            or (
                part.keys() <= {"text", "thoughtSignature"}
                and not str(part.get("text", "")).strip()
            )
            for part in _parts(candidates)
        )

    def for_query(self, query: Mapping[str, str]) -> Self:
        found = copy(self)
        found.framing = "sse" if "sse" in (query.get("alt"), query.get("$alt")) else "array"
        return found

    def write_stream(self, request: Json, reply: Json, *, is_whole: bool) -> Iterator[bytes]:
        if self.framing == "sse":
            yield from super().write_stream(request, reply, is_whole=is_whole)
            return
        for place, chunk in enumerate(self.stream_events(request, reply, is_whole)):
            yield (b"," if place else b"[") + json.dumps(chunk).encode()
        if is_whole or reply.get("error"):
            yield b"]"

    def framing_of(self, content_type: str) -> str:
        return "array" if "json" in content_type else "sse"

    def assembler(self, request: Json) -> Assembler:
        return Chunks(self.read_request(request).choices, None)

    def stream_events(self, request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
        yield from chunks_of(reply)
        if reply.get("error"):
            yield {"error": reply["error"]}


class CodeAssist(GenerateContent):
    """The same format in an envelope, as Gemini CLI sends it after a login with Google."""

    path_pattern = r"/v1internal(?P<model>):(?P<method>generateContent|streamGenerateContent)$"
    cap_keys = ()

    def read_request(self, body: Json) -> RequestInfo:
        return self._read_request(settings(body.get("request")), self.model_name(body))

    def _request_in(self, body: Json) -> Json:
        return settings(body.get("request"))

    def as_messages(self, body: Json) -> Json:
        return as_messages(settings(body.get("request"))) | {"model": body.get("model")}

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        request = settings(body.get("request"))
        changes = super().prepare(request, cap, host)
        return {"request": request | changes} if changes else {}

    def tools_off(self, body: Json) -> Json:
        request = settings(body.get("request"))
        changes = super().tools_off(request)
        return {"request": request | changes} if changes else {}

    def read_reply(self, body: Json) -> Reply:
        return super().read_reply(body | settings(body.get("response")))

    def is_blank(self, reply: Json) -> bool:
        return super().is_blank(settings(reply.get("response")))

    def assembler(self, request: Json) -> Assembler:
        return Chunks(self.read_request(request).choices, "response")

    def stream_events(self, request: Json, reply: Json, is_whole: bool) -> Iterator[Json]:
        outer = {key: value for key, value in reply.items() if key != "error"}
        for chunk in chunks_of(settings(reply.get("response"))):
            yield outer | {"response": chunk}
        if reply.get("error"):
            yield {"error": reply["error"]}


class EmbedContent(NamedInPath):
    """Embeddings. On Vertex they share `:predict` with other work, so the model's name decides."""

    catalogue = "google"
    path_end = ":embedContent"
    path_pattern = (
        r"/(?P<model>[^/]+(?=:embedContent|:batchEmbedContents)|(gemini|text)-[^/]*embedding[^/]*)"
        r":(?P<method>embedContent|batchEmbedContents|predict)$"
    )
    is_turn = is_conversation = False

    def read_request(self, body: Json) -> RequestInfo:
        given = {k if k in _MEDIA else "image" for k in media_kinds(self._as_turns(body))}
        return RequestInfo(output_cap=0, input_media=tuple(sorted(given)))

    def read_results(self, body: Json) -> Iterator[ToolResult]:
        return iter(())

    def as_messages(self, body: Json) -> Json:
        return body if "instances" in body else as_messages(self._as_turns(body))

    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        return {}

    def read_reply(self, body: Json) -> Reply:
        counts = body.get("usageMetadata")
        each = (dig(p, "embeddings", "statistics") for p in objects(body.get("predictions")))
        tokens = _total(counts, "promptTokenCount") or sum(_total(s, "tokenCount") for s in each)
        return Reply(usage_of(tokens or None, 0), extras=_media_tokens(counts))

    @staticmethod
    def _as_turns(body: Json) -> Json:
        return {"contents": [each.get("content") for each in listed(body, "requests") or [body]]}


def _parts(candidates: list[Json]) -> list[Json]:
    return [part for each in candidates for part in objects(dig(each, "content", "parts"))]


def read_usage(counts: Any) -> Usage | None:
    """The usage that a `usageMetadata` gives."""
    usage = usage_of(
        _total(counts, "promptTokenCount", "toolUsePromptTokenCount"),
        _total(counts, "candidatesTokenCount", "thoughtsTokenCount"),
        _total(counts, "cachedContentTokenCount"),
    )
    return usage if has_counts(counts) else None


def _total(counts: Any, *names: str) -> int:
    """A count of zero is left out."""
    return sum(count(whole_number(field(counts, name))) or 0 for name in names)


def _tier(said: Any) -> Variant | None:
    if not text(said):
        return None
    named = _TIER.search(said.lower())
    return (("service_tier", named[0]),) if named else ()


def _fees(candidates: list[Json], model: str) -> dict[str, int]:
    grounds = [each.get("groundingMetadata") for each in candidates]
    asked = (dig(each, "webSearchQueries") for each in grounds)
    queries = {str(query) for each in asked if isinstance(each, list) for query in each if query}
    sources = (source for each in grounds for source in objects(dig(each, "groundingChunks")))
    fees = {
        "web_searches": min(1, len(queries)) if _PAYS_BY_PROMPT.search(model) else len(queries),
        "maps_groundings": int(any("maps" in source for source in sources)),
    }
    return {unit: used for unit, used in fees.items() if used}


def _media_tokens(counts: Any) -> dict[str, int]:
    """The tokens that may have a price of their own. A document is billed as images."""

    def by_kind(*names: str) -> Counter[str]:
        found: Counter[str] = Counter()
        for detail in (each for name in names for each in listed(counts, name)):
            kind = str(detail.get("modality")).lower().replace("document", "image")
            found[kind] += _total(detail, "tokenCount")
        return found

    cached, made = by_kind("cacheTokensDetails"), by_kind("candidatesTokensDetails")
    fresh = (
        by_kind("promptTokensDetails", "promptTokenDetails", "toolUsePromptTokensDetails") - cached
    )
    units = {f"input_{kind}": fresh[kind] for kind in _MEDIA}
    units |= {f"output_{kind}": made[kind] for kind in _MEDIA}
    units["cache_audio_read"] = cached["audio"]
    return {unit: tokens for unit, tokens in units.items() if tokens > 0}
