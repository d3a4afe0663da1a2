"""A paid tool is held and charged like a model call, however it comes to run."""

import threading
from contextlib import suppress

import pytest

from ledger import (
    Breaker,
    Budget,
    Driver,
    Halted,
    Ledger,
    LedgerError,
    Limits,
    Model,
    ToolAgent,
    tool,
)
from ledger.gate import operations
from ledger.gate.handle import writer_of
from ledger.log.json_value import to_json
from projections.chain import Record
from projections.whatif.trial import Trial
from tests.acceptance.test_audit_can_fail import audit, edited, rehashed
from tests.conftest import PRICES
from tests.ledger.providers.dialects import CHAT, HELLO, client_of
from tests.support.eventually import eventually
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.provider import chat_reply

TWO_SEARCHES = chat_reply(tools=[(f"c{n}", "search", {"q": n}) for n in (1, 2)], model="free")


@pytest.fixture
def book(db, clock):
    with Ledger(db, prices=PRICES, tool_prices={"search": "0.01"}, clock=clock) as opened:
        opened.set_budget(Budget("all", max_cost="1", window="1h"))
        yield opened
    assert findings(db) == []


def spend(db, run_id):
    sql = "SELECT reported_micros, estimated_micros, held_micros FROM runs WHERE id = ?"
    return rows(db, sql, run_id)[0]


def ask(book, provider):
    provider.answers(TWO_SEARCHES)
    client = book.wrap(client_of(CHAT.sdk, provider.url))
    client.chat.completions.create(model="free", messages=HELLO)


def test_a_decorated_tool_stops_at_the_limit_and_a_free_one_does_not(book, db):
    ran = []
    search = book.tool(name="search")(lambda q: ran.append(q))
    with pytest.raises(Halted) as halted, book.run("r", Limits(max_cost="0.03")) as run:
        for q in range(3):
            search(q)
        with run.tool_call("lookup") as call:
            call.record("x", cost="0.005")
        with run.tool_call("free"):
            ran.append("free")
        search(4)
    assert (ran, halted.value.reason) == ([0, 1, 2, "free"], "limit_cost")
    assert spend(db, run.id) == (35_000, 0, 0)


@pytest.mark.parametrize(
    ("ending", "expected", "overrun"),
    [
        (lambda call: call.record("x"), (10_000, 0, 0), 0),
        (lambda call: call.record("x", cost="0.03"), (30_000, 0, 0), 20_000),
        (lambda call: call.record("x", cost="0.0000001"), (1, 0, 0), 0),
        (lambda call: call.failed("no"), (0, 10_000, 0), 0),
        (lambda call: call.failed("no", cost=0), (0, 0, 0), 0),
    ],
)
@pytest.mark.parametrize("is_late", [False, True])
def test_each_outcome_is_charged_once(book, db, ending, expected, overrun, is_late):
    with book.run("parent") as parent, book.run("r", parent=parent) as run:
        call = run.tool_call("search").__enter__()
        assert spend(db, run.id) == (0, 0, 10_000)
        if not is_late:
            ending(call)
    if is_late:
        assert spend(db, run.id) == (0, 10_000, 0)
        ending(call)
    assert spend(db, run.id) == expected
    assert rows(db, "SELECT cost_micros, overrun_micros FROM tool_calls") == [
        (sum(expected), overrun)
    ]
    with pytest.raises(Halted), book.run("next") as other:
        with other.model_call("house", {}, max_output_tokens=200_000):
            pass
    [halt] = [event for event in events_of(db, other.id) if event.type == "limit.exceeded"]
    assert (halt.scope, halt.settled, halt.held) == ("budget:all", sum(expected), 0)


def test_a_budget_and_the_breaker_count_tools(book):
    book.set_budget(Budget("all", max_cost="0.025", window="1h"))
    book.set_breaker(Breaker(max_cost_per_hour="0.015", window="1h", min_runs=1))
    ran = []
    with pytest.raises(Halted) as halted, book.run("r") as run:
        for n in range(5):
            with run.tool_call("search", n):
                ran.append(n)
    assert (ran, halted.value.reason, book.breaker_is_open()) == ([0, 1], "limit_shared_cost", True)


def test_a_free_tool_adds_nothing_to_its_events(book, db):
    with book.run("r") as run, run.tool_call("free"):
        pass
    stored = [
        bytes(data) for (data,) in rows(db, "SELECT state FROM events WHERE topic LIKE ?", "tool.%")
    ]
    assert len(stored) == 2
    assert not any(word in data for data in stored for word in (b"micros", b"charge", b"saw"))


def test_a_tool_that_never_ran_costs_nothing(book, db):
    with book.run("r") as run:
        run.tool_call("search").__enter__()
        for _ in range(2):
            writer_of(run).commit(
                lambda d: operations.never_ran(d, 1, to_json(None), TimeoutError())
            )
    assert spend(db, run.id) == (0, 0, 0)


