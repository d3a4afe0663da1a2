"""The webhook messages that wait to be delivered.

A message is a row that points at its event, and is committed with it. It stays until it is
delivered, so there is no position in the log that a late commit could fall behind. Only live
writers add rows, and only for the endpoints that `serve` has named: an import, a copy or a rebuild
adds none. Times are the database's, so hosts need not agree on them.

Rows of one group are not sent as they are: `claim` merges them into one, which has no group.
"""

from collections.abc import Collection
from typing import NamedTuple

from ledger.log.statements import Statement
from ledger.log.store import Store
from projections.alerts import AlertType
from projections.chain import Record

# How long an endpoint that nobody serves collects messages, and a given-up message is kept.
KEEP_DAYS = 30
KEEP_MS = KEEP_DAYS * 86_400_000

_ONE_MESSAGE = "endpoint = ? AND stream = ? AND version = ?"


class Message(NamedTuple):
    """A row of the outbox. `attempts` counts the one that is under way."""

    endpoint: str
    stream: str
    version: int
    attempts: int
    alerts: int = 1  # how many of a group it stands for


def queue_alert(
    store: Store, record: Record, kind: AlertType, group: str | None = None
) -> Statement:
    """Add a message for each endpoint that takes this alert."""
    now = store.dialect.now_ms
    return Statement(
        "INSERT INTO webhook_outbox (endpoint, stream, version, alert_group, due_ms, attempts) "
        f"SELECT name, ?, ?, CAST(? AS TEXT), {now}, 0 FROM webhook_endpoints "
        f"WHERE types LIKE ? AND served_ms > {now} - {KEEP_MS} ON CONFLICT DO NOTHING",
        (record.stream, record.version, group, f"%{kind}%"),
    )


def subscribe(store: Store, endpoint: str, types: Collection[AlertType]) -> bool:
    """Start or renew the collecting of an endpoint's messages. True if it had lapsed."""
    now = store.dialect.now_ms
    lapsed = f"SELECT 1 FROM webhook_endpoints WHERE name = ? AND served_ms <= {now} - {KEEP_MS}"
    had_lapsed = bool(store.select(lapsed, (endpoint,)))
    renew = (
        f"INSERT INTO webhook_endpoints (name, types, served_ms) VALUES (?, ?, {now}) "
        "ON CONFLICT (name) DO UPDATE SET types = excluded.types, served_ms = excluded.served_ms"
    )
    purge = (
        "DELETE FROM webhook_outbox "
        f"WHERE endpoint = ? AND due_ms IS NULL AND tried_ms < {now} - {KEEP_MS}"
    )
    store.execute([Statement(renew, (endpoint, " ".join(types))), Statement(purge, (endpoint,))])
    return had_lapsed


def unsubscribe(store: Store, endpoint: str) -> None:
    """Forget an endpoint and its messages."""
    store.execute(
        [
            Statement("DELETE FROM webhook_endpoints WHERE name = ?", (endpoint,)),
            Statement("DELETE FROM webhook_outbox WHERE endpoint = ?", (endpoint,)),
            Statement("DELETE FROM webhook_groups WHERE endpoint = ?", (endpoint,)),
        ]
    )


def claim(store: Store, endpoint: str, most: int, claim_ms: int, group_ms: int) -> list[Message]:
    """Take the messages that are due first. They are due again if the claim runs out."""
    now = store.dialect.now_ms
    # As a subquery the time is one value, so PostgreSQL can seek it in the index.
    due = f"FROM webhook_outbox WHERE endpoint = ? AND due_ms <= (SELECT {now})"
    groups = f"SELECT DISTINCT alert_group {due} AND alert_group IS NOT NULL"
    first = (
        f"SELECT endpoint, stream, version, attempts + 1, alerts {due} AND alert_group IS NULL "
        "ORDER BY due_ms, stream, version LIMIT ?"
    )
    take = f"UPDATE webhook_outbox SET attempts = ?, due_ms = {now} + ? WHERE {_ONE_MESSAGE}"

    def take_due() -> list[Message]:
        for (group,) in store.select(groups, (endpoint,)):
            _hold_or_merge(store, endpoint, group, group_ms)
        found = [Message(*row) for row in store.select(first, (endpoint, most))]
        store.execute(Statement(take, (each.attempts, claim_ms, *each[:3])) for each in found)
        return found

    if not store.select(f"SELECT 1 {due} LIMIT 1", (endpoint,)):
        return []  # without the lock, which on SQLite is every agent's too
    return store.transact([f"webhook:{endpoint}"], take_due)


def _hold_or_merge(store: Store, endpoint: str, group: str, group_ms: int) -> None:
    """Let a group through as one message, unless one went less than `group_ms` ago."""
    now, key = store.dialect.now_ms, (endpoint, group)
    in_group = "WHERE endpoint = ? AND alert_group = ?"
    if not group_ms:
        store.execute([Statement(f"UPDATE webhook_outbox SET alert_group = NULL {in_group}", key)])
        return
    recent = f"SELECT sent_ms FROM webhook_groups {in_group} AND sent_ms > {now} - ?"
    if sent := store.select(recent, (*key, group_ms)):
        hold = f"UPDATE webhook_outbox SET due_ms = ? {in_group} AND due_ms <= {now}"
        store.execute([Statement(hold, (sent[0][0] + group_ms, *key))])
        return
    # Marked first, or one that is committed meanwhile would be deleted without being counted.
    store.execute([Statement(f"UPDATE webhook_outbox SET due_ms = NULL {in_group}", key)])
    marked = f"FROM webhook_outbox {in_group} AND due_ms IS NULL"
    latest = f"SELECT COUNT(*) OVER (), stream, version {marked} ORDER BY 2 DESC, 3 DESC LIMIT 1"
    keep = (
        f"UPDATE webhook_outbox SET alert_group = NULL, due_ms = {now}, alerts = ? "
        f"WHERE {_ONE_MESSAGE}"
    )
    note = (
        f"INSERT INTO webhook_groups (endpoint, alert_group, sent_ms) VALUES (?, ?, {now}) "
        "ON CONFLICT (endpoint, alert_group) DO UPDATE SET sent_ms = excluded.sent_ms"
    )
    for count, *place in store.select(latest, key):
        store.execute([Statement(keep, (count, endpoint, *place))])
    store.execute([Statement(f"DELETE {marked}", key), Statement(note, key)])


def mark_delivered(store: Store, message: Message) -> None:
    note = f"UPDATE webhook_endpoints SET delivered_ms = {store.dialect.now_ms} WHERE name = ?"
    remove = f"DELETE FROM webhook_outbox WHERE {_ONE_MESSAGE}"
    store.execute([Statement(note, (message.endpoint,)), Statement(remove, message[:3])])


def mark_failed(store: Store, message: Message, failure: str, wait_ms: int | None) -> None:
    """Record why an attempt failed, unless a later one has begun. No wait gives the message up."""
    now = store.dialect.now_ms
    sql = (
        f"UPDATE webhook_outbox SET failure = ?, tried_ms = {now}, "
        f"due_ms = {now} + CAST(? AS BIGINT) WHERE {_ONE_MESSAGE} AND attempts = ?"
    )
    store.execute([Statement(sql, (failure, wait_ms, *message[:4]))])


def retry_failed(store: Store, endpoint: str) -> None:
    """Make every message that has failed due now, with all of its attempts ahead of it."""
    sql = (
        f"UPDATE webhook_outbox SET attempts = 0, due_ms = {store.dialect.now_ms} "
        "WHERE endpoint = ? AND failure IS NOT NULL"
    )
    store.execute([Statement(sql, (endpoint,))])
