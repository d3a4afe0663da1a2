"""The audit of what events say about a tool's running: silent on the truth, and not on a lie."""

import pytest

from projections import events as ev
from projections.audit.run import audit_run
from tests.support.history import History, chained

PAUSE = ev.ToolPaused, {"signal": "GraphInterrupt", "detail": "d"}
ENTRY = ev.ToolEntered, {}


def end(outcome="tool_error", **claims):
    return ev.ToolFinished, {"outcome": outcome, "result": "r", "fingerprint": "f", **claims}


def findings(given):
    return [finding[2] for finding in audit_run("run", chained(given.events)).findings]


def asked(given, **more):
    return given.step().add(ev.ToolStarted, call=1, name="pay", arguments="a", **more)


@pytest.mark.parametrize(
    ("events", "is_true"),
    [
        ([end(not_run="rejected")], True),
        ([ENTRY, PAUSE, end(not_run="rejected")], True),
        ([ENTRY, PAUSE, ENTRY, end("tool_result")], True),
        ([PAUSE], False),
        ([ENTRY, PAUSE, PAUSE], False),
        ([ENTRY, end(not_run="not_entered")], False),
        ([ENTRY, PAUSE, ENTRY, end(not_run="rejected")], False),
        ([ENTRY, end(unconfirmed=True)], False),
        ([end("tool_result", not_run="rejected")], False),
        ([end(not_run="run_ended")], False),
    ],
)
def test_a_claim_must_follow_from_the_entries(events, is_true):
    given = asked(History(), observed=True)
    for kind, fields in events:
        given.add(kind, call=1, **fields)
    assert findings(given) == ([] if is_true else ["inconsistent"])


def test_only_an_observed_tool_without_limits_is_taken_for_an_answer():
    limited = History(tools={"pay": {"max_calls": 1}})
    assert findings(asked(History(), observed=True, taken_for_answer=True)) == []
    assert findings(asked(History(), taken_for_answer=True)) == ["inconsistent"]
    assert findings(asked(limited, observed=True, taken_for_answer=True)) == ["inconsistent"]
