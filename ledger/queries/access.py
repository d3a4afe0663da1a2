"""The console's tokens, and the record of who read content there."""

from collections.abc import Iterator
from datetime import datetime
from hashlib import sha256
from typing import Literal, TypedDict

from ledger.errors import LedgerError
from ledger.log.store import Store
from ledger.log.streams import read_events
from projections.access import READS_STREAM, TOKENS_STREAM, ContentRead, Role, Token, token_after
from projections.actor import Actor
from projections.state import InconsistentLog


class TokenRow(TypedDict):
    name: str
    role: Role
    status: Literal["valid", "expired", "revoked"]
    created_at: datetime
    created_by: str
    expires_at: datetime | None
    revoked_at: datetime | None
    revoked_by: str | None


class ReadRow(TypedDict):
    at: datetime
    by: str
    actor: Actor | None
    page: str
    run_ids: list[str]
    searched_runs: int


def token_hash(secret: str) -> str:
    """A token is 256 random bits, so it needs no salt and no slow hash."""
    return sha256(secret.encode(errors="replace")).hexdigest()


def read_tokens(store: Store) -> dict[str, Token]:
    """Every token by its hash, oldest first. Damage is an error, so that it lets nobody in."""
    tokens: dict[str, Token] = {}
    for _, event in read_events(store, TOKENS_STREAM):
        try:
            token = token_after(tokens, event)
        except InconsistentLog as error:
            raise LedgerError(f"{error}; see: haltledger audit") from None
        tokens[token.created.sha256] = token
    return tokens


def list_tokens(store: Store, now: datetime) -> list[TokenRow]:
    return [token_row(token, now) for token in read_tokens(store).values()]


def token_row(token: Token, now: datetime) -> TokenRow:
    created, revoked = token
    return {
        "name": created.name,
        "role": created.role,
        "status": token.status(now),
        "created_at": created.at,
        "created_by": created.by,
        "expires_at": created.expires_at,
        "revoked_at": revoked.at if revoked else None,
        "revoked_by": revoked.by if revoked else None,
    }


def list_reads(
    store: Store, run_id: str | None = None, by: str | None = None, since: datetime | None = None
) -> Iterator[ReadRow]:
    """Oldest first."""
    for _, event in read_events(store, READS_STREAM):
        if (
            isinstance(event, ContentRead)
            and run_id in (None, *event.run_ids)
            and by in (None, event.by)
            and (since is None or event.at >= since)
        ):
            yield {
                "at": event.at,
                "by": event.by,
                "actor": event.actor,
                "page": event.page,
                "run_ids": list(event.run_ids),
                "searched_runs": event.searched_runs,
            }
