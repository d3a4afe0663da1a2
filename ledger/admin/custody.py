"""What the writers of custody events share."""

import re
import string
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from ledger.errors import LedgerError
from ledger.log.actor import find_actor
from ledger.log.batches import batches, pause_afterwards
from ledger.log.content import ContentReader
from ledger.log.content_log import ContentLog
from ledger.log.digests import find_user_keys
from ledger.log.store import Store
from ledger.queries.custody import RunCustody
from ledger.queries.progress import Advance
from ledger.queries.run_starts import read_starts
from projections.actor import Actor
from projections.chain import Record, encode
from projections.custody import CustodyEvent, custody_stream
from projections.values import MAX_LABEL_CHARS, label

T = TypeVar("T")

IN_PLACE_OF_A_USER = "[user]"


class Attribution(NamedTuple):
    """Who acts, and why. All of it stays in the log for good."""

    by: str
    reason: str | None
    actor: Actor


def attribute(
    store: Store, run_ids: Sequence[str], by: str, reason: str | None, user: str | None = None
) -> Attribution:
    """Who acts and why, less the ids of these runs' users, which no erasure could reach later."""
    if max(len(by), len(reason or "")) > MAX_LABEL_CHARS:
        raise LedgerError(
            f"--by and --note take {MAX_LABEL_CHARS} characters at most; "
            "give a reference, such as a ticket's number"
        )
    actor = find_actor(store)
    ids = users_named_in(store, run_ids, f"{by} {reason or ''} {actor.login}", user)
    actor = actor.model_copy(update={"login": _without(actor.login, ids)})
    return Attribution(_without(by, ids), _without(reason, ids) if reason else None, actor)


def users_named_in(
    store: Store, run_ids: Sequence[str], text: str, user: str | None = None
) -> set[str]:
    """The ids of these runs' users, and `user`, as far as `text` holds them."""
    users = users_of(store, run_ids)
    keys = {key for key, _ in users}
    # Where the id was not kept, its key still tells which word it is.
    words = {part for word in text.split() for part in (word, word.strip(string.punctuation))}
    words |= set(re.split(r"[\s=:,;()'\"]+", text))
    ids = {word for word in words if keys.intersection(find_user_keys(store, word))}
    return ids | {id_ for id_ in (user, *(id_ for _, id_ in users)) if id_ and mentions(text, id_)}


def users_of(store: Store, run_ids: Sequence[str]) -> set[tuple[str, str | None]]:
    """Each user's key, with their id where some run's content has it."""
    ids: dict[str, str | None] = {}
    for batch in batches(run_ids):
        for run_id, started in read_starts(store, batch):
            if (key := started.user_key) and ids.get(key) is None:
                reader = ContentReader(store, run_id, ContentLog.of([(1, started)]))
                user = reader.read_user_id(started.user)
                ids[key] = label(user.value) if user.form == "exact" else None
    return set(ids.items())


def mentions(text: str, user: str) -> bool:
    return user.lower() in text.lower() and re.search(_pattern([user]), text) is not None


def in_locked_batches(
    store: Store, run_ids: Sequence[str], act: Callable[[Sequence[str]], list[T]], advance: Advance
) -> list[T]:
    """Act on each batch in one transaction, as the only writer of its runs and their custody.

    After an outage `act` is called again, so it gives its results only by returning them.
    """
    results = []
    for batch in batches(run_ids):
        with pause_afterwards():
            results += store.transact([*batch, *map(custody_stream, batch)], partial(act, batch))
        advance(len(batch))
    return results


def next_record(custody: RunCustody, event: CustodyEvent) -> Record:
    custody.state.after(event)  # what the audit would refuse is never written
    return encode(custody_stream(custody.run_id), custody.head, event)


def _without(text: str, ids: set[str]) -> str:
    return label(re.sub(_pattern(ids), IN_PLACE_OF_A_USER, text) if ids else text)


def _pattern(ids: Iterable[str]) -> str:
    """A pattern for an id as a whole, so that user 7 is not found in ticket 1789."""
    longest_first = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
    return rf"(?i)(?<![^\W_])(?:{longest_first})(?![^\W_])"
