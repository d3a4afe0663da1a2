"""The token counts that providers reported for prompts, by which runs learn from each other.

A digest here is keyed with the ledger's id. It is in no event, and goes when its run is erased.
"""

from collections.abc import Collection, Mapping

from ledger.log.digests import keyed_digest
from ledger.log.statements import RowChanges, Statement, placeholders
from ledger.log.store import Store


def read_sizes(store: Store, hashes: Collection[bytes]) -> dict[bytes, int]:
    """The lowest count that any run has for each of these."""
    by_digest = {_digest(store, each): each for each in hashes}
    sql = (
        "SELECT digest, MIN(tokens) FROM prompt_sizes "
        f"WHERE digest IN ({placeholders(len(by_digest))}) GROUP BY digest"
    )
    found = store.select(sql, list(by_digest)) if by_digest else []
    return {by_digest[digest]: tokens for digest, tokens in found}


def keep_sizes(store: Store, rows: RowChanges, run_id: str, sizes: Mapping[bytes, int]) -> None:
    """Add counts to a commit. A reply can come after its run's erasure, and then adds none."""
    if not sizes:
        return
    values = ", ".join(["(CAST(? AS TEXT), CAST(? AS BIGINT))"] * len(sizes))
    sql = (
        "INSERT INTO prompt_sizes (run_id, digest, tokens) SELECT owner, column1, column2 "
        f"FROM secrets, (VALUES {values}) AS sizes WHERE owner = ? ON CONFLICT DO NOTHING"
    )
    pairs = (each for key, tokens in sizes.items() for each in (_digest(store, key), tokens))
    rows.also(Statement(sql, (*pairs, run_id)))


def _digest(store: Store, hashed: bytes) -> str:
    return keyed_digest(store.ledger_id.encode(), hashed)
