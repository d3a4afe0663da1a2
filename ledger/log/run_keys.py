"""Which run a key leads to. The row goes when the run is finished or erased."""

from typing import NamedTuple

from ledger.log.digests import keyed_digest
from ledger.log.statements import Statement
from ledger.log.store import Store


class KeyedRun(NamedTuple):
    run_id: str
    snapshot: bytes | None


def find(store: Store, identity: bytes) -> KeyedRun | None:
    sql = f"SELECT run_id, CAST(snapshot AS {store.dialect.blob}) FROM run_keys WHERE digest = ?"
    rows = store.select(sql, (_digest(store, identity),))
    return KeyedRun(*rows[0]) if rows else None


def take(store: Store, identity: bytes, run_id: str) -> Statement:
    """It fails its commit if another run has the key, which settles a race between processes."""
    sql = "INSERT INTO run_keys (run_id, digest) VALUES (?, ?)"
    return Statement(sql, (run_id, _digest(store, identity)))


def release(run_id: str) -> Statement:
    return Statement("DELETE FROM run_keys WHERE run_id = ?", (run_id,))


def _digest(store: Store, identity: bytes) -> str:
    return keyed_digest(store.ledger_id.encode(), identity)
