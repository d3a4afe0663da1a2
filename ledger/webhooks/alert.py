"""What a message says. It comes from events alone, so it holds no content.

Tags, users, notes and the names of budgets' streams are left out too: they can name a person, and
an erasure cannot reach what was sent.
"""

import secrets
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, NamedTuple

from ledger.errors import LedgerError
from ledger.log.run_state import read_start
from ledger.log.store import Store
from ledger.log.streams import decode_or_explain, read_stream
from projections import events as ev
from projections.alerts import alert_type
from projections.halts import Halt, describe, describe_trip
from projections.notices import describe_notice
from projections.requests import ApprovalCheck
from projections.shared.events import BreakerOpened

_NUMBERS = ("limit", "scope", "unit", "value", "settled", "held", "requested")
_HEADLINES = {
    "run.halted": "A run was halted",
    "turn.halted": "A turn of a conversation was halted",
    "limit.approached": "A run is near a limit",
    "limit.observed": "A run passed a limit that is only observed",
    "breaker.opened": "The breaker is open, so new runs are refused",
    "approval.requested": "A tool call waits for approval",
    "approval.expired": "An approval was not given or used in time",
    "webhook.test": "This is a test",
}


class Alert(NamedTuple):
    """One message, before it takes an endpoint's format. Every attempt has the same `id`."""

    id: str
    type: str
    at: datetime
    url: str | None
    detail: str
    run_id: str | None = None
    name: str | None = None
    route: str | None = None
    reason: str | None = None
    tool: str | None = None
    halt: Halt | None = None
    alerts: int = 1  # with the others of its group, which get no message of their own

    @property
    def headline(self) -> str:
        """In our own words, with nothing that was recorded."""
        return _HEADLINES[self.type]

    def as_json(self) -> dict[str, Any]:
        shown = ("run_id", "name", "route", "reason", "tool", "headline", "detail", "url")
        data = {key: getattr(self, key) for key in shown} | {"count": self.alerts}
        data |= {key: getattr(self.halt, key, None) for key in _NUMBERS}
        return {"type": self.type, "timestamp": self.at.astimezone(UTC).isoformat(), "data": data}


def read_alert(store: Store, stream: str, version: int, console_url: str) -> Alert:
    """The alert that an event of the log is."""
    # A halt's cause is the event before the ending.
    records = list(read_stream(store, stream, version - 2, version))
    events = list(map(decode_or_explain, records))
    if not records or records[-1].version != version or not (kind := alert_type(events[-1])):
        raise LedgerError(f"event {version} of {stream} is no alert; see: haltledger audit")
    cause, event = events[0], events[-1]
    identity = f"{store.ledger_id} {stream} {version} {records[-1].hash}"
    message_id = f"msg_{sha256(identity.encode()).hexdigest()[:32]}"
    if isinstance(event, BreakerOpened):
        halt = event.trip or Halt.without_numbers("breaker_open", "breaker")
        at, url = event.operated_at or event.at, f"{console_url}/budgets"
        return Alert(
            message_id, kind, at, url, describe_trip(halt), reason=halt.reason, halt=event.trip
        )
    started = read_start(store, stream)[1].started
    page = "approvals" if kind == "approval.requested" else "runs"
    url = f"{console_url}/{page}/{stream}"
    alert = Alert(message_id, kind, event.at, url, "", stream, started.name, started.route)
    return _explained(alert, event, cause)


def trial_alert(console_url: str | None) -> Alert:
    """A message that tells of nothing, to try an endpoint with."""
    detail = "somebody ran: haltledger webhooks test"
    message_id = f"msg_{secrets.token_hex(16)}"
    return Alert(message_id, "webhook.test", datetime.now(UTC), console_url, detail)


def _explained(alert: Alert, event: ev.Event, cause: ev.Event) -> Alert:
    match event, cause:
        case ev.LimitNotice() as notice, _:
            detail = describe_notice(notice)
            return alert._replace(reason=notice.reason, detail=detail, halt=notice.halt)
        case ev.ApprovalRequested(name=tool), _:
            return alert._replace(tool=tool, detail=f"it asks to call {tool}")
        case ev.ApprovalDecided(expiry=Halt() as expiry), _:
            detail = describe(expiry, ApprovalCheck())
            return alert._replace(reason="approval_expired", detail=detail, halt=expiry)
        case _, ev.HaltEvent() as halted:
            return alert._replace(reason=halted.reason, detail=halted.detail, halt=halted.halt)
        case _, ev.PolicyDecided(decision="abort", name=tool):
            detail = f"the policy stopped the run at {tool}"
            return alert._replace(reason="policy_abort", tool=tool, detail=detail)
    detail = f"see: haltledger why {alert.run_id}"
    return alert._replace(reason=getattr(event, "reason", None), detail=detail)
