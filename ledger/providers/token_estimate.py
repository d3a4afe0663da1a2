"""An upper estimate of a request's input tokens, with no tokenizer.

No tokenizer makes more than one token of a byte, so new text counts a token a byte. That is about
four times too much for prose, so whatever an earlier request already held counts what the provider
reported for that request instead. Only the newest messages are left to overestimate.
"""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ledger.forks import cache_lock
from ledger.log.json_value import to_json
from ledger.providers.base import Json, Reply, RequestInfo, dig
from projections.charges import is_possible

# Chat templates, and the prompt that providers add when tools or a schema are declared.
HIDDEN_PROMPT_TOKENS = 1_000
BUILT_IN_TOOL_TOKENS = 2_000
TOOLSET_TOKENS = 8_000  # Anthropic's browser toolset is about 7,550 with every member on
MESSAGE_TOKENS = 4
IMAGE_TOKENS = 5_000
FULL_SIZE_IMAGE_TOKENS = 36_001  # 30,000 patches at 1.2 tokens, rounded up
GPT_4O_MINI_IMAGE_TOKENS = 48_200  # it counts an image at 33 times what its siblings do
# For input whose size only the provider knows. It is no bound, so the call is marked unbounded.
UNSEEN_TOKENS = 10_000
ROUGH_METHOD = "bytes/3"  # the log's name for `rough_tokens`

_REMEMBERED_REQUESTS, _REMEMBERED_REPLIES = 64, 10_000
_CONVERSATION_KEYS = ("messages", "input", "system", "instructions")
_NOT_PROMPT_KEYS = (
    "model",
    "metadata",
    "options",
    "previous_response_id",
    "stream_options",
    "user",
)
# These take an image at its full size unless they are told otherwise.
_FULL_SIZE_MODEL = re.compile(r"gpt-(5\.[5-9]|[6-9])")
_ENVELOPE_KEYS = ("role", "content", "type", "text")
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_ATTACHMENTS = (
    "audio",
    "document",
    "file",
    "input_audio",
    "input_file",
    "input_video",
    "input_video_reference",
    "video_url",
)

_Part = tuple[int, int]  # a hash of one top-level item, and which of its copies this is


class Estimate(NamedTuple):
    """The input tokens to hold for a request, and how they were worked out."""

    tokens: int
    method: str
    unbounded: bool
    parts: frozenset[_Part]


class _Anchor(NamedTuple):
    """An earlier request, with the tokens that the provider reported for it."""

    source: tuple[str, str]  # the endpoint and the model: tokenizers differ
    parts: frozenset[_Part]
    input_tokens: int
    output_tokens: int


class _Scale:
    """Weighs the parts of one request."""

    def __init__(self, model: str) -> None:
        self._image_tokens = GPT_4O_MINI_IMAGE_TOKENS if "gpt-4o-mini" in model else IMAGE_TOKENS
        self._full_size = ["original", *((None, "auto") if _FULL_SIZE_MODEL.search(model) else ())]
        self.tokens = 0
        self.has_attachment = self.has_reference = self.has_declaration = False

    def add(self, key: str, item: Any) -> None:
        self.tokens += MESSAGE_TOKENS + self._weigh(item)
        self.has_declaration |= key not in _CONVERSATION_KEYS
        kind = dig(item, "type")
        if key == "tools" and kind not in (None, "function", "custom"):
            self.tokens += TOOLSET_TOKENS if "_toolset_" in str(kind) else BUILT_IN_TOOL_TOKENS
        # These stand for earlier output, which the provider puts back in.
        if kind == "item_reference" or (kind == "reasoning" and not item.get("encrypted_content")):
            self.has_reference = True

    def _weigh(self, value: Any) -> int:
        if isinstance(value, str):
            return len(value.encode(errors="surrogatepass")) + 1
        if isinstance(value, list):
            return sum(map(self._weigh, value)) + 1
        if not isinstance(value, dict):
            return len(str(value)) + 1
        kind = value.get("type")
        if kind in _IMAGES and any(map(value.get, ("source", "image_url", "file_id"))):
            detail = value.get("detail") or dig(value, "image_url", "detail")
            if detail in self._full_size:
                return max(self._image_tokens, FULL_SIZE_IMAGE_TOKENS)
            return self._image_tokens
        if kind in _ATTACHMENTS and dig(value, "source", "type") not in ("text", "content"):
            self.has_attachment = True
            return UNSEEN_TOKENS + len(to_json(value).data) // 16
        return sum(
            len(inner) * self._image_tokens
            if key == "images" and "role" in value and isinstance(inner, list)
            else self._weigh(inner) + (0 if key in _ENVELOPE_KEYS else self._weigh(key) + 3)
            for key, inner in value.items()
        )


