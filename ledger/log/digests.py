"""The secrets behind digests. Without its secret, a digest says nothing about what it names."""

import secrets
from collections.abc import Sequence
from hashlib import blake2b

from ledger.errors import LedgerError
from ledger.log.statements import RowChanges, Statement, placeholders
from ledger.log.store import Store
from projections.values import label

# The rows of `secrets` with the ids of ledgers that were copied in, which key their users' rows.
MERGED_LEDGERS = "owner > 'ledger:' AND owner < 'ledger;'"


def new_secret() -> bytes:
    return secrets.token_bytes(32)


def keyed_digest(secret: bytes, data: bytes) -> str:
    return blake2b(data, key=secret, digest_size=16).hexdigest()


def read_secret(store: Store, owner: str) -> bytes | None:
    return read_secrets(store, [owner]).get(owner)


def read_secrets(store: Store, owners: Sequence[str]) -> dict[str, bytes]:
    # The cast and the cut are for an edited row, which then gives other digests and no error.
    sql = f"SELECT owner, CAST(secret AS {store.dialect.blob}) FROM secrets"
    rows = store.select(f"{sql} WHERE owner IN ({placeholders(len(owners))})", owners)
    return {owner: secret[: blake2b.MAX_KEY_SIZE] for owner, secret in rows}


def find_user_key(store: Store, user: str) -> str | None:
    """What stands for a user in the log, or None for a user whom the ledger does not know."""
    if store.excerpt:  # it has no user's secret, and only its content says who a user is
        if not store.select("SELECT 1 FROM secrets LIMIT 1"):
            raise LedgerError("this bundle has no user ids; ask for one exported with --content")
        keys = store.select("SELECT user_key FROM run_rows WHERE user_id = ?", (label(user),))
        return keys[0][0] if keys else None
    secret = read_secret(store, user_secret_owner(store.ledger_id, user))
    return None if secret is None else keyed_digest(secret, _encoded(user))


def find_user_keys(store: Store, user: str) -> list[str]:
    """All that stand for a user: each ledger that was copied in had its own key for them."""
    if store.excerpt:
        sql = "SELECT DISTINCT user_key FROM run_rows WHERE user_id = ? ORDER BY 1"
        is_known = find_user_key(store, user)
        return [key for (key,) in store.select(sql, (label(user),))] if is_known else []
    owners = [user_secret_owner(each, user) for each in ledger_ids(store)]
    ranges = " OR ".join(["(owner >= ? AND owner < ?)"] * len(owners))
    sql = f"SELECT CAST(secret AS {store.dialect.blob}) FROM secrets WHERE {ranges} ORDER BY owner"
    rows = store.select(sql, [bound for owner in owners for bound in (owner, f"{owner};")])
    return [keyed_digest(secret[: blake2b.MAX_KEY_SIZE], _encoded(user)) for (secret,) in rows]


def ledger_ids(store: Store) -> list[str]:
    """The ledger's own id, and those of the ledgers that were copied into it."""
    rows = store.select(f"SELECT owner FROM secrets WHERE {MERGED_LEDGERS}")
    merged = (owner.removeprefix("ledger:") for (owner,) in rows)
    return list(dict.fromkeys([store.ledger_id, *merged]))


def add_ledger_id(ledger_id: str) -> Statement:
    sql = "INSERT INTO secrets (owner, secret) VALUES (?, ?) ON CONFLICT DO NOTHING"
    return Statement(sql, (f"ledger:{ledger_id}", b""))


def add_user_secret(owner: str, secret: bytes, user_key: str) -> list[Statement]:
    """Add another ledger's row. Where its place has a different secret, it goes beside that one."""
    sql = (
        "INSERT INTO secrets SELECT ?, ?, ? "
        "WHERE NOT EXISTS (SELECT 1 FROM secrets WHERE user_key = ?) ON CONFLICT DO NOTHING"
    )
    places = (owner, f"{owner}:{user_key}")
    return [Statement(sql, (place, secret, user_key, user_key)) for place in places]


def ensure_user_key(store: Store, user: str, rows: RowChanges | None = None) -> str:
    """`rows` are those of the run's start. They put back a secret that is erased meanwhile."""
    owner = user_secret_owner(store.ledger_id, user)

    def add_secret(changes: RowChanges, secret: bytes) -> str:
        # With the key beside it, an erasure finds the secret even where the id was not kept.
        key = keyed_digest(secret, _encoded(user))
        changes.insert("secrets", {"owner": owner}, secret=secret, user_key=key)
        return key

    while (secret := read_secret(store, owner)) is None:
        add_secret(first := RowChanges(), new_secret())
        store.execute(first.statements())
    return add_secret(rows or RowChanges(), secret)


def user_secret_owner(ledger_id: str, user: str) -> str:
    return f"user:{keyed_digest(ledger_id.encode(), _encoded(user))}"


def _encoded(user: str) -> bytes:
    return user.encode(errors="backslashreplace")
