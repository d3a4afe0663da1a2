"""Whose a token is. The log is read each time, so a revocation holds at once."""

from cli.console.roles import Person
from ledger.context import LedgerContext
from ledger.queries.access import read_tokens


def holder(sha256: str, context: LedgerContext) -> Person | None:
    if context.store.excerpt:  # a bundle cannot know of a later revocation
        return None
    token = read_tokens(context.store).get(sha256)
    if token is None or token.status(context.now()) != "valid":
        return None
    return Person(token.created.name, token.created.role, "a console token", token_sha256=sha256)


def has_lost_token(person: Person, context: LedgerContext) -> bool:
    """Whether the token that let them in has since expired or been revoked."""
    return person.token_sha256 is not None and holder(person.token_sha256, context) is None
