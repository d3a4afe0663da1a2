"""An upper estimate of a request's input tokens, with no tokenizer.

No tokenizer makes more than one token of a byte, so new text counts a token a byte. That is about
four times too much for prose, so whatever an earlier request already held counts what the provider
reported for that request instead. Only the newest messages are left to overestimate.
"""

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from itertools import accumulate, filterfalse
from typing import Any, NamedTuple

from ledger.log.json_value import to_json
from ledger.providers.base import Json, RequestInfo, dig
from ledger.providers.prompt_parts import (
    HASH_BYTES,
    MESSAGE_KEYS,
    SYSTEM_KEYS,
    Part,
    blob_hash,
    blob_hashes,
    hash_of,
    is_blob,
    parts_of,
)
from projections.charges import Charge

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

_REMEMBERED_REQUESTS = 64
# How many of a prompt's shortest and longest starts are kept for other runs, and looked for.
_KEPT_STARTS, _SOUGHT_STARTS = 4, 100
_CHAINED_AT_ONCE = 16
# These take an image at its full size unless they are told otherwise.
_FULL_SIZE_MODEL = re.compile(r"gpt-(5\.[5-9]|[6-9])")
_ENVELOPE_KEYS = ("role", "content", "type", "text")
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_ATTACHMENTS = (
    "audio",
    "audio_url",
    "container_upload",
    "document",
    "document_url",
    "file",
    "file_url",
    "input_audio",
    "input_file",
    "input_video",
    "input_video_reference",
    "video",
    "video_url",
)

Source = tuple[str, str]  # the server and the model: tokenizers differ


class Estimate(NamedTuple):
    """The input tokens to hold for a request, and how they were worked out."""

    tokens: int
    method: str
    unbounded: bool


class _Anchor(NamedTuple):
    """Parts of an earlier request, with the tokens that the provider reported for that request."""

    source: Source
    parts: frozenset[Part]
    input_tokens: int
    output_tokens: int | None = None

    def shared_with(self, parts: frozenset[Part]) -> int:
        # The test builds no set, and a conversation's latest request passes it.
        return len(self.parts if self.parts <= parts else self.parts & parts)


class Prompt:
    """One request's input, in parts."""

    def __init__(self, source: Source, body: Json, info: RequestInfo) -> None:
        self.source, self.info = source, info
        self.items, self._system = parts_of(body)
        self.parts = frozenset(self.items)
        # With these, the reported input holds more than the request shows.
        self.is_whole = not (info.follows or info.has_unseen_input)

    def has_message_among(self, parts: Container[Part]) -> bool:
        return any(entry.is_message and part in parts for part, entry in self.items.items())

    def starts(self, most: int) -> dict[bytes, list[Part]]:
        """By their hashes, the `most` longest starts of the prompt, and its first messages.

        A system prompt may change with each call, so each start is also given without it.
        """
        found: dict[bytes, list[Part]] = {}
        orders = [list(self.items)]
        if self._system:
            orders.append(list(filterfalse(self._system.__contains__, self.items)))
        for order in orders:
            hashes = [self._hash("start")]
            for at in range(0, len(order), _CHAINED_AT_ONCE):
                hashes += _chain(hashes[-1], tuple(order[at : at + _CHAINED_AT_ONCE]))
            said = (i for i, part in enumerate(order) if self.items[part].is_message)
            head = next(said, len(order))
            first = range(head - 1, head + _KEPT_STARTS) if most > 1 else ()
            for length in {*first, *range(len(order) - most + 1, len(order) + 1)}:
                if 0 < length <= len(order):
                    found[hashes[length]] = order[:length]
        return found

    def context_hash(self, reply_id: str) -> bytes:
        """Names a reply together with its input. Another model can go on from it."""
        return hash_of(to_json(["context", self.source[0], reply_id]).data)

    def hashes_to_look_up(self) -> list[bytes]:
        """Everything whose size would improve the estimate."""
        starts = list(self.starts(_SOUGHT_STARTS)) if self.is_whole else []
        blobs = blob_hashes([entry.value for entry in self.items.values()])[-_SOUGHT_STARTS:]
        context = [self.context_hash(self.info.follows)] if self.info.follows else []
        return [*starts, *map(_output_hash, starts), *blobs, *context]

    def _hash(self, purpose: str) -> bytes:
        return hash_of(to_json([purpose, *self.source]).data)


