import threading
from datetime import UTC, datetime, timedelta

import pytest

from cli.views.actor import actor_words
from ledger import Call, Complete, Driver, Fail, Limits, tool
from ledger.gate.ownership import recover
from ledger.gate.writer import RunWriter
from ledger.log.actor import find_actor
from tests.cli.scenes import abandon, look, one_store, rewrite

pytestmark = one_store
REFUND = Call("refund", {"order": "A1"})


@tool(effect="remote_mutation")
def refund(order: str) -> str:
    return "refunded"


@tool(effect="destructive")
def wipe() -> None: ...


@tool(effect="read_only")
def find(order: str) -> str:
    return "paid"


def scripted(book, *decisions, tools=(refund, wipe, find), policy=None):
    script = [*decisions, Complete("done")]
    return Driver(book, lambda turn: script[len(turn.steps)], tools, policy=policy)


def test_an_approval_is_followed_from_the_wait_to_the_resume(book, clock, cli):
    clock.now = datetime.now(UTC) - timedelta(hours=3, seconds=30)
    driver = scripted(book, [Call("find", {"order": "A1"}), Call("wipe")], REFUND)
    run_id = driver.run("support", "Refund A1", Limits(approval_ttl="4h", grant_ttl="1d")).run_id

    words = look(cli, "why")
    assert 'for a person. Nothing runs until then. Tool refund {"order": "A1"}' in words
    assert "3h00m since the request, and approval_ttl is 4h: 59m" in words
    assert f"approve {run_id} --by NAME" in words and "approval_ttl 3h00m 4h 75%" in words

    clock.advance(hours=2)
    book.approve(run_id, by="dana", note="checked")
    assert f"driver.resume('{run_id}')" in look(cli, "why")
    clock.advance(hours=6)
    driver.resume(run_id)

    words = look(cli, "show")
    for expected in (
        "decided on find, wipe",
        "denied wipe {} policy: destructive tools are not allowed",
        "approved by dana after 2h00m note: checked",
        "resumed by",
        "step 3: decided to finish",
        "result: done",
    ):
        assert expected in words
    words = look(cli, "why")
    assert "approval_ttl 2h00m 4h 50%" in words and "grant_ttl 6h00m 1d 25%" in words


def test_each_way_to_stop_a_driven_run_is_explained_and_audited(book, clock, cli):
    def pause():
        return driver.run("support", "Refund", Limits(approval_ttl="1h", grant_ttl="10m")).run_id

    driver = scripted(book, REFUND)
    rejected, unanswered, unused = pause(), pause(), pause()
    clock.advance(minutes=20)
    book.reject(rejected, by="dana", note="fraud")
    book.approve(unused, by="eli")
    clock.advance(minutes=70)
    for run_id in unanswered, unused:
        driver.resume(run_id)
    aborted = scripted(book, REFUND, policy=lambda call: call.abort("five rounds")).run("a", "b")
    given_up = scripted(book, Fail("no such order")).run("a", "b")

    for run_id, why, show in (
        (
            rejected,
            f"by dana: fraud ({actor_words(find_actor(book._context.store))}) Waited 20m00s",
            "Cancelled: refund was rejected by dana",
        ),
        (unanswered, "1h30m since the request, and approval_ttl is 1h: 30m00s over", "expired"),
        (unused, "1h10m since the decision, and grant_ttl is 10m: 1h00m over", "expired after"),
        (aborted.run_id, "Because five rounds", "aborted the run at refund: five rounds"),
        (given_up.run_id, "gave up on its goal", "reason: no such order"),
    ):
        assert why in look(cli, "why", run_id) and show in look(cli, "show", run_id)
    assert "5 of 5 runs and 3 of 3 halts" in cli("audit").words


def test_repeated_denials_fold_and_are_the_evidence_of_their_halt(book, cli):
    scripted(book, *[Call("wipe")] * 4).run("a", "b")

    assert "steps 2-3: the step above, 2 more times" in look(cli, "show")
    assert "events 4, 8, 12 denied wipe" in look(cli, "why")


def test_a_tool_that_timed_out_is_in_doubt_until_it_returns(book, cli, monkeypatch):
    release, returned = threading.Event(), threading.Event()

    @tool(timeout="10ms")
    def slow() -> str:
        release.wait()
        return "at last"

    scripted(book, Call("slow"), tools=[slow]).run("a", "b")
    words = look(cli, "show")
    write = RunWriter.write_outcomes
    monkeypatch.setattr(RunWriter, "write_outcomes", lambda self: (write(self), returned.set()))
    release.set()
    assert "timed out after 0.01s" in words and "unknown outcome" in words

    assert returned.wait(30)
    words = look(cli, "show")
    assert "late result" in words and "at last" in words and "unknown outcome" not in words


def test_a_takeover_asks_again_about_a_tool_that_may_have_run(book, cli):
    @tool
    def send() -> None: ...

    driver = scripted(book, Call("send"), tools=[send])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ledger.driver.loop.DriverLoop._run_tools", lambda *given: 1 / 0)
        driver.run("a", "b")
    assert "To go on with it" in look(cli, "why")
    driver.resume(cli("runs", "--json").json[0]["id"])

    words = look(cli, "show")
    assert "outcome unknown: it was interrupted" in words and "taken over by" in words
    assert "tool call 1 may already have done this" in words and "--skip" in words


def test_a_recovered_run_does_not_blame_the_agent(book, db, cli):
    recover(RunWriter.load(book._context, abandon(book, db)))

    words = look(cli, "why")
    assert "`recover` closed the run" in words and "raised" not in words


def test_a_tool_that_ran_without_a_grant_is_a_finding(book, db, cli):
    run_id = scripted(book, Call("find", {"order": "A1"})).run("a", "b").run_id
    rewrite(db, run_id, b'"allow"', b'"require_approval"', rehash=True)

    result = cli("audit")
    assert result.code == 1 and "event 5: no_grant Neither the policy nor a person" in result.words


def test_a_request_past_its_ttl_is_not_offered_for_approval(book, clock, cli):
    clock.now = datetime.now(UTC) - timedelta(days=2)
    scripted(book, REFUND).run("a", "b", Limits(approval_ttl="1d"))

    words = look(cli, "why")
    assert "It has expired" in words and "--by" not in words
