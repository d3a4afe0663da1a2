"""Tells a run's lines of conversation apart, by finding the earlier reply that a request follows.

What it finds is recorded with the request, so no verdict depends on this memory.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from ledger.gate.sender import Sender
from ledger.providers.base import AskedTool
from ledger.providers.messages import History, Outline
from projections.requests import LinePlace
from projections.run_state import RunState
from projections.run_streaks import REMEMBERED_REPLIES


@dataclass(eq=False)
class Exchange:
    """One request and its reply. Once it is answered, it keeps nothing that was said."""

    setup: int
    messages: frozenset[int | tuple[int, int]]  # see `History.identities`
    last_message: int | None
    named: tuple[str | None, str | None]  # the reply and the conversation that it names
    result_ids: Collection[str | None]  # only until the reply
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
        same = _same_requests(self._latest_first, new)
        new.is_shared = self._is_shared(new, same, under_way)
        messages = outline.history.messages
        parent, end = None if new.is_shared else _sent_before(new, same), len(messages)
        is_proved = False
        if parent is None and (proved := self._proved(new, outline.history)):
            (parent, end), is_proved = proved, True
        # A history that is cut back to its opening repeats an exchange that is long past.
        is_past = is_proved and parent and parent.is_followed and not any(new.named)
        is_lost = parent is None or (is_past and not _has_results(new, parent))
        if (
            is_lost
            and not new.is_shared
            and (rewritten := self._rewritten(new, outline, under_way))
        ):
            parent, end, is_proved = rewritten, -1, False
        if parent is None:
            return new
        new.parent, new.guessed_from = parent, None if is_proved else parent
        since = messages[end + 1 :]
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
            older = kept[REMEMBERED_REPLIES // 2 :][::-1]
            of_least_use = [old for old in older if old.is_followed] or older
            forgotten = next((old for old in of_least_use if old.reply != "calls"), of_least_use[0])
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
                return

    def call_of(self, reply_id: str | None) -> int | None:
        return next((old.call for old in self._latest_first if old.reply_id == reply_id), None)

    def _is_shared(self, new: Exchange, same: list[Exchange], under_way: UnderWay) -> bool:
        """Whether others send this request too, so that its coming again shows no loop."""
        return bool(_same_requests(self._in_flight, new)) or any(
            old.is_shared or (_is_unfinished(old, new) and _is_of_another(old, new, under_way))
            for old in same
        )

    def _proved(self, new: Exchange, history: History) -> tuple[Exchange, int] | None:
        """The exchange that the request names or repeats, and where in the request that ends."""
        reply_id, conversation_id = new.named
        for old in self._latest_first if reply_id or conversation_id else ():
            if (reply_id and old.reply_id == reply_id) or (
                conversation_id and old.named[1] == conversation_id
            ):
                return old, -1
        places, results = history.places, history.result_places
        latest, equals = -1.0, list[Exchange]()
        for old in self._latest_first:
            answered = -1
            for tool_id in old.tool_ids:
                if tool_id in results and results[tool_id] > answered:
                    answered = results[tool_id]
            if answered >= 0:
                end = answered - 0.5  # before an exchange that ended with that result
            elif old.last_message in places and (old.setup == new.setup or old.brought_results):
                end = places[old.last_message]
            elif old.setup == new.setup and old.messages < new.messages:
                end = len(old.messages) - 1
            else:
                continue
            if end > latest:
                latest, equals = end, [old]
            elif end == latest:
                equals.append(old)
        if not equals:
            return None
        # Ids and messages can repeat, so the rest of the history decides between equals.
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
        asked = {m.identity for m in outline.history.messages if m.kind == "user"}
        has_examples = any(message.kind == "answer" for message in outline.history.messages)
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


def _same_requests(exchanges: list[Exchange], new: Exchange) -> list[Exchange]:
    messages, setup, named = new.messages, new.setup, new.named
    return [e for e in exchanges if e.messages == messages and (e.setup, e.named) == (setup, named)]


def _sent_before(new: Exchange, same: list[Exchange]) -> Exchange | None:
    """The latest of the same requests, if nothing came of its reply."""
    # Where the provider keeps the history, the same words do not make the same request.
    return same[0] if same and _is_unfinished(same[0], new) and not new.named[1] else None


def _has_results(new: Exchange, old: Exchange) -> bool:
    return any(tool_id in new.result_ids for tool_id in old.tool_ids)


def _is_unfinished(old: Exchange, new: Exchange) -> bool:
    is_unanswered = _awaits_results(old) and not _has_results(new, old)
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
    history, messages = outline.history, outline.history.messages
    kinds = [message.kind for message in messages[-2:]]
    return Exchange(
        outline.setup,
        history.identities,
        messages[-1].identity if messages else None,
        (follows, outline.conversation_id),
        history.result_places,
        bool(history.result_places),
        kinds == ["results", "user"] or (bool(messages) and messages[-1].ends_with_user),
        outline.forces_a_tool,
        outline.user_text,
        sender,
    )