@lru_cache(maxsize=2**10)  # each request of a conversation goes down the same chain
def _chain(earlier: bytes, parts: tuple[Part, ...]) -> list[bytes]:
    return list(accumulate(parts, _chained, initial=earlier))[1:]


def _chained(earlier: bytes, part: Part) -> bytes:
    return hash_of(earlier + part[:HASH_BYTES])


def _output_hash(start: bytes) -> bytes:
    return hash_of(b"output " + start)


class _Scale:
    """Weighs the parts of one request."""

    def __init__(self, model: str, sizes: Mapping[bytes, int]) -> None:
        self._sizes = sizes
        self._image_tokens = GPT_4O_MINI_IMAGE_TOKENS if "gpt-4o-mini" in model else IMAGE_TOKENS
        self._full_size = ["original", *((None, "auto") if _FULL_SIZE_MODEL.search(model) else ())]
        self.tokens = 0
        self.is_unbounded = self.has_reference = self.has_declaration = False

    def add(self, key: str, item: Any) -> None:
        self.tokens += MESSAGE_TOKENS + self._weigh(item)
        self.has_declaration |= key not in (*MESSAGE_KEYS, *SYSTEM_KEYS)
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
        if kind == "image_generation_call" and value.get("result"):
            return max(self._image_tokens, FULL_SIZE_IMAGE_TOKENS)
        if kind in _ATTACHMENTS and dig(value, "source", "type") not in ("text", "content"):
            self.is_unbounded = True
            return UNSEEN_TOKENS + len(to_json(value).data) // 16
        return sum(self._weigh_field(value, key) for key in value)

    def _weigh_field(self, holder: Json, key: str) -> int:
        value = holder[key]
        if key == "images" and "role" in holder and isinstance(value, list):
            return len(value) * self._image_tokens
        name_tokens = 0 if key in _ENVELOPE_KEYS else self._weigh(key) + 3
        if not is_blob(holder, key):
            return name_tokens + self._weigh(value)
        # It stands for no more than the output of the reply that it came in.
        if (output_tokens := self._sizes.get(blob_hash(value))) is not None:
            return name_tokens + min(output_tokens, len(value))
        self.is_unbounded = True
        return name_tokens + rough_tokens(len(value))