class Estimator:
    """Remembers what recent requests really used. Threads can share one."""

    def __init__(self) -> None:
        self._lock = cache_lock()
        self._anchors: list[_Anchor] = []
        self._context_tokens: OrderedDict[str, int] = OrderedDict()  # by a reply's id

    def estimate(
        self, source: tuple[str, str], body: Json, request_info: RequestInfo, *, is_turn: bool
    ) -> Estimate:
        """Estimate a request to `source`, which is an endpoint and a model."""
        items = dict(parts_of(body))
        parts = frozenset(items)
        if not is_turn:
            return Estimate(_weighed(source, items, parts).tokens, "bytes", False, frozenset())

        unbounded = request_info.server_tools or request_info.has_unseen_input
        if request_info.follows or request_info.has_unseen_input:
            context = self._context_tokens.get(request_info.follows or "")
            alone = self._from(None, source, items)
            earlier = UNSEEN_TOKENS if context is None else context
            unbounded |= alone.unbounded or context is None
            method = "bytes" if context is None else "anchored"
            return Estimate(alone.tokens + earlier, method, unbounded, frozenset())

        anchors = [anchor for anchor in self._anchors if anchor.source == source]
        # The one with the most in common, and of those the one with the least besides.
        anchor = max(anchors, key=lambda a: (len(a.parts & parts), -len(a.parts)), default=None)
        best = self._from(anchor, source, items)
        if anchor is not None and not anchor.parts <= parts:
            best = min(best, self._from(None, source, items))
        # The usage of server-side tools includes their own input, so it anchors nothing.
        kept = frozenset() if request_info.server_tools else parts
        return best._replace(unbounded=best.unbounded or unbounded, parts=kept)

    def learn(self, source: tuple[str, str], estimate: Estimate, reply: Reply) -> None:
        """Remember what the provider reported, for requests that repeat this one."""
        usage = reply.usage
        if usage is None or not is_possible(usage) or not usage.input:
            return
        with self._lock:
            if reply.id is not None:
                self._context_tokens[reply.id] = usage.input + usage.output
                if len(self._context_tokens) > _REMEMBERED_REPLIES:
                    self._context_tokens.popitem(last=False)
            if estimate.parts:
                new = _Anchor(source, estimate.parts, usage.input, usage.output)
                others = [a for a in self._anchors if a.source != source or a.parts - new.parts]
                self._anchors = [new, *others][:_REMEMBERED_REQUESTS]

    @staticmethod
    def _from(
        anchor: _Anchor | None, source: tuple[str, str], items: dict[_Part, tuple[str, Any]]
    ) -> Estimate:
        new = _weighed(source, items, frozenset(items) - (anchor.parts if anchor else set()))
        tokens, unbounded = new.tokens, new.has_attachment
        if anchor is None or new.has_declaration:
            tokens += HIDDEN_PROMPT_TOKENS
        if anchor is not None:
            tokens += anchor.input_tokens + anchor.output_tokens * new.has_reference
        elif new.has_reference:
            tokens, unbounded = tokens + UNSEEN_TOKENS, True
        return Estimate(tokens, "anchored" if anchor else "bytes", unbounded, frozenset())


def _weighed(
    source: tuple[str, str], items: dict[_Part, tuple[str, Any]], parts: frozenset[_Part]
) -> _Scale:
    scale = _Scale(source[1])
    for part in parts:
        scale.add(*items[part])
    return scale


def parts_of(body: Json) -> Iterator[tuple[_Part, tuple[str, Any]]]:
    """Each message, tool or other part of a prompt, with what identifies it across requests."""
    copies: Counter[int] = Counter()
    for key, value in body.items():
        if key not in _NOT_PROMPT_KEYS and isinstance(value, str | list | dict):
            for item in value if isinstance(value, list) else [value]:
                identity = hash((key, to_json(item).data))
                copies[identity] += 1
                yield (identity, copies[identity]), (key, item)


def rough_tokens(size_bytes: int) -> int:
    """A guess at the input tokens of a request in no known format. It is no upper bound."""
    return size_bytes // 3 + 1
