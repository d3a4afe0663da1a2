"""The interface of a wire format, and lenient readers for JSON that may have any shape."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from copy import copy
from enum import Enum, auto
from itertools import takewhile
from typing import Any, ClassVar, Literal, NamedTuple, Self

from ledger.log.parsed_item import ParsedList, gather_once
from ledger.prices import BilledUsage, Variant
from projections.money import Usage

Json = dict[str, Any]

_AZURE_DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")


class AskedTool(NamedTuple):
    """A tool that a model's reply asks for."""

    id: str | None  # the provider's
    name: str
    arguments: object


class ToolResult(NamedTuple):
    """A result in a request, with as much of its tool call as that request repeats."""

    id: str | None
    name: str | None
    arguments: object | None
    content: object
    failed: bool | None = None  # None where the format has no flag for it


class RequestInfo(NamedTuple):
    """What a request asks for."""

    output_cap: int | None
    streamed: bool = False
    choices: int = 1
    variant: Variant = ()
    server_tools: bool = False  # the provider does work of its own, which adds input and fees
    fees: Mapping[str, int] = {}  # units to hold, such as web searches
    follows: str | None = None  # the id of a reply that the provider prepends, with its input
    has_unseen_input: bool = False  # it names input that only the provider has
    can_be_followed: bool = False  # a later request can name its reply
    # Of "audio", "image" and "video": what it holds and what may come back, at their own prices.
    input_media: tuple[str, ...] = ()
    output_media: tuple[str, ...] = ()


class Reply(NamedTuple):
    """What a reply says."""

    usage: Usage | None = None
    tools: tuple[AskedTool, ...] = ()
    id: str | None = None
    served_model: str | None = None
    variant: Variant | None = None
    extras: Mapping[str, int] = {}
    # `usage` by model, if any did work beside the one requested.
    shares: tuple[BilledUsage, ...] = ()
    error: object = None  # one that came with status 200
    is_unbilled: bool = False  # the model was never asked, so counts of zero are true
    has_output: bool = True  # whether the model wrote anything
    early_usage: Usage | None = None  # what a stream had counted, where it gave no final `usage`
    is_pending: bool = False  # the provider is still at work, and a poll can give the usage
    other_choices: tuple[tuple[AskedTool, ...], ...] = ()  # the tools of each, beside `tools`


class StreamState(Enum):
    """What one event means for the rest of its stream."""

    MORE = auto()
    KEEP_ALIVE = auto()  # it says nothing, so it may overtake events that are held back
    CLOSING = auto()  # the model has finished, and only bookkeeping follows
    OURS = auto()  # sent only because we asked for it
    DONE = auto()


class Assembler(ABC):
    """Builds, from a stream's events, the body that the same reply would have had unstreamed."""

    began_output = False  # set where the body leaves out output that is not finished

    @abstractmethod
    def take(self, event: Json) -> StreamState: ...

    def has_tool_call(self, event: Json) -> bool:
        """Whether the event has a part of a call that the client would run. Asked before `take`."""
        return False

    @abstractmethod
    def body(self, *, closed: bool) -> Json:
        """Without `closed` the stream was cut, and any usage so far is not the whole."""

    def early_usage(self) -> Json | None:
        """The largest counts so far, in the shape of the body's `usage`."""
        return None


