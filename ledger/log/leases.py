"""A lease says that a run's process is alive. It is no event, and no limit depends on it.

Leases use the database's wall clock, so hosts need not agree on the time.
"""

import json
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from ledger.errors import LedgerError
from ledger.log import deadline
from ledger.log.statements import Statement
from ledger.log.store import Store
from projections.events import Lapse

LEASE_SECONDS = 30
RENEW_SECONDS = 10
RETRY_SECONDS = 1
RENEWAL_TIMEOUT_SECONDS = 5


def take_lease(store: Store, run_id: str, owner: str) -> Statement:
    return Statement(
        f"INSERT INTO leases VALUES (?, ?, {_expiry(store)}) ON CONFLICT (run_id) "
        "DO UPDATE SET owner = excluded.owner, expires_ms = excluded.expires_ms",
        (run_id, owner),
    )


def drop_lease(run_id: str) -> Statement:
    return Statement("DELETE FROM leases WHERE run_id = ?", (run_id,))


def give_up_lease(store: Store, run_id: str, owner: str) -> Statement:
    sql = f"UPDATE leases SET expires_ms = {store.dialect.now_ms} WHERE run_id = ? AND owner = ?"
    return Statement(sql, (run_id, owner))


def find_lapse(store: Store, run_id: str) -> Lapse | None:
    """When the run's lease ran out, or None while it holds. A missing one lapsed long ago."""
    expiry = "CAST(expires_ms AS BIGINT)"  # in SQLite, an edited row can hold text
    sql = f"SELECT (SELECT {expiry} FROM leases WHERE run_id = ?), {store.dialect.now_ms}"
    [(expires_ms, now_ms)] = store.select(sql, (run_id,))
    return None if (expires_ms or 0) > now_ms else Lapse(expired_ms=expires_ms or 0, seen_ms=now_ms)


class Heartbeat:
    """Renews the leases of one ledger's live runs, from a thread that ends when there are none."""

    _beating: bool

    def __init__(self, store: Store, before_renewal: Callable[[], None]) -> None:
        self._store, self._before_renewal = store, before_renewal
        self._reset()

    def add(self, run_id: str, owner: str) -> None:
        if self._pid != os.getpid():
            self._reset()  # a forked child has no thread, and must not keep its parent's runs alive
        with self._lock:
            self._runs[owner] = run_id
            if not self._beating:
                threading.Thread(target=self._beat, name="haltledger-lease", daemon=True).start()
                self._beating = True

    def remove(self, owner: str) -> None:
        """Stop renewing this owner's lease. It takes no lock, so a finalizer may call it."""
        self._runs.pop(owner, None)

    def renew(self) -> None:
        """Extend all our leases in one statement. A locked row is left for the next time."""
        ours = "(owner, run_id) IN (SELECT key, value FROM json_each(?))"
        if self._store.has_server:
            ours = (
                "run_id IN (SELECT run_id FROM leases WHERE (owner, run_id) IN "
                "(SELECT key, value FROM json_each_text(CAST(? AS JSON))) FOR UPDATE SKIP LOCKED)"
            )
        sql = f"UPDATE leases SET expires_ms = {_expiry(self._store)} WHERE {ours}"
        with deadline.within(RENEWAL_TIMEOUT_SECONDS):
            self._store.execute([Statement(sql, (json.dumps(self._runs.copy()),))])

    def stop(self) -> None:
        """End the thread. It takes no lock, which setting a `threading.Event` would."""
        self._stops.put(True)

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock, self._stops = threading.Lock(), SimpleQueue[bool]()
        self._runs: dict[str, str] = {}
        self._beating = False

    def _is_stopped_within(self, seconds: float) -> bool:
        with suppress(Empty):
            return self._stops.get(timeout=seconds)
        return False

    def _beat(self) -> None:
        wait_seconds = RENEW_SECONDS
        while not self._is_stopped_within(wait_seconds):
            self._before_renewal()
            with self._lock:
                self._beating = bool(self._runs)
                if not self._beating:
                    return
            try:
                self.renew()
                wait_seconds = RENEW_SECONDS
            except LedgerError as error:
                logging.getLogger("haltledger").warning("a lease was not renewed: %s", error)
                wait_seconds = RETRY_SECONDS


def _expiry(store: Store) -> str:
    return f"{store.dialect.now_ms} + {LEASE_SECONDS * 1_000}"
