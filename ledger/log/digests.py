"""The secrets behind digests. Without its secret, a digest says nothing about what it names."""

import secrets
from hashlib import blake2b

from ledger.errors import LedgerError
from ledger.log.statements import RowChanges
from ledger.log.store import Store
from projections.values import label


def new_secret() -> bytes:
    return secrets.token_bytes(32)


def keyed_digest(secret: bytes, data: bytes) -> str:
    return blake2b(data, key=secret, digest_size=16).hexdigest()


def read_secret(store: Store, owner: str) -> bytes | None:
    # The cast and the cut are for an edited row, which then gives other digests and no error.
    sql = f"SELECT CAST(secret AS {store.dialect.blob}) FROM secrets WHERE owner = ?"
    rows = store.select(sql, (owner,))
    return rows[0][0][: blake2b.MAX_KEY_SIZE] if rows else None


def find_user_key(store: Store, user: str) -> str | None:
    """What stands for a user in the log, or None for a user whom the ledger does not know."""
    if store.excerpt:  # it has no user's secret, and only its content says who a user is
        if not store.select("SELECT 1 FROM secrets LIMIT 1"):
            raise LedgerError("this bundle has no user ids; ask for one exported with --content")
        keys = store.select("SELECT user_key FROM run_rows WHERE user_id = ?", (label(user),))
        return keys[0][0] if keys else None
    secret = read_secret(store, _secret_owner(store, user))
    return None if secret is None else keyed_digest(secret, _encoded(user))


def ensure_user_key(store: Store, user: str) -> str:
    while (key := find_user_key(store, user)) is None:
        rows, owner, secret = RowChanges(), {"owner": _secret_owner(store, user)}, new_secret()
        # With the key beside it, an erasure finds the secret even where the id was not kept.
        rows.insert("secrets", owner, secret=secret, user_key=keyed_digest(secret, _encoded(user)))
        store.execute(rows.statements())
    return key


def _secret_owner(store: Store, user: str) -> str:
    return f"user:{keyed_digest(store.ledger_id.encode(), _encoded(user))}"


def _encoded(user: str) -> bytes:
    return user.encode(errors="backslashreplace")
