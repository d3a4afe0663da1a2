"""A mutating tool that timed out may still take effect, so only a person lets it run again."""

import threading

import pytest

from ledger import Call, Driver, Ledger, tool
from projections.timeouts import TimedOutTools
from tests.ledger.driver.scene import logged, scripted
from tests.ledger.driver.test_concurrency import until
from tests.support.ledger_reader import findings
from tests.support.processes import PATIENCE_SECONDS
from tests.support.waits import start_tool_timeouts_when

SAME = Call("make", {"name": "a"})


class Workshop:
    """Its tool's first call hangs until `return_late`."""

    def __init__(self, monkeypatch, effect="local_mutation"):
        self.entered, self._release, self._error = [], threading.Event(), None
        hangs = threading.Semaphore(0)
        start_tool_timeouts_when(monkeypatch, lambda: hangs.acquire(blocking=False))

        @tool(effect=effect, timeout=0.02)
        def make(name: str) -> str:
            self.entered.append(name)
            if len(self.entered) > 1:
                return "made"
            hangs.release()
            self._release.wait(PATIENCE_SECONDS)
            if self._error:
                raise self._error
            return "made late"

        self.tools = [make]

    def return_late(self, db, run_id, error=None):
        self._error = error
        self._release.set()
        until(lambda: logged(db, run_id, "tool.returned"))


@pytest.mark.parametrize(
    ("skip", "is_late", "seen", "times"),
    [
        (False, False, "made", 2),
        (True, False, "no result within", 1),
        (False, True, "made late", 1),
        (True, True, "made late", 1),
    ],
)
def test_a_repeat_waits_for_a_person(book, db, monkeypatch, skip, is_late, seen, times):
    shop, agent = Workshop(monkeypatch), scripted(SAME, SAME)
    paused = Driver(book, agent, shop.tools).run("slow", "goal")
    assert (paused.status, shop.entered) == ("waiting", ["a"])
    book.approve(paused.run_id, by="ops", skip=skip)
    if is_late:
        shop.return_late(db, paused.run_id)
    with Ledger(db) as other:
        outcome = Driver(other, agent, shop.tools).resume(paused.run_id)
    assert seen in outcome.result[1][1] and len(shop.entered) == times
    shop.return_late(db, paused.run_id)
    assert findings(db) == []


@pytest.mark.parametrize("case", ["read_only", "other arguments", "failed after all"])
def test_a_call_that_repeats_no_doubtful_effect_needs_nobody(book, db, monkeypatch, case):
    shop = Workshop(monkeypatch, "read_only" if case == "read_only" else "local_mutation")
    script = scripted(SAME, Call("make", {"name": "b"}) if case == "other arguments" else SAME)

    def agent(turn):
        if case == "failed after all" and len(turn.steps) == 1:
            shop.return_late(db, turn.run_id, OSError("no room"))
        return script(turn)

    outcome = Driver(book, agent, shop.tools).run("slow", "goal")
    shop.return_late(db, outcome.run_id)
    assert outcome.result[1] == ["tool_result", "made"] and findings(db) == []


def test_the_audit_finds_a_repeat_that_nobody_approved(tmp_path, monkeypatch):
    shop, db = Workshop(monkeypatch), str(tmp_path / "forged.db")
    with Ledger(db) as book, monkeypatch.context() as patch:
        patch.setattr(TimedOutTools, "clears", lambda *_: True)
        outcome = Driver(book, scripted(SAME, SAME), shop.tools).run("slow", "goal")
        shop.return_late(db, outcome.run_id)
    [finding] = findings(db)
    assert "repeats a call that timed out" in str(finding)