def test_a_reply_s_tools_are_admitted_all_or_none(book, db, provider):
    with pytest.raises(Halted) as halted, book.run("r", Limits(max_cost="0.015")) as run:
        ask(book, provider)
    assert (halted.value.reason, spend(db, run.id)) == ("limit_cost", (0, 0, 0))


def test_an_observed_tool_that_reaches_the_gate_is_charged_once(book, db, provider):
    search = book.tool(name="search")(lambda q: "found")

    def agent():
        with book.run("r", Limits(max_cost="0.02")) as run:
            ask(book, provider)
            search(1)
        return run

    run = agent()
    assert spend(db, run.id) == (10_000, 0, 0)  # the second search was never entered
    assert book.replay(run.id, agent).divergence is None

    started, *events = events_of(db, run.id)
    trial = Trial(started, Limits(max_cost="0.015"), {"max_cost"})
    for event in events:
        trial.take(event)
    assert (trial.finish().reason, trial.finish().cost_saved_micros) == ("limit_cost", 10_000)


def test_an_observed_tool_that_the_gate_refuses_costs_nothing(book, db, provider, clock):
    search = book.tool(name="search")(lambda q: pytest.fail("it ran"))
    with pytest.raises(Halted), book.run("r", Limits(max_elapsed_time="5m")) as run:
        ask(book, provider)
        clock.advance(minutes=6)
        with suppress(Halted):
            search(1)
        search(2)
    assert spend(db, run.id) == (0, 0, 0)


def drive(book, provider, function, limits=None, **options):
    provider.answers(TWO_SEARCHES, chat_reply(model="free"))
    model = Model("free", base_url=provider.url, api_key="test")
    driver = Driver(book, ToolAgent("Be brief."), [function], model=model, **options)
    return driver, driver.run("r", "find it", limits)


@pytest.mark.parametrize(("max_cost", "runs"), [("0.02", 2), ("0.019", 0)])
def test_a_driven_batch_is_admitted_all_or_none(book, db, provider, max_cost, runs):
    ran = []

    @tool(effect="read_only")
    def search(q: int) -> None:
        ran.append(q)

    driver, outcome = drive(book, provider, search, Limits(max_cost=max_cost))
    assert (len(ran), spend(db, outcome.run_id)) == (runs, (runs * 10_000, 0, 0))
    assert book.replay(outcome.run_id, driver).divergence is None


def test_a_tool_that_timed_out_costs_its_price_until_it_returns(book, db, provider):
    release = threading.Event()

    @tool(effect="read_only", timeout="0.01s")
    def search(q: int) -> None:
        release.wait(30)

    _, outcome = drive(book, provider, search)
    before = spend(db, outcome.run_id)
    release.set()
    assert before == (0, 20_000, 0)
    eventually(lambda: spend(db, outcome.run_id), (20_000, 0, 0))


def test_prices_come_from_the_file_unless_the_code_gives_them(sqlite_db, tmp_path):
    (tmp_path / "haltledger.toml").write_text('[tool_prices]\na = 0.01\nb = "0.02"\n')
    with Ledger(sqlite_db, tool_prices={"b": 0}) as book, book.run("r") as run:
        for name in "ab":
            with run.tool_call(name):
                pass
    assert spend(sqlite_db, run.id) == (10_000, 0, 0)
    with pytest.raises(ValueError, match="the price of 'a': '-1' is out of range"):
        Ledger(sqlite_db, tool_prices={"a": "-1"})
    (tmp_path / "haltledger.toml").write_text('[tool_prices]\na = "cheap"\n')
    with pytest.raises(LedgerError, match=r"tool_prices\.a: 'cheap' is not an amount"):
        Ledger(sqlite_db)


@pytest.mark.parametrize(
    ("edit", "then"),
    [
        ((1, b'"0.04"', b'"0.009"'), (2, "halt_missed")),
        ((2, b'"price_micros":10000', b'"price_micros":1'), (3, "wrong_charge")),
        ((3, b'"cost_micros":10000', b'"cost_micros":1'), (3, "wrong_charge")),
        (
            (3, b'"charge":{"basis":"reported","cost_micros":10000}', b'"late":false'),
            (3, "wrong_charge"),
        ),
        ((5, b'"overrun_micros":10000', b'"overrun_micros":0'), (5, "wrong_charge")),
        ((7, b'"search":10000', b'"search":0'), (7, "halt_not_due")),
        ((9, b'"estimated"', b'"refused"'), (9, "wrong_charge")),
        ((9, b'"call":3', b'"call":1'), (9, "inconsistent")),
    ],
)
def test_a_forged_charge_is_found(sqlite_db, edit, then):
    with Ledger(sqlite_db, tool_prices={"search": "0.01"}) as book:
        with suppress(Halted), book.run("r", Limits(max_cost="0.04")) as run:
            for cost in None, "0.02":
                with run.tool_call("search") as call:
                    call.record("x", cost=cost)
            for _ in range(2):
                run.tool_call("search").__enter__()
    log = [Record(*row) for row in rows(sqlite_db, "SELECT * FROM events ORDER BY 2")]
    assert audit(log) == []
    assert then in [finding[:2] for finding in audit(rehashed(edited(log, *edit)))]
