"""Tells a run's lines of conversation apart, by finding the earlier reply that a request follows.

What it finds is recorded with the request, so no verdict depends on this memory.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Literal, NamedTuple, Self

from ledger.gate.sender import Sender
from ledger.providers.base import AskedTool
from ledger.providers.messages import Outline
from projections.requests import LinePlace
from projections.run_streaks import REMEMBERED_REPLIES
from projections.state import RunState

_IDENTITY, _RESULT_IDS = attrgetter("identity"), attrgetter("result_ids")


@dataclass(eq=False)
class Exchange:
    """One request and its reply. Once it is answered, it keeps nothing that was said."""

    setup: int
    messages: frozenset[int | tuple[int, int]]  # each one's identity; a later copy's has a number
    last_message: int | None
    named: tuple[str | None, str | None]  # the reply and the conversation that it names
    result_ids: frozenset[str | None]  # only until the reply
    brought_results: bool
    interrupts_work: bool  # the user's words follow results, as in a request for a summary
    forces_a_tool: bool
    user_text: str  # only until the reply
    sender: Sender
    is_shared: bool = False  # several agents, or samples, send this same request
    place: LinePlace = field(default_factory=LinePlace)
    parent: "Exchange | None" = None  # only until the reply
    guessed_from: "Exchange | None" = None  # the parent, if nothing in the request proved it
    call: int = 0
    reply: Literal["answer", "calls", "empty"] = "answer"
    reply_id: str | None = None
    tool_ids: frozenset[str] = frozenset()
    # Of its tools, those that a later request would name only in telling what was done.
    telling_names: frozenset[str] = frozenset()
    is_followed: bool = False
    got_results: bool = False  # a later request brought them


class UnderWay(NamedTuple):
    """A run's unfinished work, each by the number of a model call."""

    in_flight: Collection[int]
    awaited: Collection[int]  # their tools have no outcome
    running: Collection[int]  # their tools were entered, and have not returned

    @classmethod
    def of(cls, state: RunState) -> Self:
        tools = state.open_tools.values()
        return cls(
            {number for number, call in state.open_calls.items() if call.counted.basis == "held"},
            {tool.started.asked_by or 0 for tool in tools},
            {tool.started.asked_by or 0 for tool in tools if tool.is_running},
        )


