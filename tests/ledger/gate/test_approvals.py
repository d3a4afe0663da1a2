"""Tools that need a person in a keyed run. `paid` is what really ran."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import openai
import pytest

from ledger import (
    ApprovalNeeded,
    ApprovalRejected,
    Driver,
    Halted,
    Ledger,
    LedgerError,
    Limits,
    RunBusy,
    tool,
)
from projections.audit.run import audit_run
from tests.conftest import PRICES
from tests.ledger.driver.scene import REFUND, lapse, refunding, scripted
from tests.support.history import chained
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import chat_reply, sse, streamed

ONCE = Limits(max_tool_calls=1, tools={"refund": {"max_calls": 1}})
one_store = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def refunds(book, paid, needs_approval=True):
    @book.tool(needs_approval=needs_approval)
    def refund(order: str, cents: int = 500) -> str:
        paid.append((order, cents))
        return f"refunded {cents}"

    return refund


def turn(book, limits=None):
    return book.run("support", limits, key="chat-17")


def held(book, call, limits=None):
    with pytest.raises(ApprovalNeeded) as caught, turn(book, limits):
        call()
    return caught.value.run_id


def stream(*tools):
    body = chat_reply(tools=tools)
    [choice] = body["choices"]
    delta = choice["message"]
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    chunk = body | {"object": "chat.completion.chunk"}
    last = {"index": 0, "delta": delta, "finish_reason": choice["finish_reason"]}
    return streamed(sse(chunk | {"choices": [last]}, "[DONE]"))


def chat(book, provider, refund, history, limits=ONCE, *, runs_approved=True):
    """One turn of a streaming agent that hands every exception of a tool to its model."""
    client = book.wrap(openai.OpenAI(base_url=provider.url, api_key="k"))
    with turn(book, limits) as run:
        while runs_approved and (done := book.run_approved(run, [refund])):
            history.append({"role": "tool", "tool_call_id": done.call_id, "content": done.result})
        while True:
            with client.chat.completions.stream(model="house", messages=history) as events:
                calls = events.get_final_completion().choices[0].message.tool_calls
            if not calls:
                return
            history.append({"role": "assistant", "tool_calls": [c.model_dump() for c in calls]})
            for call in calls:
                try:
                    result = refund(**json.loads(call.function.arguments))
                except Exception as error:
                    if runs_approved and isinstance(error, ApprovalNeeded):
                        continue
                    result = str(error)
                history.append({"role": "tool", "tool_call_id": call.id, "content": result})


def test_a_later_turn_runs_the_edited_call_once_and_pays_for_it_once(db, provider, clock):
    paid, history = [], [{"role": "user", "content": "Refund A1"}]
    provider.answers(stream(("c1", "refund", {"order": "A1"})), stream(), stream())

    def worker():
        return Ledger(db, prices=PRICES, clock=clock, tool_prices={"refund": "0.01"})

    for _ in range(2):  # the second entry meets a run that still waits
        with worker() as book, pytest.raises(ApprovalNeeded) as caught:
            chat(book, provider, refunds(book, paid), history)
    run_id = caught.value.run_id
    assert (paid, len(provider.requests)) == ([], 1)
    assert rows(db, "SELECT status, cost_micros FROM runs") == [("waiting", 200)]

    with worker() as book:
        with pytest.raises(LedgerError, match="cents: 'all' is not of type 'integer'"):
            book.approve(run_id, by="ann", arguments={"order": "A1", "cents": "all"})
        book.approve(run_id, by="ann", arguments={"order": "A1", "cents": 200})
        for _ in range(2):
            chat(book, provider, refunds(book, paid), history)
    assert paid == [("A1", 200)]
    assert history[-1] == {"role": "tool", "tool_call_id": "c1", "content": "refunded 200"}
    assert rows(db, "SELECT status, tool_calls, cost_micros FROM runs") == [("idle", 1, 10_600)]
    assert findings(db) == []


@one_store
@pytest.mark.parametrize("cents", [500, 200])
def test_a_model_that_asks_again_uses_the_grant(book, db, provider, cents):
    paid, history = [], []
    refund = refunds(book, paid, lambda call: call["cents"] > 300)
    again = ("c2", "refund", {"order": "A1", "cents": cents})
    provider.answers(stream(("c1", "refund", {"order": "A1"})), stream(again), stream())
    with pytest.raises(ApprovalNeeded) as caught:
        chat(book, provider, refund, history, runs_approved=False)
    book.approve(caught.value.run_id, by="ann", arguments={"order": "A1", "cents": 200})
    chat(book, provider, refund, history, runs_approved=False)
    with turn(book) as run:
        assert book.run_approved(run, [refund]) is None
    assert (paid, findings(db)) == ([("A1", 200)], [])


@one_store
def test_after_a_rejection_the_model_is_told_and_offers_less(book, db, provider):
    paid, history = [], []
    refund = refunds(book, paid, lambda call: call["cents"] > 300)
    same, less = {"order": "A1"}, {"order": "A1", "cents": 100}
    asks = [stream((f"c{n}", "refund", each)) for n, each in enumerate([same, same, less])]
    provider.answers(*asks, stream())
    with pytest.raises(ApprovalNeeded) as caught:
        chat(book, provider, refund, history, None)
    book.reject(caught.value.run_id, by="ann", note="at most $1", go_on=True)
    chat(book, provider, refund, history, None)
    told = "A person rejected this call, so it did not run. Their note: at most $1"
    assert [m["content"] for m in history if m["role"] == "tool"] == [told, told, "refunded 100"]
    assert (paid, findings(db)) == ([("A1", 100)], [])


@one_store
def test_two_calls_of_one_reply_each_keep_their_grant(book, db, provider):
    paid, limits = [], Limits(max_tool_calls=2)
    refund = refunds(book, paid)
    provider.answers(stream(("c1", "refund", {"order": "A1"}), ("c2", "refund", {"order": "A2"})))
    with pytest.raises(ApprovalNeeded) as caught:
        chat(book, provider, refund, [], limits)
    book.approve(caught.value.run_id, by="ann")
    book.approve(held(book, lambda: refund("A2")), by="ann")
    with turn(book) as run:
        ids = [book.run_approved(run, [refund]).call_id for _ in range(2)]
    assert (ids, paid, findings(db)) == (["c1", "c2"], [("A1", 500), ("A2", 500)], [])


def test_racing_turns_and_threads_run_it_once(book, db):
    paid = []
    refund = refunds(book, paid)
    book.approve(held(book, lambda: refund("A1")), by="ann")

    def enter(_):
        with suppress(RunBusy, ApprovalNeeded), turn(book) as run, ThreadPoolExecutor() as inner:
            for _ in range(2):
                inner.submit(book.tool(refund, run=run), "A1")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enter, range(4)))
    assert (paid, findings(db)) == ([("A1", 500)], [])


def test_after_a_crash_in_the_tool_only_a_person_can_repeat_it(book, db):
    paid = []

    @book.tool(needs_approval=True)
    def refund(order: str) -> None:
        paid.append(order)
        lapse(db)  # to the next turn, this process has died here
        with pytest.raises(ApprovalNeeded), turn(book) as other:
            assert book.run_approved(other, [refund]) is None
            refund(order)

    run_id = held(book, lambda: refund("A1"))
    book.approve(run_id, by="ann")
    with pytest.raises(ApprovalNeeded), turn(book) as run:
        book.run_approved(run, [refund])
    book.approve(run_id, by="ann", skip=True)
    with turn(book), pytest.raises(ApprovalRejected, match="may have taken effect"):
        refund("A1")
    assert (paid, findings(db)) == (["A1"], [])


@one_store
def test_a_tool_that_a_hang_up_cut_short_is_asked_for_as_a_second_try(book, db):
    @book.tool(needs_approval=True)
    async def refund(order: str) -> None:
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    async def enter():
        async with turn(book):
            await refund("A1")

    for is_second_try in False, True:
        with pytest.raises(ApprovalNeeded) as caught:
            asyncio.run(enter())
        assert [each["second_try"] for each in book.approvals()] == [is_second_try]
        book.approve(caught.value.run_id, by="ann", skip=is_second_try)
        with pytest.raises(ApprovalRejected if is_second_try else asyncio.CancelledError):
            asyncio.run(enter())
    assert findings(db) == []


@one_store
@pytest.mark.parametrize("ttl", ["approval_ttl", "grant_ttl"])
def test_an_expired_request_or_grant_cancels_the_run(book, db, clock, ttl):
    paid = []
    refund = refunds(book, paid)
    run_id = held(book, lambda: refund("A1"), Limits(**{ttl: "1h"}))
    if ttl == "grant_ttl":
        book.approve(run_id, by="ann")
    clock.advance(minutes=61)
    with pytest.raises(Halted, match="approval_expired"), turn(book):
        refund("A1")
    assert (paid, findings(db)) == ([], [])


@one_store
def test_a_grant_that_expires_after_a_turn_is_asked_for_again(book, db, clock):
    paid = []
    refund = refunds(book, paid)
    book.approve(held(book, lambda: refund("A1"), Limits(grant_ttl="1h")), by="ann")
    with turn(book):
        clock.advance(minutes=61)
    with pytest.raises(ApprovalNeeded), turn(book) as run:
        book.run_approved(run, [refund])
    assert (paid, findings(db)) == ([], [])


@one_store
def test_an_async_method_gets_its_own_types_back(book):
    class Till:
        @book.tool(needs_approval=True)
        async def refund(self, dollars: Decimal) -> str:
            return repr(dollars)

    async def enter(work):
        async with turn(book) as run:
            return await work(run)

    with pytest.raises(ApprovalNeeded) as caught:
        asyncio.run(enter(lambda run: Till().refund(Decimal("9.50"))))
    book.approve(caught.value.run_id, by="ann", arguments={"dollars": 2.5})
    done = asyncio.run(enter(lambda run: book.arun_approved(run, [Till().refund])))
    assert (done.kind, done.result) == ("tool_result", "Decimal('2.5')")


@one_store
def test_it_never_runs_where_nobody_can_be_asked(book):
    paid = []
    with pytest.raises(LedgerError, match="outside any run"):
        tool(needs_approval=True)(lambda: paid.append(1))()
    with book.run("batch"), pytest.raises(LedgerError, match="a run with a key"):
        refunds(book, paid)("A1")
    run_id = held(book, lambda: refunds(book, paid, lambda call: call["typo"])("A1"))
    book.finish(run_id)
    with pytest.raises(LedgerError, match="is completed"):
        book.approve(run_id, by="ann")
    assert paid == []


@one_store
def test_taking_the_mark_off_does_not_free_a_run_that_has_met_it(book):
    paid = []
    book.reject(held(book, lambda: refunds(book, paid)("A1")), by="ann", go_on=True)
    with turn(book) as run, pytest.raises(LedgerError, match="needs a person"):
        run.tool_call("refund").__enter__()
    held(book, lambda: refunds(book, paid, False)("A2"))
    assert paid == []


@one_store
@pytest.mark.parametrize(
    ("kind", "forged"),
    [
        ("tool.started", {"approval": None}),
        ("tool.started", {"approval": None, "arguments": "other"}),
        ("tool.started", {"arguments": "other"}),
        ("approval.decided", {"arguments": "other"}),
        ("approval.decided", {"decision": "rejected", "goes_on": True}),
    ],
)
def test_the_audit_finds_a_tool_that_ran_without_its_grant(book, db, kind, forged):
    refund = refunds(book, [])
    run_id = held(book, lambda: refund("A1"))
    book.approve(run_id, by="ann")
    with turn(book):
        refund("A1")
    log = [e.model_copy(update=forged) if e.type == kind else e for e in events_of(db, run_id)]
    assert [each.kind for each in audit_run("run", chained(log)).findings] == ["no_grant"]


@one_store
def test_a_driven_run_takes_an_edit_or_goes_on_after_a_rejection(book, db):
    paid = []
    driver = refunding(book, paid)
    edited, rejected = (driver.run("support", "goal").run_id for _ in range(2))
    with pytest.raises(LedgerError, match="'order' is a required property"):
        book.approve(edited, by="ann", arguments={"cents": 1})
    book.approve(edited, by="ann", arguments={"order": "A2"})
    book.reject(rejected, by="ann", go_on=True)
    assert driver.resume(edited).result == [["tool_result", "refunded"]]
    assert driver.resume(rejected).result[0][0] == "rejected"
    assert (paid, findings(db)) == ([("A2", 500)], [])
    assert [book.replay(each, driver).divergence for each in (edited, rejected)] == [None, None]


@one_store
def test_a_policy_cannot_allow_a_marked_tool_by_itself(book):
    paid = []
    driver = Driver(book, scripted(REFUND), [refunds(book, paid)], policy=lambda p: p.allow())
    assert (driver.run("support", "goal").status, paid) == ("waiting", [])


@one_store
def test_what_could_never_go_on_is_not_approved(db, clock):
    with Ledger(db, clock=clock, redact=lambda text: text.replace("bob", "*")) as book:
        run_id = refunding(book, []).run("support", "I am bob").run_id
        with pytest.raises(LedgerError, match="could never be resumed: the goal"):
            book.approve(run_id, by="ann")
        run_id = held(book, lambda: refunds(book, [])("A1"), Limits(max_elapsed_time="1h"))
        with pytest.raises(LedgerError, match=r"the edit.* was redacted"):
            book.approve(run_id, by="ann", arguments={"order": "bob"})
        clock.advance(hours=2)
        with pytest.raises(LedgerError, match="could not go on"):
            book.approve(run_id, by="ann")


@one_store
def test_an_effect_that_does_nothing_warns_once(book):
    wipe = book.tool(effect="destructive")(lambda: None)
    with book.run("batch"), pytest.warns(UserWarning, match="needs_approval=True") as warned:
        wipe(), wipe()
    assert [each.filename for each in warned] == [__file__]


@one_store
@pytest.mark.parametrize("runs_approved", [True, False])
def test_a_conversation_with_approvals_replays_and_runs_nothing(book, provider, runs_approved):
    paid = []
    refund = refunds(book, paid)
    first, second = (stream((f"c{n}", "refund", {"order": f"A{n}"})) for n in (1, 2))
    again = [] if runs_approved else [stream(("c3", "refund", {"order": "A2"}))]
    provider.answers(first, second, *again, stream())

    def converse(*decisions):
        history, decisions = [], list(decisions)
        for _ in range(3):
            try:
                chat(book, provider, refund, history, None, runs_approved=runs_approved)
            except ApprovalNeeded as waiting:
                if decisions:
                    decisions.pop(0)(waiting.run_id)

    converse(
        lambda run_id: book.reject(run_id, by="ann", go_on=True),
        lambda run_id: book.approve(run_id, by="ann", arguments={"order": "A2", "cents": 1}),
    )
    assert (book.replay("last", converse).divergence, paid) == (None, [("A2", 1)])
