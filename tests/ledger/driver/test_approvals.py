from datetime import timedelta

import pytest

from ledger import Call, Driver, Halted, Ledger, LedgerError, Limits, tool
from ledger.gate.writer import RunWriter
from projections.approvals import approval_digest
from tests.ledger.driver.scene import REFUND, logged, refunding, scripted
from tests.support.ledger_reader import types_of
from tests.support.raw_sql import execute


@pytest.fixture
def ran():
    return []


def test_an_approved_tool_runs_once_and_only_on_resume(book, db, ran):
    driver = refunding(book, ran)
    run_id = driver.run("support", "goal").run_id
    assert driver.resume(run_id).status == "waiting"
    [asked] = logged(db, run_id, "approval.requested")
    for options, says in [
        ({"by": " "}, "needs the name"),
        ({"by": "ops", "digest": "0" * 16}, "other than the digest"),
        ({"by": "ops", "skip": True}, "has not been tried"),
    ]:
        with pytest.raises(LedgerError, match=says):
            book.approve(run_id, **options)

    book.approve(run_id, by="ops", digest=approval_digest(run_id, asked))
    with pytest.raises(LedgerError, match="already approved by ops"):
        book.approve(run_id, by="another")
    assert ran == []

    for outcome in driver.resume(run_id), driver.resume(run_id):
        assert outcome.result == [["tool_result", "refunded"]]
    assert ran == [("A1", 500)]


def test_a_grant_covers_one_call_even_of_two_that_are_the_same(book, ran):
    @tool(effect="remote_mutation")
    def refund(order: str) -> None:
        ran.append(order)

    driver = Driver(book, scripted([REFUND, REFUND], REFUND), [refund])
    outcome = driver.run("support", "goal", Limits(loop_threshold=4))
    for so_far in range(3):
        assert (outcome.status, len(ran)) == ("waiting", so_far)
        book.approve(outcome.run_id, by="ops")
        outcome = driver.resume(outcome.run_id)
    assert (outcome.status, len(ran)) == ("completed", 3)


def test_a_rejection_cancels_the_run(book, ran):
    driver = refunding(book, ran)
    run_id = driver.run("support", "goal").run_id
    book.reject(run_id, by="ops", note="too much")

    outcome = driver.resume(run_id)

    assert (outcome.status, outcome.reason, ran) == ("cancelled", "approval_rejected", [])
    with pytest.raises(LedgerError, match="waits for nobody"):
        book.approve(run_id, by="ops")


@pytest.mark.parametrize(
    ("limit", "reason"), [("max_active_time", None), ("max_elapsed_time", "limit_elapsed_time")]
)
def test_a_week_of_waiting_is_elapsed_and_not_active(book, clock, ran, limit, reason):
    def slow(proposal):
        clock.advance(seconds=2)
        return proposal.by_effect()

    driver = refunding(book, ran, policy=slow)
    run_id = driver.run("support", "goal", Limits(**{limit: "1m"})).run_id
    book.approve(run_id, by="ops")
    clock.advance(days=7)

    assert (driver.resume(run_id).reason, len(ran)) == (reason, reason is None)
    state = RunWriter.load(book._context, run_id).state
    assert (state.active, state.elapsed) == (timedelta(seconds=4), timedelta(days=7, seconds=4))


@pytest.mark.parametrize("over_ms", [0, 1])
@pytest.mark.parametrize("checked", ["request on approve", "request on resume", "grant"])
def test_a_ttl_expires_only_past_its_boundary(book, db, clock, ran, checked, over_ms):
    driver = refunding(book, ran)
    run_id = driver.run("support", "goal", Limits(approval_ttl="1h", grant_ttl="2h")).run_id
    clock.advance(hours=1, milliseconds=over_ms * (checked != "grant"))
    if checked == "request on resume":
        assert driver.resume(run_id).status == ("cancelled" if over_ms else "waiting")
    if over_ms and checked == "request on approve":
        with pytest.raises(Halted, match="approval_expired"):
            book.approve(run_id, by="ops")
    elif not over_ms or checked == "grant":
        book.approve(run_id, by="ops")
        clock.advance(hours=2, milliseconds=over_ms)

    outcome = driver.resume(run_id)

    assert (outcome.reason, len(ran)) == (("approval_expired", 0) if over_ms else (None, 1))
    if over_ms:
        expiry = logged(db, run_id, "approval.decided")[-1].expiry
        assert expiry.settled == expiry.value + 1
        assert expiry.limit == ("grant_ttl" if checked == "grant" else "approval_ttl")