class LineTracker:
    """Remembers a run's latest exchanges."""

    def __init__(self) -> None:
        self._latest_first: list[Exchange] = []
        self._in_flight: list[Exchange] = []

    def place(
        self, outline: Outline, follows: str | None, sender: Sender, under_way: UnderWay
    ) -> Exchange:
        """Find a request's line."""
        new = _exchange(outline, follows, sender)
        self._in_flight = [old for old in self._in_flight if old.call in under_way.in_flight]
        new.is_shared = self._is_shared(new, under_way)
        parent, end = None if new.is_shared else self._sent_before(new), len(outline.messages)
        is_proved = False
        if parent is None and (proved := self._proved(new, outline)):
            (parent, end), is_proved = proved, True
        # A history that is cut back to its opening repeats an exchange that is long past.
        is_past = is_proved and parent and parent.is_followed and not any(new.named)
        is_lost = parent is None or (is_past and parent.tool_ids.isdisjoint(new.result_ids))
        if (
            is_lost
            and not new.is_shared
            and (rewritten := self._rewritten(new, outline, under_way))
        ):
            parent, end, is_proved = rewritten, -1, False
        if parent is None:
            return new
        new.parent, new.guessed_from = parent, None if is_proved else parent
        since = outline.messages[end + 1 :]
        kinds = [message.kind for message in since]
        if parent.reply == "answer":
            user_spoke = is_proved and any(m.kind == "user" or m.ends_with_user for m in since)
        elif parent.reply == "empty" or parent.call in under_way.awaited:
            # Results may come as the user's words, so only new words show that things moved on.
            is_news = any(m.kind == "user" and m.identity not in parent.messages for m in since)
            user_spoke = is_news and (is_proved or not parent.brought_results)
        else:
            user_spoke = is_proved and new.brought_results and kinds[-2:] == ["answer", "user"]
        splits_line = is_proved and new.brought_results and _was_misplaced(parent)
        new.place = LinePlace(
            follows=parent.call, new_user_message=user_spoke, splits_line=splits_line
        )
        return new

    def sent(self, exchange: Exchange, call: int) -> None:
        """Note that the request was admitted."""
        exchange.call = call
        self._in_flight.append(exchange)
        if exchange.parent and exchange.brought_results and not exchange.guessed_from:
            exchange.parent.got_results = True

    def answered(
        self, exchange: Exchange, reply_id: str | None, tools: Sequence[AskedTool], is_empty: bool
    ) -> None:
        """Note the reply, which later requests can now follow."""
        exchange.reply = "calls" if tools else "empty" if is_empty else "answer"
        exchange.reply_id, exchange.result_ids = reply_id, frozenset()
        exchange.tool_ids = frozenset(tool.id for tool in tools if tool.id)
        told, exchange.user_text = "" if exchange.guessed_from else exchange.user_text, ""
        exchange.telling_names = frozenset(tool.name for tool in tools if tool.name not in told)
        if (parent := exchange.parent) is not None:
            parent.is_followed, exchange.parent = True, None
        kept = [exchange, *self._latest_first]
        if len(kept) > REMEMBERED_REPLIES:
            older = reversed(kept[REMEMBERED_REPLIES // 2 :])
            forgotten = min(older, key=lambda old: (not old.is_followed, old.reply == "calls"))
            forgotten.guessed_from = None  # or a chain of guesses would never be freed
            kept.remove(forgotten)
        self._latest_first = kept

    def note_tools(
        self, call: int | None, tools: Sequence[AskedTool], *, are_answers: bool
    ) -> None:
        """Note what a reply's tool calls proved to be, once they are admitted."""
        for old in self._latest_first:
            if old.call == call:
                old.reply = "answer" if are_answers else "calls"
                old.tool_ids = frozenset(tool.id for tool in tools if tool.id)

    def call_of(self, reply_id: str | None) -> int | None:
        return next((old.call for old in self._latest_first if old.reply_id == reply_id), None)

    def _is_shared(self, new: Exchange, under_way: UnderWay) -> bool:
        """Whether others send this request too, so that its coming again shows no loop."""
        return any(_is_same_request(old, new) for old in self._in_flight) or any(
            old.is_shared or (_is_unfinished(old, new) and _is_of_another(old, new, under_way))
            for old in self._latest_first
            if _is_same_request(old, new)
        )

    def _sent_before(self, new: Exchange) -> Exchange | None:
        """The same request, if nothing came of its reply."""
        for old in self._latest_first:
            if _is_same_request(old, new):
                # Where the provider keeps the history, the same words do not make the same request.
                return old if _is_unfinished(old, new) and not new.named[1] else None
        return None

    def _proved(self, new: Exchange, outline: Outline) -> tuple[Exchange, int] | None:
        """The exchange that the request names or repeats, and where in the request that ends."""
        reply_id, conversation_id = new.named
        for old in self._latest_first:
            if (reply_id and old.reply_id == reply_id) or (
                conversation_id and old.named[1] == conversation_id
            ):
                return old, -1
        messages = outline.messages
        backwards = reversed(range(len(messages)))
        replied = next((at for at in backwards if messages[at].kind in ("answer", "calls")), 0)
        places = dict(zip(map(_IDENTITY, messages), range(replied), strict=False))
        results = {id_: at for at, ids in enumerate(map(_RESULT_IDS, messages)) for id_ in ids}
        ends: dict[Exchange, float] = {}
        for old in self._latest_first:
            if answers := [results[tool_id] for tool_id in old.tool_ids if tool_id in results]:
                ends[old] = max(answers) - 0.5  # before an exchange that ended with that result
            elif old.last_message in places and (old.setup == new.setup or old.brought_results):
                ends[old] = places[old.last_message]
            elif old.setup == new.setup and old.messages < new.messages:
                ends[old] = len(old.messages) - 1
        if not ends:
            return None
        # Ids and messages can repeat, so the rest of the history decides between equals.
        latest = max(ends.values())
        equals = [old for old, end in ends.items() if end == latest]
        if len(equals) == 1:
            return equals[0], int(latest)
        best = max(
            equals,
            key=lambda old: (
                not old.is_followed,
                old.messages <= new.messages,
                len(old.messages & new.messages),
                old.setup == new.setup,
            ),
        )
        return best, int(latest)

    def _rewritten(self, new: Exchange, outline: Outline, under_way: UnderWay) -> Exchange | None:
        """Work that the same agent left unfinished, if this may be a summary of its history."""
        asked = {m.identity for m in outline.messages if m.kind == "user"}
        has_examples = any(message.kind == "answer" for message in outline.messages)
        for old in self._latest_first:
            if old.setup != new.setup or old.is_followed or old.got_results:
                continue
            if _is_of_another(old, new, under_way):
                continue
            if old.reply == "answer" and old.interrupts_work:
                return old
            if _awaits_results(old) and (
                old.brought_results
                or (not has_examples and not asked.isdisjoint(old.messages))
                or any(name in new.user_text for name in old.telling_names)
                or (old.guessed_from and old.guessed_from.brought_results)
            ):
                return old
        return None


def _is_same_request(old: Exchange, new: Exchange) -> bool:
    return old.messages == new.messages and old.setup == new.setup and old.named == new.named


def _is_unfinished(old: Exchange, new: Exchange) -> bool:
    is_unanswered = _awaits_results(old) and old.tool_ids.isdisjoint(new.result_ids)
    return old.reply == "empty" or is_unanswered


def _is_of_another(old: Exchange, new: Exchange, under_way: UnderWay) -> bool:
    """An agent whose tool is still running is not the one that asks now."""
    return old.call in under_way.running or new.sender.is_other_than(old.sender)


def _awaits_results(old: Exchange) -> bool:
    return old.reply == "calls" and not (old.forces_a_tool or old.got_results)


def _was_misplaced(exchange: Exchange) -> bool:
    """Whether a request whose results now came back was, after all, another agent's first."""
    guess = exchange.guessed_from
    return guess is not None and (guess.got_results or not guess.brought_results)


def _exchange(outline: Outline, follows: str | None, sender: Sender) -> Exchange:
    messages = outline.messages
    kinds = [message.kind for message in messages[-2:]]
    said: frozenset[int | tuple[int, int]] = frozenset(map(_IDENTITY, messages))
    if len(said) < len(messages):
        copies = Counter(map(_IDENTITY, messages)).items()
        said |= {(key, n + 1) for key, count in copies if count > 1 for n in range(1, count)}
    return Exchange(
        outline.setup,
        said,
        messages[-1].identity if messages else None,
        (follows, outline.conversation_id),
        frozenset(chain.from_iterable(map(_RESULT_IDS, messages))),
        any(message.kind == "results" for message in messages),
        kinds == ["results", "user"] or (bool(messages) and messages[-1].ends_with_user),
        outline.forces_a_tool,
        outline.user_text,
        sender,
    )
