"""The outline of a request's conversation, and whether a reply is blank, in the common formats."""

from itertools import compress
from operator import not_
from typing import Any, Literal, NamedTuple

from ledger.log.parsed_item import map_once, once_per_item
from ledger.providers.base import Json, dig, objects, plain_text, text

_SETUP_KEYS = ("model", "system", "instructions", "tools", "seed")
_SYSTEM = ("system", "developer")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_NOT_SAID = frozenset(
    {"role", "type", "id", "status", "phase", "reasoning_content", "reasoning_details", *_THOUGHTS}
)


class Message(NamedTuple):
    """One message or other item of a request."""

    kind: Literal["user", "answer", "calls", "results"]
    identity: int  # the same when a later request repeats it
    result_ids: tuple[str | None, ...] = ()
    ends_with_user: bool = False  # the user's words come after results, in the same message


class Outline(NamedTuple):
    """What tells one conversation from another."""

    setup: int  # stands for the model, the system prompt, the tools and the seed
    messages: tuple[Message, ...]
    user_text: str  # of its last message, if that is the user's
    conversation_id: str | None  # where the provider keeps the history
    forces_a_tool: bool  # so the call that comes back is an answer in a fixed shape


def read_outline(body: Json) -> Outline:
    given = body.get("messages") or body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)
    messages = map_once(_message, items)
    others = compress(items, map(not_, messages))
    system = next(([item.get("content")] for item in others if item.get("role") in _SYSTEM), [])
    last = next((item for item in reversed(items) if item.get("role") not in _SYSTEM), {})
    setup = [*(body.get(key) for key in _SETUP_KEYS), *system]
    choice, kept = body.get("tool_choice"), body.get("conversation")
    must_call = (dig(choice, "type") or choice) in ("required", "any")
    has_one_way = must_call and len(objects(body.get("tools"))) == 1
    return Outline(
        hash(tuple(map(_setup_identity, setup))),
        tuple(filter(None, messages)),
        str(last.get("content")) if last.get("role") == "user" else "",
        text(kept) or text(dig(kept, "id")),
        has_one_way or bool(dig(choice, "name") or dig(choice, "function", "name")),
    )


def is_blank(reply: Json) -> bool:
    """Whether the model finished with nothing but white space and its own thoughts.

    A body that does not say how it ended may keep its answer where we do not look.
    """
    if not any(reply.get(key) for key in ("choices", "stop_reason", "status", "done")):
        return False
    said = [choice.get("message") for choice in objects(reply.get("choices"))]
    said += (reply[key] for key in ("content", "output", "message") if key in reply)
    return bool(said) and _says_nothing(said)


def _says_nothing(part: Any) -> bool:
    if isinstance(part, list):
        return all(map(_says_nothing, part))
    if isinstance(part, dict):
        if part.get("type") not in (None, "message", "text", "output_text"):
            return part["type"] in _THOUGHTS
        return all(_says_nothing(value) for key, value in part.items() if key not in _NOT_SAID)
    return part is None or (isinstance(part, str) and not part.strip())


def _message(item: Json) -> Message | None:
    if item.get("role") in _SYSTEM or item.get("type") == "reasoning":
        return None
    role, blocks = item.get("role"), objects(item.get("content"))
    rest = [value for key, value in item.items() if key != "content"]
    identity = hash(repr((rest, _content(item.get("content")))))
    if role in ("tool", "function") or str(item.get("type")).endswith("_output"):
        return Message(
            "results", identity, (text(item.get("tool_call_id") or item.get("call_id")),)
        )
    if ids := [text(b.get("tool_use_id")) for b in blocks if b.get("type") == "tool_result"]:
        return Message("results", identity, tuple(ids), blocks[-1].get("type") == "text")
    if role == "user":
        return Message("user", identity)
    asks = item.get("tool_calls") or item.get("function_call") or role is None
    asks = asks or any(block.get("type") == "tool_use" for block in blocks)
    return Message("calls" if asks else "answer", identity)


def _setup_identity(part: Any) -> int:
    part = plain_text(part)
    return hash(tuple(map(_block_identity, objects(part))) or repr(part))


@once_per_item
def _block_identity(block: Json) -> int:
    return hash(repr(_unmarked(block)))


def _content(content: Any) -> Any:
    content = plain_text(content)
    return list(map(_unmarked, objects(content))) or content


def _unmarked(block: Json) -> list[tuple[str, Any]]:
    """Without the cache marks, which move from request to request."""
    return [item for item in block.items() if item[0] != "cache_control"]