class Estimator:
    """Estimates one run's requests from what providers reported for earlier ones."""

    def __init__(self) -> None:
        self._anchors: list[_Anchor] = []
        self._sizes: dict[bytes, int] = {}  # tokens by hash, as the ledger has them
        self.version = 0  # an estimate holds until this changes

    def add_sizes(self, sizes: Mapping[bytes, int]) -> None:
        self._sizes.update(sizes)
        self.version += 1

    def has_seen_conversation(self, prompt: Prompt) -> bool:
        """Whether the run has had an answer to any of these messages."""
        if prompt.info.follows:
            return prompt.context_hash(prompt.info.follows) in self._sizes
        return any(
            anchor.source == prompt.source and prompt.has_message_among(anchor.parts)
            for anchor in self._anchors
        )

    def estimate(self, prompt: Prompt, *, with_other_runs: bool) -> Estimate:
        """Estimate a conversation's next request. Other runs count once `add_sizes` has them."""
        info = prompt.info
        unbounded = info.server_tools or info.has_unseen_input
        if not prompt.is_whole:
            context = self._sizes.get(prompt.context_hash(info.follows or ""))
            alone = self._from(None, prompt)
            earlier = UNSEEN_TOKENS if context is None else context
            unbounded |= alone.unbounded or context is None
            method = "bytes" if context is None else "anchored"
            return Estimate(alone.tokens + earlier, method, unbounded)

        parts = prompt.parts
        anchors = [anchor for anchor in self._anchors if anchor.source == prompt.source]
        # The one with the most in common, and of those the one with the least besides.
        own = max(anchors, key=lambda a: (a.shared_with(parts), -len(a.parts)), default=None)
        candidates: list[_Anchor | None] = (
            [own] if own is not None and own.parts <= parts else [own, None]
        )
        if with_other_runs and (kept := self._longest_known_start(prompt)) is not None:
            is_repeated = kept.output_tokens is not None and prompt.has_message_among(kept.parts)
            # What the provider counted for these very parts outranks a count of their bytes.
            candidates = [*filter(None, candidates), kept] if is_repeated else [*candidates, kept]
        if info.server_tools:
            candidates.append(None)  # an earlier count may hold what the tools read
        estimates = (self._from(anchor, prompt) for anchor in dict.fromkeys(candidates))
        best = min(estimates, key=lambda each: (each.unbounded, each.tokens))
        return best._replace(unbounded=best.unbounded or unbounded)

    def sizes_to_keep(
        self, prompt: Prompt, reply_id: str | None, reply: object, used: Charge
    ) -> dict[bytes, int]:
        """What a reply adds to the ledger's sizes. Each is the most that its subject can count."""
        sizes = dict.fromkeys(blob_hashes(reply)[:_SOUGHT_STARTS], used.output_tokens)
        if reply_id is not None and prompt.info.can_be_followed:
            sizes[prompt.context_hash(reply_id)] = used.tokens
        if prompt.is_whole:
            most = 1 if self.has_seen_conversation(prompt) else _KEPT_STARTS
            for start, parts in prompt.starts(most).items():
                # Runs that share a system prompt must not each add a row for it.
                if start not in self._sizes or used.input_tokens < self._sizes[start]:
                    sizes[start] = used.input_tokens
                if len(parts) == len(prompt.parts) and _output_hash(start) not in self._sizes:
                    sizes[_output_hash(start)] = used.output_tokens
        return sizes

    def learn(self, prompt: Prompt, used: Charge, sizes: Mapping[bytes, int]) -> None:
        """Remember what the provider reported, once that is in the log."""
        if prompt.is_whole:
            new = _Anchor(prompt.source, prompt.parts, used.input_tokens, used.output_tokens)
            others = [
                a for a in self._anchors if not (a.source == new.source and a.parts <= new.parts)
            ]
            self._anchors = [new, *others][:_REMEMBERED_REQUESTS]
        self.add_sizes(sizes)  # last, so that the version changes after all else

    def _longest_known_start(self, prompt: Prompt) -> _Anchor | None:
        known = [
            _Anchor(prompt.source, frozenset(parts), tokens, self._sizes.get(_output_hash(start)))
            for start, parts in prompt.starts(_SOUGHT_STARTS).items()
            if (tokens := self._sizes.get(start)) is not None
        ]
        return max(known, key=lambda anchor: len(anchor.parts), default=None)

    def _from(self, anchor: _Anchor | None, prompt: Prompt) -> Estimate:
        new = _Scale(prompt.source[1], self._sizes)
        for part in prompt.parts - (anchor.parts if anchor else set()):
            entry = prompt.items[part]
            new.add(entry.key, entry.value)
        tokens, unbounded = new.tokens + (anchor.input_tokens if anchor else 0), new.is_unbounded
        if anchor is None or new.has_declaration:
            tokens += HIDDEN_PROMPT_TOKENS
        if new.has_reference and anchor is not None and anchor.output_tokens is not None:
            tokens += anchor.output_tokens
        elif new.has_reference:
            tokens, unbounded = tokens + UNSEEN_TOKENS, True
        return Estimate(tokens, "anchored" if anchor else "bytes", unbounded)


def estimate_alone(model: str, body: Json) -> Estimate:
    """Estimate input that is no conversation, and gets no hidden prompt."""
    scale = _Scale(model, {})
    for key, value in body.items():
        if key == "input" and isinstance(value, str):
            scale.add(key, value)
        else:
            items, _ = parts_of({key: value})
            for entry in items.values():
                scale.add(key, entry.value)
    return Estimate(scale.tokens, "bytes", False)


def rough_tokens(size_bytes: int) -> int:
    """A guess at the input tokens of a request in no known format. It is no upper bound."""
    return size_bytes // 3 + 1
