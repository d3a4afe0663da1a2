"""The outline of a request's conversation, and whether a reply is blank, in the common formats."""

from typing import Any, Literal, NamedTuple

from ledger.log.parsed_item import fold_once, map_once, once_per_item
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


class History(NamedTuple):
    """A request's messages, and where each is found. Requests share these, so never change one."""

    messages: tuple[Message, ...]
    identities: frozenset[int | tuple[int, int]]  # a later copy's has a number
    copies: dict[int, int]  # of each identity that comes more than once
    last_reply: int  # its index, or 0
    places: dict[int, int]  # each identity's last index before `last_reply`
    result_places: dict[str | None, int]  # the last index of each id of a result
    system: tuple[Any, ...]  # the content of the first system message, if there is one


_NO_HISTORY = History((), frozenset(), {}, 0, {}, {}, ())


class Outline(NamedTuple):
    """What tells one conversation from another."""

    setup: int  # stands for the model, the system prompt, the tools and the seed
    history: History
    user_text: str  # of its last message, if that is the user's
    conversation_id: str | None  # where the provider keeps the history
    forces_a_tool: bool  # so the call that comes back is an answer in a fixed shape


def read_outline(body: Json) -> Outline:
    given = body.get("messages") or body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)
    history = fold_once(_extended, _NO_HISTORY, items)
    last = next((item for item in reversed(items) if item.get("role") not in _SYSTEM), {})
    setup = [*(body.get(key) for key in _SETUP_KEYS), *history.system]
    choice, kept = body.get("tool_choice"), body.get("conversation")
    must_call = (dig(choice, "type") or choice) in ("required", "any")
    has_one_way = must_call and len(objects(body.get("tools"))) == 1
    return Outline(
        hash(tuple(map(_setup_identity, setup))),
        history,
        str(last.get("content")) if last.get("role") == "user" else "",
        text(kept) or text(dig(kept, "id")),
        has_one_way or bool(dig(choice, "name") or dig(choice, "function", "name")),
    )


def _extended(earlier: History, items: list[Json]) -> History:
    messages, last_reply, system = list(earlier.messages), earlier.last_reply, earlier.system
    copies, result_places = earlier.copies.copy(), earlier.result_places.copy()
    new: set[int | tuple[int, int]] = set()
    for item, message in zip(items, map_once(_message, items), strict=True):
        if message is None:
            if not system and item.get("role") in _SYSTEM:
                system = (item.get("content"),)
            continue
        kind, identity, result_ids, _ = message
        if identity in new or identity in earlier.identities:
            copies[identity] = copies.get(identity, 1) + 1
            new.add((identity, copies[identity]))
        else:
            new.add(identity)
        for result_id in result_ids:
            result_places[result_id] = len(messages)
        if kind in ("answer", "calls"):
            last_reply = len(messages)
        messages.append(message)
    before_reply = {messages[at].identity: at for at in range(earlier.last_reply, last_reply)}
    identities, places = earlier.identities | new, earlier.places | before_reply
    return History(tuple(messages), identities, copies, last_reply, places, result_places, system)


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
