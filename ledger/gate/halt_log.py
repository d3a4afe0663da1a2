"""Halts, warnings and observed limits, as records in Python's `logging`."""

import logging

from projections import events as ev
from projections.notices import describe_notice

_log = logging.getLogger("haltledger.halts")
# A program that configures no logging already gets the exception, and no line on stderr.
_log.addHandler(logging.NullHandler())


def log_stops_and_notices(run_id: str, events: list[ev.Event]) -> None:
    """Log what one commit holds."""
    for event in events:
        match event:
            case ev.HaltEvent():
                _halted(run_id, event.reason, event.detail)
            case ev.PolicyDecided(decision="abort"):
                _halted(run_id, "policy_abort", f"the policy stopped the run at {event.name}")
            case ev.ApprovalDecided(decision="expired"):
                _halted(run_id, "approval_expired", "its approval was not given or used in time")
            case ev.LimitNotice():
                extra = {"run_id": run_id, "reason": event.reason}
                detail = one_line(describe_notice(event))
                _log.info("%s in run %s: %s", event.type, run_id, detail, extra=extra)


def _halted(run_id: str, reason: str, detail: str) -> None:
    extra = {"run_id": run_id, "reason": reason}
    _log.warning("run %s was halted, %s: %s", run_id, reason, one_line(detail), extra=extra)


def one_line(text: str) -> str:
    """A tool's name comes from a model, and must not be able to forge a line of a log."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
