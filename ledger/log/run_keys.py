"""Which run a key leads to. The row goes when the run is finished or erased."""

from typing import NamedTuple

from ledger.log.digests import keyed_digest, ledger_ids
from ledger.log.statements import Statement
from ledger.log.store import Store


class KeyedRun(NamedTuple):
    run_id: str
    snapshot: bytes | None


def find(store: Store, identity: bytes) -> KeyedRun | None:
    """The key's run in this ledger, or else in one that was copied into it."""
    if own := _find(store, store.ledger_id, identity):
        return own
    copied = (_find(store, ledger_id, identity) for ledger_id in ledger_ids(store)[1:])
    return next(filter(None, copied), None)


def _find(store: Store, ledger_id: str, identity: bytes) -> KeyedRun | None:
    sql = f"SELECT run_id, CAST(snapshot AS {store.dialect.blob}) FROM run_keys WHERE digest = ?"
    rows = store.select(sql, (_digest(ledger_id, identity),))
    return KeyedRun(*rows[0]) if rows else None


def take(store: Store, identity: bytes, run_id: str) -> Statement:
    """It fails its commit if another run has the key, which settles a race between processes."""
    sql = "INSERT INTO run_keys (run_id, digest) VALUES (?, ?)"
    return Statement(sql, (run_id, _digest(store.ledger_id, identity)))


def release(run_id: str) -> Statement:
    return Statement("DELETE FROM run_keys WHERE run_id = ?", (run_id,))


def _digest(ledger_id: str, identity: bytes) -> str:
    return keyed_digest(ledger_id.encode(), identity)
