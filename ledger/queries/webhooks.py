"""How delivery to each webhook is going."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Literal, TypedDict

from ledger.log.outbox import KEEP_MS
from ledger.log.store import Store

# With a `serve` running, a message that is due is taken long before this.
_OVERDUE_MS = 60_000


class WebhookStatus(TypedDict):
    """`waiting` counts the messages still to be sent, and `failing` those of them that failed."""

    name: str
    state: Literal["ok", "failing", "behind", "not_served"]
    waiting: int
    failing: int
    given_up: int
    delivered_at: datetime | None
    failure: str | None  # the latest, among the messages that are not delivered


def list_webhooks(store: Store, configured: Collection[str] = ()) -> list[WebhookStatus]:
    """Those that `serve` has named to the ledger, and any others that are configured."""
    served = {name for (name,) in store.select("SELECT name FROM webhook_endpoints")}
    return [_status(store, name) for name in sorted({*served, *configured})]


def _status(store: Store, name: str) -> WebhookStatus:
    endpoint = "FROM webhook_endpoints WHERE name = ?"
    sql = (
        f"SELECT {store.dialect.now_ms}, (SELECT served_ms {endpoint}), "
        f"(SELECT delivered_ms {endpoint}), (SELECT failure FROM webhook_outbox "
        "WHERE endpoint = ? AND failure IS NOT NULL ORDER BY tried_ms DESC LIMIT 1), "
        "COUNT(due_ms), COUNT(failure), COUNT(*) - COUNT(due_ms), MIN(due_ms) "
        "FROM webhook_outbox WHERE endpoint = ?"
    )
    [row] = store.select(sql, [name] * 4)
    now_ms, served_ms, delivered_ms, failure, waiting, failed, given_up, first_due_ms = row
    status: WebhookStatus = {
        "name": name,
        "state": "ok",
        "waiting": waiting,
        "failing": failed - given_up,
        "given_up": given_up,
        "delivered_at": delivered_ms and datetime.fromtimestamp(delivered_ms / 1_000, UTC),
        "failure": failure,
    }
    if served_ms is None or served_ms <= now_ms - KEEP_MS:
        status["state"] = "not_served"
    elif failed:
        status["state"] = "failing"
    elif waiting and first_due_ms < now_ms - _OVERDUE_MS:
        status["state"] = "behind"
    return status
