"""The turns of a keyed run, and how each ended."""

from datetime import datetime
from typing import Literal, TypedDict

from ledger.queries.rows import ShownContent
from ledger.queries.run.calls import Place
from ledger.queries.run.history import History
from projections import events as ev


class TurnEnding(TypedDict):
    turn: int | None  # None for an entry that was refused
    version: int
    at: datetime
    status: str
    reason: str | None
    detail: str | None  # of its halt
    error: ShownContent | None


class TurnItem(Place):
    kind: Literal["turn"]
    turn: int
    owner: str


def stopped_turns(history: History) -> list[TurnEnding]:
    """The turns that did not complete."""
    turn: int | None = 1
    endings: list[TurnEnding] = []
    detail = None
    for version, event in history.entries:
        if isinstance(event, ev.TurnStarted):
            turn, detail = event.turn, None
        elif isinstance(event, ev.HaltEvent):
            detail = event.detail
        elif isinstance(event, ev.TurnEnded):
            if event.reason is not None:
                endings.append(
                    {
                        "turn": turn,
                        "version": version,
                        "at": event.at,
                        "status": event.status,
                        "reason": event.reason,
                        "detail": detail,
                        "error": history.content(event.error),
                    }
                )
            turn = detail = None
    return endings
