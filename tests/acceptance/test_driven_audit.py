"""A driven run's log is forged and hashed again, so that only the replay can tell."""

from datetime import timedelta

import pytest

from ledger import Driver, Ledger, Limits, Model, ToolAgent
from projections import events as ev
from projections.audit.run import audit_run
from projections.chain import Head, encode
from tests.conftest import PRICES
from tests.ledger.driver.scene import only_run, refunding
from tests.support.ledger_reader import events_of
from tests.support.provider import Response, chat_reply

HOUR, MILLISECOND = timedelta(hours=1), timedelta(milliseconds=1)
TTLS = Limits(approval_ttl=HOUR, grant_ttl=HOUR)


@pytest.fixture
def book(sqlite_db, clock):
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as opened:
        yield opened


def audit(events):
    head, records = Head(), []
    for event in events:
        records.append(encode("run", head, event))
        head = records[-1].head
    return [(events[f.version - 1].type, f.kind) for f in audit_run("run", records).findings]


def sound_log(db):
    events = events_of(db, only_run(db))
    assert audit(events) == []
    return events


def edited(events, kind, **changes):
    return [e.model_copy(update=changes) if isinstance(e, kind) else e for e in events]


def without(events, *kinds):
    return [event for event in events if not isinstance(event, kinds)]


def run_twice(events):
    end = next(n for n, event in enumerate(events) if isinstance(event, ev.ToolFinished)) + 1
    again = edited(events[end - 3 : end], ev.ToolStarted | ev.ToolFinished, call=2)
    return events[:end] + again + events[end:]


def never_asked(events):
    return without(events, ev.ApprovalRequested, ev.ApprovalDecided, ev.RunResumed)


def late(events, kind):
    return edited(events, kind, at=events[0].at + HOUR + MILLISECOND)


NO_GRANT = ("tool.started", "no_grant")
FORGERIES = {
    "no grant": (never_asked, NO_GRANT),
    "no verdict": (lambda log: without(never_asked(log), ev.PolicyDecided), NO_GRANT),
    "not the driver's": (
        lambda log: edited(never_asked(log), ev.ToolStarted, index=None),
        NO_GRANT,
    ),
    "undecided": (lambda log: without(log, ev.ApprovalDecided), NO_GRANT),
    "not resumed": (lambda log: without(log, ev.RunResumed), NO_GRANT),
    "used twice": (run_twice, NO_GRANT),
    "other arguments": (lambda log: edited(log, ev.ApprovalRequested, arguments="0"), NO_GRANT),
    "other tool": (lambda log: edited(log, ev.ApprovalRequested, name="look"), NO_GRANT),
    "rejected": (lambda log: edited(log, ev.ApprovalDecided, decision="rejected"), NO_GRANT),
    "skipped": (lambda log: edited(log, ev.ApprovalDecided, decision="skipped"), NO_GRANT),
    "denied": (lambda log: edited(log, ev.PolicyDecided, decision="deny"), NO_GRANT),
    "old request": (lambda log: late(log, ev.ApprovalDecided), ("approval.decided", "halt_missed")),
    "old grant": (lambda log: late(log, ev.RunResumed), ("run.resumed", "halt_missed")),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_tool_that_ran_without_a_valid_grant_is_found(book, sqlite_db, forgery):
    driver = refunding(book, [])
    run_id = driver.run("support", "goal", TTLS).run_id
    book.approve(run_id, by="ops")
    driver.resume(run_id)
    forge, finding = FORGERIES[forgery]

    assert finding in audit(forge(sound_log(sqlite_db)))


def test_a_wrong_expiry_is_found(book, sqlite_db, clock):
    driver = refunding(book, [])
    run_id = driver.run("support", "goal", TTLS).run_id
    clock.advance(hours=2)
    driver.resume(run_id)
    log = sound_log(sqlite_db)

    for waited, kind in (HOUR, "halt_not_due"), (HOUR + MILLISECOND, "wrong_numbers"):
        forged = edited(log, ev.ApprovalDecided, at=log[0].at + waited)
        assert audit(forged) == [("approval.decided", kind)]


def test_a_wrong_wait_or_takeover_is_found(book, sqlite_db, provider, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr("ledger.driver.model.sleep", interrupt)
    provider.answers(Response({}, 429, headers={"retry-after": "5"}), chat_reply())
    driver = Driver(book, ToolAgent(), model=Model("house", base_url=provider.url, max_retries=1))
    with pytest.raises(KeyboardInterrupt):
        driver.run("ask", "goal")
    assert driver.resume(only_run(sqlite_db)).result == "Done."
    log = sound_log(sqlite_db)
    [retry] = [event.request for event in log if isinstance(event, ev.RetryScheduled)]

    for kind, changes, finding in [
        (ev.RetryScheduled, {"wait_ms": 1_000}, "wrong_numbers"),
        (ev.RetryScheduled, {"request": retry.model_copy(update={"retries": 1})}, "halt_missed"),
        (ev.RunResumed, {"lapse": None}, "wrong_takeover"),
        (ev.RunResumed, {"lapse": ev.Lapse(expired_ms=2, seen_ms=1)}, "wrong_takeover"),
    ]:
        assert audit(edited(log, kind, **changes)) == [(kind.type, finding)]
