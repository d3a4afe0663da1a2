"""Find, among the tool results in a request, those of the calls that a run awaits."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ledger.gate.fingerprints import canonical
from ledger.gate.tool_evidence import Offer
from ledger.log.json_value import JsonValue, to_json
from ledger.providers.base import Json, ToolResult, WireFormat
from ledger.providers.conversation import ConversationPosition
from projections.values import label

_OTHER_LAST_ITEMS = 4  # a request may end with words or thoughts, beside its calls and results
_REMEMBERED_CONVERSATIONS = 32


@dataclass(frozen=True)
class AwaitedTool:
    """A tool call that a model asked for, whose result has not been seen."""

    id: str | None
    name: str
    arguments: JsonValue
    origin: ConversationPosition  # the request whose reply asked for it
    offer: Offer = field(default_factory=Offer)
    unclaimed_before: int = 0  # `unclaimed_entries` of its name, when it was asked for

    @cached_property
    def identity(self) -> int:
        return _identity(self.id, self.name, self.arguments)


class ResultMatcher:
    """Pairs results with calls, though ids may repeat and conversations interleave."""

    def __init__(self, awaited: dict[int, AwaitedTool]) -> None:
        self._awaited = awaited  # by call; its owner keeps it up to date
        self._asked: Counter[int] = Counter()  # every observed tool's `_identity`
        self._ids: Counter[str | None] = Counter()  # how many replies have used each
        # Of each conversation, the last request that held a result.
        self._last_with_results: list[ConversationPosition] = []

    def note_reply(self, tools: Collection[AwaitedTool]) -> None:
        self._asked.update({tool.identity for tool in tools})
        self._ids.update({tool.id for tool in tools})

    def note_carried(self, tool: AwaitedTool) -> None:
        """An earlier turn asked for it. Safe to repeat."""
        self._asked[tool.identity] = 1

    def note_results(
        self, origins: set[ConversationPosition], position: ConversationPosition
    ) -> None:
        """The request at `position` brought results for the replies to `origins`."""
        others = (other for other in self._last_with_results if other not in origins)
        self._last_with_results = [position, *others][:_REMEMBERED_CONVERSATIONS]

    def results_in(
        self,
        wire: WireFormat,
        body: Json,
        position: ConversationPosition,
        other_ids: Collection[str | None],
    ) -> list[ToolResult]:
        """A request's results, without the older ones if none of those is awaited or so named."""
        last = wire.read_last_results(body, 2 * len(self._awaited) + _OTHER_LAST_ITEMS)
        matched = self.match(last, position, ways=(True,))
        sought = {tool.id for call, tool in self._awaited.items() if call not in matched}
        sought.update(other_ids)
        # A call without an id can be answered under any.
        if None in sought or (sought and wire.may_have_results(body, sought)):
            return list(wire.read_results(body))
        return last

    def _continued(self, position: ConversationPosition) -> ConversationPosition | None:
        """Which request whose tools are awaited comes before `position` in its conversation."""
        origins = [tool.origin for tool in self._awaited.values() if self._ids[tool.id] > 1]
        origin = max(
            reversed(origins), key=lambda origin: origin.nearness_to(position), default=None
        )
        if origin is None or origin.is_named_by(position) or origin.is_extended_by(position):
            return origin
        # It may only repeat the old results of a conversation that awaits nothing.
        shared = origin.shared_with(position)
        return (
            None
            if any(other.shared_with(position) > shared for other in self._last_with_results)
            else origin
        )

    def match(
        self,
        results: Sequence[ToolResult],
        position: ConversationPosition,
        ways: Sequence[bool] = (True, False),
    ) -> dict[int, ToolResult]:
        """The result of each awaited call that has one among these."""
        # Some servers use one id again and again, or none. So match the newest first, and by the
        # arguments too before falling back on the id and name alone.
        matched: dict[int, ToolResult] = {}
        unused, continued = list(reversed(results)), self._continued(position)
        named = {None, *(result.id for result in results)}
        for by_arguments in ways:
            for call, tool in reversed(self._awaited.items()):
                if call in matched or tool.id not in named:
                    continue
                uses = self._asked[tool.identity] if by_arguments else self._ids[tool.id]
                if uses > 1 and tool.origin is not continued:
                    continue
                for place, result in enumerate(unused):
                    if self._answers(result, tool, by_arguments):
                        matched[call] = unused.pop(place)
                        break
        return matched

    def _answers(self, result: ToolResult, tool: AwaitedTool, by_arguments: bool) -> bool:
        # A framework makes up an id for a call that came without one.
        if tool.id not in (None, result.id) or label(result.name or tool.name) != tool.name:
            return False
        arguments = to_json(result.arguments)
        is_verbatim = arguments.data == tool.arguments.data
        identity = tool.identity if is_verbatim else _identity(tool.id, tool.name, arguments)
        if by_arguments:
            return identity == tool.identity
        # With the very arguments of another call, it is that call's result, sent again.
        return result.arguments is None or identity not in self._asked


def _identity(call_id: str | None, name: str, arguments: JsonValue) -> int:
    return hash((call_id, name, canonical(arguments)))