@pytest.mark.parametrize("days", [0, -1])
def test_a_clock_that_stands_still_or_steps_back_expires_nothing(book, clock, ran, days):
    driver = refunding(book, ran)
    limits = Limits(approval_ttl=0.001, grant_ttl=0.001, max_elapsed_time="1s")
    run_id = driver.run("support", "goal", limits).run_id
    clock.advance(days=days)
    book.approve(run_id, by="ops")

    assert (driver.resume(run_id).status, len(ran)) == ("completed", 1)


@pytest.fixture
def approved(book, ran):
    run_id = refunding(book, ran).run("support", "goal").run_id
    book.approve(run_id, by="ops")
    return run_id


def test_a_changed_default_needs_a_new_approval(book, ran, approved):
    dearer = refunding(book, ran, default_cents=900)
    assert (dearer.resume(approved).status, ran) == ("waiting", [])

    book.approve(approved, by="ops")

    assert (dearer.resume(approved).status, ran) == ("completed", [("A1", 900)])


@pytest.mark.parametrize("change", ["removed", "schema", "policy"])
def test_resume_checks_the_tool_and_the_policy_again(book, ran, approved, change):
    def refund(order: int) -> None:
        ran.append(order)

    driver = Driver(book, scripted(REFUND), [refund] * (change == "schema"))
    if change == "policy":
        driver = refunding(book, ran, policy=lambda proposal: proposal.deny("closed"))

    [(kind, _)] = driver.resume(approved).result

    assert (kind, ran) == ("policy_denied" if change == "policy" else "invalid_decision", [])


def test_altered_content_is_neither_approved_nor_run(book, db, ran, approved):
    driver = refunding(book, ran)
    undecided = driver.run("support", "goal").run_id
    execute(db, "UPDATE content SET data = CAST(replace(CAST(data AS TEXT), 'A1', 'B2') AS BLOB)")

    with pytest.raises(LedgerError, match="was altered"):
        book.approve(undecided, by="ops")
    with pytest.raises(LedgerError, match=r"the decision in step 1 .* was altered"):
        driver.resume(approved)
    assert (ran, types_of(db, approved)[-1]) == ([], "approval.decided")


@pytest.mark.parametrize(
    ("options", "size", "says"),
    [
        ({"content": False}, 1, "the goal .* without content=False"),
        ({"redact": lambda text: text.replace("xx", "*")}, 2, "result in step 1 .* was redacted"),
        ({}, 2**23, "result in step 1 .* was over 8 MiB"),
    ],
)
def test_resume_refuses_inexact_content_with_the_cause(db, options, size, says):
    def read() -> str:
        return "x" * size

    refund = tool(name="refund", effect="remote_mutation")(lambda order: None)
    with Ledger(db, **options) as book:
        driver = Driver(book, scripted(Call("read"), REFUND), [read, refund])
        run_id = driver.run("support", "goal").run_id
        with pytest.raises(LedgerError, match=says):
            driver.resume(run_id)
        assert types_of(db, run_id)[-1] == "approval.requested"
        book.reject(run_id, by="ops")
        assert driver.resume(run_id).reason == "approval_rejected"


def test_a_sub_run_stops_when_its_parents_approval_has_expired(book, clock, ran):
    driver = refunding(book, ran)
    parent = driver.run("support", "goal", Limits(approval_ttl="1h")).run_id
    with pytest.raises(Halted, match="approval_expired"), book.run("sub", parent=parent) as child:
        clock.advance(hours=2)
        driver.resume(parent)
        with child.step():
            pass


def test_a_grant_that_was_not_needed_covers_no_second_try(book, ran, approved, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ledger.driver.executor.Executor.start", interrupt)
        refunding(book, ran, 900, policy=lambda proposal: proposal.allow()).resume(approved)

    assert (refunding(book, ran).resume(approved).status, ran) == ("waiting", [])


def test_partial_is_the_same_whether_or_not_the_run_was_resumed(book):
    def add(a: int, b: int = 1) -> int:
        return a + b

    @tool(effect="remote_mutation")
    def refund(order: str) -> str:
        return "refunded"

    agent, limits = scripted(Call("add", {"a": 2}), REFUND), Limits(max_steps=2)
    allowing = Driver(book, agent, [add, refund], policy=lambda proposal: proposal.allow())
    straight = allowing.run("support", "goal", limits).halt.partial

    asking = Driver(book, agent, [add, refund])
    run_id = asking.run("support", "goal", limits).run_id
    book.approve(run_id, by="ops")

    assert asking.resume(run_id).halt.partial == straight
    assert [seen.arguments for seen in straight] == [{"a": 2, "b": 1}, {"order": "A1"}]
