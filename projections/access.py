"""Who may use the console, and whose content they have read there."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import AwareDatetime, NonNegativeInt

from projections.actor import Actor
from projections.events import Event
from projections.state import InconsistentLog

TOKENS_STREAM = "admin:tokens"
# Not under `admin:`, as every bundle would then name the runs that anybody has read.
READS_STREAM = "access:reads"

Role = Literal["viewer", "investigator", "approver", "operator"]


class AccessEvent(Event):
    by: str
    actor: Actor | None = None


class TokenCreated(AccessEvent):
    type = "token.created"
    name: str
    role: Role
    sha256: str  # of the token, which is kept nowhere
    expires_at: AwareDatetime | None = None


class TokenRevoked(AccessEvent):
    type = "token.revoked"
    sha256: str


class ContentRead(AccessEvent):
    type = "content.read"
    page: str  # its pattern, since an address or a search's text can hold personal data
    run_ids: tuple[str, ...] = ()
    searched_runs: NonNegativeInt = 0


ACCESS_EVENT_TYPES: dict[str, type[Event]] = {
    kind.type: kind for kind in (TokenCreated, TokenRevoked, ContentRead)
}


class Token(NamedTuple):
    created: TokenCreated
    revoked: TokenRevoked | None = None

    def status(self, now: datetime) -> Literal["valid", "expired", "revoked"]:
        if self.revoked:
            return "revoked"
        end = self.created.expires_at
        return "expired" if end and now >= end else "valid"


def token_after(tokens: Mapping[str, Token], event: Event) -> Token:
    """The token that an event makes or changes. `tokens` has the earlier ones, by their hash."""
    match event:
        case TokenCreated() if event.sha256 not in tokens:
            return Token(event)
        case TokenRevoked() if (token := tokens.get(event.sha256)) and not token.revoked:
            return token._replace(revoked=event)
    raise InconsistentLog(f"this {event.type} has no place in {TOKENS_STREAM}")
