"""Make and revoke the console's tokens, and record who read content."""

import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.actor import find_actor
from ledger.log.store import Store
from ledger.log.streams import LATEST, read_back
from ledger.queries.access import TokenRow, read_tokens, token_hash, token_row
from projections.access import (
    READS_STREAM,
    TOKENS_STREAM,
    ContentRead,
    Role,
    Token,
    TokenCreated,
    TokenRevoked,
)
from projections.chain import Head, encode
from projections.events import Event
from projections.values import MAX_LABEL_CHARS, label

_MAX_RUNS_PER_EVENT = 1_000


class NewToken(TokenRow):
    token: str


def is_persons_name(name: str) -> bool:
    return 0 < len(name) <= MAX_LABEL_CHARS and name.isprintable() and name == name.strip()


def create_token(
    context: LedgerContext, name: str, role: Role, *, by: str, lifetime: timedelta | None = None
) -> NewToken:
    if not is_persons_name(name):
        raise LedgerError(
            f"a token's name is 1 to {MAX_LABEL_CHARS} printable characters, with no space at "
            "either end; give the name of whoever will use it"
        )
    if lifetime is not None and lifetime <= timedelta():
        raise LedgerError("that token would have expired already; give a time such as 90d")
    store, now, secret = context.store, context.now(), f"hl_{secrets.token_urlsafe(32)}"
    created = TokenCreated(
        at=now,
        by=label(by),
        actor=find_actor(store),
        name=name,
        role=role,
        sha256=token_hash(secret),
        expires_at=now + lifetime if lifetime else None,
    )

    def create() -> None:
        if _valid_tokens(store, name, now):
            raise LedgerError(f"{name!r} has a valid token; revoke it first, or give another name")
        _append(store, TOKENS_STREAM, created)

    store.transact([TOKENS_STREAM], create)
    return {**token_row(Token(created), now), "token": secret}


def revoke_token(context: LedgerContext, name: str, *, by: str) -> bool:
    """Return False if the name's tokens were all revoked already."""
    store, now, actor = context.store, context.now(), find_actor(context.store)

    def revoke() -> bool:
        named = [token for token in read_tokens(store).values() if token.created.name == name]
        if not named:
            raise LedgerError(f"no token is named {name!r}; see: haltledger token list")
        # Expired ones too: a console whose clock is behind would still take them.
        for token in (left := [token for token in named if not token.revoked]):
            revoked = TokenRevoked(at=now, by=label(by), actor=actor, sha256=token.created.sha256)
            _append(store, TOKENS_STREAM, revoked)
        return bool(left)

    return store.transact([TOKENS_STREAM], revoke)


def record_read(
    context: LedgerContext, run_ids: Sequence[str], searched_runs: int, *, by: str, page: str
) -> None:
    store, now, actor = context.store, context.now(), find_actor(context.store)

    def record() -> None:
        for start in range(0, len(run_ids) or 1, _MAX_RUNS_PER_EVENT):
            read = ContentRead(
                at=now,
                by=label(by),
                actor=actor,
                page=page,
                run_ids=tuple(run_ids[start : start + _MAX_RUNS_PER_EVENT]),
                searched_runs=0 if start else searched_runs,
            )
            _append(store, READS_STREAM, read)

    store.transact([READS_STREAM], record)


def _valid_tokens(store: Store, name: str, now: datetime) -> list[Token]:
    tokens = read_tokens(store).values()
    return [each for each in tokens if each.created.name == name and each.status(now) == "valid"]


def _append(store: Store, stream: str, event: Event) -> None:
    last = read_back(store, stream, 0, LATEST, 1)
    store.append([encode(stream, last[0].head if last else Head(), event)], [])
