"""Take a prompt apart, so that the same text is known again however it is wrapped."""

from functools import partial
from hashlib import blake2b
from itertools import chain
from typing import Any, NamedTuple

from ledger.log.json_value import to_json
from ledger.log.parsed_item import fold_once, map_once
from ledger.providers.base import Json, dig

Part = bytes  # a hash of one item; from its second copy on, followed by the copy's number
HASH_BYTES = 16


class Entry(NamedTuple):
    """What a part holds."""

    key: str  # in the request
    value: Any
    is_system: bool

    @property
    def is_message(self) -> bool:
        return self.key in MESSAGE_KEYS and not self.is_system


Items = dict[Part, Entry]

MESSAGE_KEYS, SYSTEM_KEYS = ("messages", "input"), ("system", "instructions")
_NOT_PROMPT_KEYS = (
    "cache_control",
    "metadata",
    "model",
    "options",
    "previous_response_id",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "stream_options",
    "user",
)
_WRAPPING_KEYS = ("cache_control", "prompt_cache_breakpoint", "status")
_TEXT_TYPES = ("text", "input_text", "output_text")
_BLOB_KEYS = ("encrypted_content", "signature", "thought_signature", "thoughtSignature")
_SHORTEST_BLOB_CHARS = 256


class _ListParts(NamedTuple):
    """The parts under one key of a request."""

    items: Items
    system: frozenset[Part]
    copies: dict[bytes, int]  # of each hash that comes more than once


_NO_PARTS = _ListParts({}, frozenset(), {})


def parts_of(body: Json) -> tuple[Items, frozenset[Part]]:
    """Each tool, message or block of a prompt, and which of them are the system prompt.

    They are in an order in which a conversation only grows.
    """
    items: Items = {}
    system: frozenset[Part] = frozenset()
    for key in sorted(body, key=lambda key: (key in MESSAGE_KEYS, key in SYSTEM_KEYS, key)):
        if key not in _NOT_PROMPT_KEYS and isinstance(value := body[key], str | list | dict):
            if key == "input" and isinstance(value, str):
                value = {"role": "user", "content": value}
            listed = value if isinstance(value, list) else [value]
            # A hash covers its key, so no two keys have a part in common.
            own = fold_once(partial(_with_parts, key), _NO_PARTS, listed, f"parts of {key}")
            items |= own.items
            system |= own.system
    return items, system


def _with_parts(key: str, earlier: _ListParts, listed: list[Any]) -> _ListParts:
    items, system, copies = earlier.items.copy(), set(earlier.system), earlier.copies.copy()
    read = map_once(partial(_hashed_entries, key), listed, f"entries of {key}")
    for part, entry in chain.from_iterable(read):
        if part in items:
            copies[part] = copies.get(part, 1) + 1
            part += b"%d" % copies[part]
        items[part] = entry
        if entry.is_system:
            system.add(part)
    return _ListParts(items, frozenset(system), copies)


def hash_of(data: bytes) -> bytes:
    """It is not keyed, so it must stay in memory."""
    return blake2b(data, digest_size=HASH_BYTES).digest()


def is_blob(holder: Json, key: str) -> bool:
    """Whether this field is a model's earlier output in a form that only the provider reads."""
    is_sealed = key == "data" and holder.get("type") in ("redacted_thinking", "reasoning.encrypted")
    value = holder[key]
    return (
        (is_sealed or key in _BLOB_KEYS)
        and holder.get("type") != "web_search_result"  # a page, which the model did not write
        and isinstance(value, str)
        and len(value) >= _SHORTEST_BLOB_CHARS
    )


def blob_hash(blob: str) -> bytes:
    return hash_of(b"blob " + blob.encode(errors="surrogatepass"))


def blob_hashes(value: Any) -> list[bytes]:
    """The hash of each blob at any depth."""
    found, waiting = [], [value]
    while waiting:
        holder = waiting.pop()
        if isinstance(holder, list):
            waiting += reversed(holder)
        elif isinstance(holder, dict):
            found += [blob_hash(holder[key]) for key in holder if is_blob(holder, key)]
            waiting += holder.values()
    return found


def _hashed_entries(key: str, item: Any) -> list[tuple[bytes, Entry]]:
    is_system = key in SYSTEM_KEYS or dig(item, "role") in ("system", "developer")
    return [
        (
            hash_of(to_json([key, _unwrapped(value)], sort_keys=True).data),
            Entry(key, value, is_system),
        )
        for value in _split(item)
    ]


def _split(item: Any) -> list[Any]:
    blocks = dig(item, "content")
    if isinstance(blocks, list) and len(blocks) > 1 and "role" in item:
        # Agents add blocks to a message that they have already sent.
        later = ({"role": item["role"], "content": [block]} for block in blocks[1:])
        return [item | {"content": blocks[:1]}, *later]
    # A copy, or an item that keeps this result would hold itself, and outlast its run.
    return [dict(item) if isinstance(item, dict) else item]


def _unwrapped(value: Any) -> Any:
    """A message or block without what makes no tokens. A tool's own arguments stay as they are."""
    if isinstance(value, list):
        return _unwrapped(value[0]) if len(value) == 1 else list(map(_unwrapped, value))
    if not isinstance(value, dict):
        return value
    kept = {
        key: _unwrapped(inner) if key == "content" else inner
        for key, inner in value.items()
        if key not in _WRAPPING_KEYS
        and inner not in (None, [])
        and (key, inner) != ("type", "message")
    }
    is_text = kept.get("type") in _TEXT_TYPES and kept.keys() == {"type", "text"}
    return kept["text"] if is_text else kept
