"""A run's warnings, and the limits that would have stopped it."""

from datetime import datetime
from typing import TypedDict

from ledger.queries.run.history import History
from projections.events import LimitNotice
from projections.notices import describe_notice


class Notice(TypedDict):
    version: int
    at: datetime
    type: str
    limit: str | None
    scope: str
    reason: str
    detail: str


def notices_of(history: History) -> list[Notice]:
    return [
        {
            "version": version,
            "at": event.at,
            "type": event.type,
            "limit": event.limit,
            "scope": event.scope,
            "reason": event.reason,
            "detail": describe_notice(event),
        }
        for version, event in history.entries
        if isinstance(event, LimitNotice)
    ]
