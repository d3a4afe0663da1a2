"""Admit the tools that a reply asks for, once in a run however often that reply is fetched."""

from functools import partial
from weakref import WeakKeyDictionary

from ledger.gate.draft import Draft
from ledger.gate.tool_evidence import Offer
from ledger.gate.writer import RunWriter
from ledger.providers.base import Reply
from ledger.providers.conversation import ConversationPosition
from projections.tool_charges import tool_request
from projections.values import label

_awaited_replies: WeakKeyDictionary[RunWriter, set[str | None]] = WeakKeyDictionary()
_admitted_replies: WeakKeyDictionary[RunWriter, set[str | None]] = WeakKeyDictionary()


def admit_tools(
    writer: RunWriter,
    draft: Draft,
    reply: Reply,
    step: int | None,
    position: ConversationPosition,
    offer: Offer | None = None,
) -> None:
    """Count the reply's tools, or halt. An agent acts on one choice, so each must fit alone."""
    first, *others = [tools for tools in (reply.tools, *reply.other_choices) if tools] or [()]
    for tools in () if draft.state.started.is_driven else others:
        names = (label(tool.name) for tool in tools)
        draft.check_or_halt(tool_request(names, writer.context.tool_prices_micros))
    writer.tools.observe_calls(draft, first, step, position, offer)
    if first:
        draft.after_commit.append(
            partial(_admitted_replies.setdefault(writer, set()).add, reply.id)
        )


def awaited_replies(writer: RunWriter) -> set[str | None]:
    """The ids of the replies whose end this run was the first to fetch."""
    return _awaited_replies.setdefault(writer, set())


def has_admitted(writer: RunWriter, reply: Reply) -> bool:
    return reply.id in _admitted_replies.get(writer, ())
