"""Take a prompt apart, so that the same text is known again however it is wrapped."""

from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from ledger.log.json_value import to_json
from ledger.providers.base import Json, dig

Part = tuple[bytes, int]  # a hash of one item, and which of its copies this is
Items = dict[Part, tuple[str, Any]]  # each part with its key in the request, and its value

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


def parts_of(body: Json) -> Items:
    """Each tool, message or block of a prompt, in an order in which a conversation only grows."""
    items: Items = {}
    copies: Counter[bytes] = Counter()
    for key in sorted(body, key=lambda key: (key in MESSAGE_KEYS, key in SYSTEM_KEYS, key)):
        if key not in _NOT_PROMPT_KEYS and isinstance(value := body[key], str | list | dict):
            for item in _split(key, value):
                identity = hash_of(to_json([key, _unwrapped(item)], sort_keys=True).data)
                copies[identity] += 1
                items[identity, copies[identity]] = key, item
    return items


def is_system(key: str, item: Any) -> bool:
    return key in SYSTEM_KEYS or dig(item, "role") in ("system", "developer")


def hash_of(data: bytes) -> bytes:
    """It is not keyed, so it must stay in memory."""
    return blake2b(data, digest_size=16).digest()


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


def _split(key: str, value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, list) else [value]:
        blocks = dig(item, "content")
        if key == "input" and isinstance(value, str):
            yield {"role": "user", "content": value}
        elif isinstance(blocks, list) and len(blocks) > 1 and "role" in item:
            # Agents add blocks to a message that they have already sent.
            yield item | {"content": blocks[:1]}
            yield from ({"role": item["role"], "content": [block]} for block in blocks[1:])
        else:
            yield item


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