class WireFormat(ABC):
    """How to read and cap one endpoint's requests, read its replies, and play its streams back."""

    path_end: ClassVar[str]
    catalogue: ClassVar[str]  # whose prices to try for a model that names no provider
    framing: Literal["sse", "lines", "array", "aws"] = "sse"
    least_output_cap: ClassVar[int] = 0  # a lower one makes the request invalid
    caches_unasked: ClassVar[bool] = True
    is_turn: ClassVar[bool] = True  # False for a call that is no step of the agent's loop
    omits_cached_input: ClassVar[bool] = False  # so an input count of 0 can be true
    poll_path: ClassVar[str | None] = None  # a pattern for what follows `path_end` in a poll
    is_conversation: ClassVar[bool] = True  # False where no request builds on another
    cap_keys: ClassVar[tuple[str, ...]] = ()  # those that we may add; no server ignores the first
    # Names the list of messages, if a result is read from nothing that comes before its call.
    history_key: ClassVar[str | None] = None

    _deployment: str | None = None

    def for_path(self, path: str) -> Self | None:
        """This format, if it is the one spoken at `path`, which has no "/" at its end.

        Where the path names the model or asks for a stream, return a copy that remembers it.
        """
        if not path.endswith(self.path_end):
            return None
        found = copy(self)
        found._deployment = named[1] if (named := _AZURE_DEPLOYMENT.search(path)) else None  # noqa: SLF001
        return found

    def for_query(self, query: Mapping[str, str]) -> Self:
        """This format, with the framing that a request's query asks for."""
        return self

    def framing_of(self, content_type: str) -> str:
        """How a stream that came with this type is cut into events."""
        return self.framing

    def as_messages(self, body: Json) -> Json:
        """The prompt in a shape that the estimate and the outline read. It is never sent."""
        return body

    def is_blank(self, reply: Json) -> bool | None:
        """Whether the model finished with no words, or None if the common reader can tell."""
        return None

    def knows(self, body: Json) -> bool:
        """False where the path also serves other formats, and this body is in one of those."""
        return True

    def model_name(self, body: Json) -> str | None:
        return text(body.get("model")) or self._deployment

    @abstractmethod
    def read_request(self, body: Json) -> RequestInfo: ...

    @abstractmethod
    def read_results(self, body: Json) -> Iterator[ToolResult]: ...

    def read_last_results(self, body: Json, items: int) -> list[ToolResult]:
        """The end of `read_results`, as far as the history's last `items` suffice to tell it."""
        if self.history_key is None or not isinstance(history := body.get(self.history_key), list):
            return []
        results = list(self.read_results(body | {self.history_key: history[-items:]}))
        # The call of a result without arguments may be further back.
        return list(takewhile(lambda each: each.arguments is not None, reversed(results)))[::-1]

    def may_have_results(self, body: Json, call_ids: set[str | None]) -> bool:
        """False only if none of `read_results` has one of these ids."""
        if (key := self.history_key) is None:
            return True
        ids = gather_once(
            lambda item: [result.id for result in self.read_results({key: [item]})],
            objects(body.get(key)),
            name=type(self),
        )
        return not call_ids.isdisjoint(ids)

    @abstractmethod
    def prepare(self, body: Json, cap: int | None, host: str) -> Json:
        """The keys to change so that the request keeps to `cap` and its reply reports usage."""

    def tools_off(self, body: Json) -> Json:
        """The keys to change so that the model answers in words, and calls no tool.

        None removes a key.
        """
        return {}

    def refused_keys(self, body: Json, host: str) -> frozenset[str]:
        """The keys that this server is known to refuse, and that we therefore never add."""
        return frozenset()

    @abstractmethod
    def read_reply(self, body: Json) -> Reply: ...

    def completed(self, reply: Reply, request: Json, headers: Mapping[str, str]) -> Reply:
        """Add what bears on the price, and shows only in the request or in the reply's headers."""
        return reply

    def assembler(self, request: Json) -> Assembler | None:
        """None for a format that has no streams."""
        return None

    def stream_events(self, request: Json, reply: Json, is_whole: bool) -> Iterator[Json | str]:
        """The assembler's inverse, for a replay. A reply that was cut stops where it stopped."""
        return iter(())

    def write_stream(self, request: Json, reply: Json, *, is_whole: bool) -> Iterator[bytes]:
        """Turn a stored reply back into the bytes of a stream, each part in one piece."""
        for event in self.stream_events(request, reply, is_whole):
            data = event if isinstance(event, str) else json.dumps(event)
            name = f"event: {kind}\n" if (kind := dig(event, "type")) else ""
            yield (f"{name}data: {data}\n\n" if self.framing == "sse" else f"{data}\n").encode()


def dig(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def settings(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    if type(value) is ParsedList:
        return value
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def count(value: Any) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def positive(value: Any) -> int | None:
    """Servers take 0 and -1 to mean no cap."""
    number = count(value)
    return number if number is not None and number > 0 else None


def variant_of(body: Any, key: str) -> Variant | None:
    chosen = text(dig(body, key))
    return None if chosen is None else ((key, chosen),)


def usage_of(input: Any, output: Any, cached: Any = None, written: Any = None) -> Usage | None:
    """A `Usage` from a provider's counts, or None unless both input and output are told."""
    input_tokens, output_tokens = count(input), count(output)
    if input_tokens is None or output_tokens is None:
        return None
    return Usage(
        input=input_tokens,
        output=output_tokens,
        cached_input=count(cached) or 0,
        cache_write=count(written) or 0,
    )


def largest_counts(earlier: Any, later: Any) -> Any:
    """Merge two of a stream's usage objects. Counts add up as it goes, so none can shrink."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: largest_counts(earlier.get(key), new) for key, new in later.items()}
    if type(earlier) in (int, float) and type(later) in (int, float):
        return max(earlier, later)
    return earlier if later is None else later


def parsed_arguments(arguments: object) -> object:
    """A tool's arguments, which some providers send as JSON in a string. Other text stays text."""
    if arguments is None or arguments == "":
        return {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def plain_text(content: Any) -> Any:
    """The text of a list of text blocks. Anything else is left as it is."""
    blocks = objects(content)
    if blocks and len(blocks) == len(content) and all(text(b.get("text")) for b in blocks):
        return "\n".join(block["text"] for block in blocks)
    return content
