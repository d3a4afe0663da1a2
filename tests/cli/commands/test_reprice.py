from contextlib import closing
from pathlib import Path

import pytest
from openai import OpenAI

from ledger import Breaker, Budget, Halted, Ledger, Limits, Price, Usage
from ledger.admin import reprice as admin
from ledger.context import LedgerContext
from ledger.log.connect import open_store
from ledger.queries.budgets import list_budgets
from ledger.queries.selection import RunFilter
from tests.cli.operating import ago, pick
from tests.cli.scenes import abandon, ask, look, loop, one_store, play, rewrite, use
from tests.cli.transcripts import save, transcript
from tests.support.ledger_reader import findings, rows, types_of
from tests.support.processes import run_children
from tests.support.provider import chat_reply

TOO_HIGH = {"house": Price(input=1_000, output=10_000)}  # so a call costs 200,000, not 200
SIGNED = "--by", "ann", "--note", "ticket 41", "--yes"


@pytest.fixture
def book(db, clock):
    ago(clock, minutes=5)
    with Ledger(db, prices=TOO_HIGH, clock=clock) as opened:
        yield opened


@pytest.fixture
def reprice(cli):
    def call(*more, model="house", input="1", output="10"):
        return cli("reprice", "--model", model, "--input", input, "--output", output, *more)

    return call


def costs(cli):
    """Each run's cost, on which the read models, a rebuild and the log must agree."""
    listed = {run["id"]: run["cost_micros"] for run in cli("runs", "--json").json}
    assert {run: cli("show", run, "--json").json["cost_micros"] for run in listed} == listed
    by_model = cli("cost", "--by", "model", "--json").json
    assert cli("rebuild").code == cli("audit").code == 0
    assert {run["id"]: run["cost_micros"] for run in cli("runs", "--json").json} == listed
    assert cli("cost", "--by", "model", "--json").json == by_model
    if None not in listed.values():
        assert by_model["total"]["cost_micros"] == sum(listed.values())
    return listed


def spent(db, clock):
    with closing(open_store(db, "read")) as store:
        (budget,) = list_budgets(LedgerContext(store, clock=clock))
    return sum(usage["settled_micros"] for usage in budget["usage"])


def spend_all(run):
    for _ in range(9):
        ask(run)


def test_a_tenant_can_work_again_and_the_halt_still_stands(book, db, cli, reprice):
    book.set_budget(Budget("tenant", max_cost="0.75", window="1h", per="user"))
    halted = play(book, spend_all, user="u-1")
    times = rows(db, "SELECT active_ms, elapsed_ms, last_event_at, finished_at FROM runs")

    assert "Would correct 3 calls of house in 1 run, from $0.60 to $0.0006" in reprice().words
    assert costs(cli) == {halted: 600_000}
    assert "Corrected 3 calls" in reprice(*SIGNED).words
    assert pick(reprice(*SIGNED, "--json").json, "calls unchanged_calls") == (0, 3)

    assert costs(cli) == {halted: 600}
    assert rows(db, "SELECT active_ms, elapsed_ms, last_event_at, finished_at FROM runs") == times
    why = cli("why", halted, "--json").json
    assert (why["confirmed"], why["halt"]["replayed"]["settled"]) == (True, 600_000)
    for command in "show", "why":
        assert "from $0.60 to $0.0006" in (words := look(cli, command, halted))
        assert "by ann" in words and "ticket 41" in words
    report = cli("report", "--json").json
    assert report["spend"]["total"]["cost_micros"] == 600
    assert pick(report["corrections"], "count change_micros") == (1, -599_400)
    cli("report", "--out", "report.html")
    cli("show", halted, "--html", "run.html")
    assert all("icket 41" in Path(page).read_text() for page in ("report.html", "run.html"))

    again = play(book, spend_all, user="u-1")
    halt = cli("why", again, "--json").json["halt"]
    assert [each["cost_micros"] for each in halt["budget"]["spenders"]] == [600_000, 600]
    assert reprice(*SIGNED, input="1000", output="10000").code == 0
    assert costs(cli) == {halted: 600_000, again: 600_000}


def test_a_correction_leaves_the_window_with_its_call(book, db, clock, reprice):
    ago(clock, days=3)  # so the operator's clock is far ahead
    book.set_budget(Budget("all", max_cost="9", window="1h"))
    for _ in range(3):
        play(book)
        clock.advance(minutes=25)
    assert spent(db, clock) == 400_000
    reprice(*SIGNED)
    for left in 400, 200, 0, 0:
        assert spent(db, clock) == left
        clock.advance(minutes=25)
    assert findings(db) == []


def test_a_live_family_goes_on_at_the_corrected_cost(book, db, cli, reprice):
    with pytest.raises(Halted), book.run("parent", Limits(max_cost="0.6")) as parent:
        with book.run("child", parent=parent) as child:
            ask(parent)
            ask(child)
            assert reprice(*SIGNED, "--json").json["calls"] == 2
            ask(child)
        spend_all(parent)

    why = cli("why", parent.id, "--json").json
    assert why["halt"]["replayed"]["settled"] == 400_400
    assert [row["of_sub_runs"] for row in why["corrections"]] == [False, True]
    assert costs(cli) == {parent.id: 200_200, child.id: 200_200}


def test_estimates_unpriced_calls_and_erased_runs(book, db, clock, cli, reprice):
    book.set_budget(Budget("all", max_cost="9", window="1h", per="user"))
    unpriced = play(book, lambda run: ask(run, "new"), name="unpriced")
    estimated = play(book, lambda run: ask(run, usage=None), user="u-1")
    killed = abandon(book, db)
    assert cli("erase", estimated, "--yes").code == 0

    assert reprice(*SIGNED, "--json").json["left_alone"] == {"no_outcome": 1}
    cli("recover")
    assert reprice(*SIGNED, "--json").json["calls"] == 1
    priced = reprice(*SIGNED, "--json", model="new").json
    assert pick(priced, "unpriced_calls was_micros cost_micros") == (1, None, 200)
    assert costs(cli) == {unpriced: 200, estimated: 300, killed: 300}
    assert rows(db, "SELECT SUM(estimated_micros), SUM(reported_micros) FROM runs") == [(600, 200)]


def test_real_usage_replaces_a_corrected_estimate(book, db, clock, cli, reprice):
    book.set_budget(Budget("all", max_cost="9", window="1h"))
    with book.run("parent") as parent, book.run("child", parent=parent) as child:
        late = child.model_call("house", "hello", input_tokens=100, max_output_tokens=20)
        call = late.__enter__()
    reprice(*SIGNED)
    assert (spent(db, clock), costs(cli)[child.id]) == (300, 300)
    call.record("hi", Usage(input=100, output=10))
    late.__exit__(None, None, None)
    assert (spent(db, clock), costs(cli)[child.id]) == (200_000, 200_000)
    reprice(*SIGNED)
    assert (spent(db, clock), costs(cli)[child.id]) == (200, 200)
    assert cli("show", parent.id, "--json").json["descendants"]["cost_micros"] == 200


def test_an_imported_run_keeps_its_correction_when_it_grows(cli, reprice):
    cli("import", save("logs/a.jsonl", transcript(2)))
    assert reprice(*SIGNED, "--json").json["unpriced_calls"] == 2
    assert list(costs(cli).values()) == [400]
    assert cli("import", "logs/a.jsonl", "--json").json["unchanged"] == 1
    cli("import", save("logs/a.jsonl", transcript(2, output=20)))
    assert list(costs(cli).values()) == [600]
    assert cli("report", "--json").json["spend"]["imported"]["priced_micros"] == 600
    assert reprice(*SIGNED, "--json").json["calls"] == 0


@one_store
def test_a_correction_does_not_trip_the_breaker(book, db, cli, reprice):
    book.set_breaker(Breaker(max_cost_per_hour="50", window="1h", min_runs=1))
    play(book)
    reprice(*SIGNED, input="1000000")
    status = cli("breaker", "status", "--json").json
    assert pick(status, "state cost_per_hour_micros") == ("closed", 100_000_100)
    assert findings(db) == []


@one_store
def test_filters_and_what_if(book, clock, cli, reprice):
    with book.run("long") as run:
        ask(run)
        clock.advance(minutes=2)
        ask(run)
    other = play(book, name="other")
    reprice(*SIGNED, "--name", "long", "--since", clock.now.isoformat())
    assert costs(cli) == {run.id: 200_200, other: 200_000}
    tried = cli("whatif", run.id, "--set", "max_model_calls=1", "--json").json
    assert tried["runs"][0]["cost_saved_micros"] == 200


@one_store
def test_a_new_cost_limit_is_tried_at_the_corrected_price(book, cli, reprice):
    with book.run("parent") as parent:
        play(book, parent=parent)
        spend_all(parent)
    reprice(*SIGNED)

    def tried(limit):
        answer = cli("whatif", parent.id, "--set", f"max_cost={limit}", "--json").json
        return pick(answer["runs"][0], "verdict cost_saved_micros notes")

    assert tried("0.01") == ("same", 0, ["repriced"])
    assert tried("0.001") == ("halts", 1_200, ["repriced"])


@one_store
def test_a_stated_cost_and_a_fallback_are_left_alone(book, provider, cli, reprice):
    stated = chat_reply(model="relay")
    stated["usage"]["cost"] = 0.5
    provider.answers(stated, chat_reply(model="relay-2026-01-05"), chat_reply(model="spare"))
    client = book.wrap(OpenAI(base_url=provider.url, api_key="none"))
    with book.run("agent") as run:
        for _ in range(3):
            client.chat.completions.create(model="relay", messages=[], max_tokens=20)

    preview = reprice(model="relay").words
    assert "1 call with a cost that the provider, your code or the imported log stated" in preview
    assert "give its name as --model: spare" in preview
    assert reprice(*SIGNED, "--json", model="relay").json["calls"] == 1
    assert reprice(*SIGNED, "--json", model="spare", output="20").json["calls"] == 1
    assert costs(cli) == {run.id: 500_000 + 200 + 300}


@one_store
def test_each_cache_rate_can_be_corrected_and_put_back(cli, reprice):
    cache = {"cache_read_input_tokens": 1_000, "cache_creation_input_tokens": 30}
    cache["cache_creation"] = {"ephemeral_1h_input_tokens": 10, "ephemeral_5m_input_tokens": 20}
    cli("import", save("logs/a.jsonl", transcript(1, **cache)))
    reprice(*SIGNED, "--cached-input", "0.1", "--cache-write", "2", "--cache-write-1h", "5")
    assert list(costs(cli).values()) == [200 + 100 + 40 + 50]
    reprice(*SIGNED)
    assert list(costs(cli).values()) == [200 + 1_030]


def test_two_at_once_correct_each_call_once(book, db, cli, reprice, monkeypatch):
    monkeypatch.setattr(admin, "BATCH_CALLS", 2)
    book.set_budget(Budget("all", max_cost="9", window="1h"))
    run = play(book, spend_all)

    def correct(*_):
        with closing(open_store(db, "write")) as store:
            price, context = Price(input=1, output=10), LedgerContext(store)
            admin.reprice(context, "house", price, RunFilter(), by="ann", note=None, preview=False)

    run_children(correct, 3)
    assert types_of(db, run).count("call.repriced") == 9
    assert costs(cli) == {run: 1_800}


@one_store
def test_checkpoints_and_bundles_still_verify(book, cli, haltledger, reprice):
    book.set_budget(Budget("all", max_cost="9", window="1h"))
    with book.run("parent") as parent:
        child = play(book, loop, parent=parent)
    cli("keygen", "key")
    cli("seal", "--key", "key", "--out", "before")
    reprice(*SIGNED)
    assert cli("verify", "--checkpoint", "before", "--key", "key.pub").code == 0
    cli("seal", "--key", "key", "--out", "after")
    assert cli("export", child, "--out", "bundle", "--checkpoint", "after").code == 0
    assert haltledger("verify", "--bundle", "bundle", "--key", "key.pub").code == 0


@one_store
@pytest.mark.parametrize(
    ("in_meter", "old", "new", "kind"),
    [
        (False, b'"cost_micros":200,', b'"cost_micros":1,', "wrong_charge"),
        (False, b'"was_micros":200000', b'"was_micros":900000', "wrong_charge"),
        (False, b'"model":"house","price"', b'"model":"other","price"', "wrong_charge"),
        (False, b'"outcome_saw":{"budget', b'"outcome_saw":{"other', "wrong_charge"),
        (True, b'"change_micros":-199800', b'"change_micros":-200000', "wrong_echo"),
        (True, b'"net_change_micros":-199800', b'"net_change_micros":-1', "wrong_echo"),
    ],
)
def test_a_forged_correction_is_a_finding(book, db, reprice, in_meter, old, new, kind):
    book.set_budget(Budget("all", max_cost="9", window="1h"))
    run = play(book)
    reprice(*SIGNED)
    [(meter,)] = rows(db, "SELECT originator_id FROM events WHERE topic = 'meter.corrected'")
    rewrite(db, meter if in_meter else run, old, new, rehash=True)
    assert kind in [finding.kind for finding in findings(db)]


@one_store
def test_mistakes_are_explained(book, reprice):
    play(book)
    assert "add --note" in reprice("--yes").err
    assert "--input: 'cheap' is not an amount" in reprice(input="cheap").err
    assert "No call of hose matches" in reprice(model="hose").words


def chat(book, url, model, limits=None):
    client = book.wrap(OpenAI(base_url=url, api_key="none"))
    create = client.chat.completions.create
    return play(book, lambda run: create(model=model, messages=[], max_tokens=20), limits)


def test_a_corrected_fallback_no_longer_raises_holds(db, provider, cli, reprice):
    with Ledger(db, prices={"cheap": Price(input=1, output=10), **TOO_HIGH}) as book:
        first = chat(book, provider.url, "cheap")
        refused = chat(book, provider.url, "cheap", Limits(max_cost="0.01"))
        reprice(*SIGNED)
        provider.answers(chat_reply(model="cheap"))
        admitted = chat(book, provider.url, "cheap", Limits(max_cost="0.01"))
    assert costs(cli) == {first: 200, refused: 0, admitted: 200}


@one_store
def test_a_deployment_is_corrected_by_the_name_that_was_priced(book, provider, cli, reprice):
    provider.answers(chat_reply(model="gpt-4o-2024-08-06"))
    run = chat(book, f"{provider.url}/openai/deployments/house", "house")
    assert costs(cli) == {run: 200_000}
    reprice(*SIGNED)
    assert costs(cli) == {run: 200}


@one_store
@pytest.mark.parametrize("model", ["house", "had-no-price"])
def test_tokens_outside_the_counts_follow_the_new_price(book, provider, cli, reprice, model):
    reply = chat_reply(model=model)
    reply["usage"] |= {"citation_tokens": 7, "reasoning_tokens": 30}
    provider.answers(reply)
    run = chat(book, provider.url, model)
    reprice(*SIGNED, model=model)
    assert costs(cli) == {run: 200 + 7 + 300}


def test_a_tools_price_is_corrected_like_a_models(db, clock, cli):
    def work(run):
        ask(run)
        use(run)
        with run.tool_call("search", "stated") as call:
            call.record("found", cost="0.03")
        with run.tool_call("search", "failing") as call:
            call.failed("no")
        left_open.append(run.tool_call("search", "slow").__enter__())

    def correct(price):
        return cli("reprice", "--tool", "search", "--price", price, *SIGNED)

    left_open, prices = [], {"house": Price(input=1, output=10)}
    with Ledger(db, prices=prices, tool_prices={"search": 10}, clock=clock) as book:
        book.set_budget(Budget("tenant", max_cost=35, window="1h"))
        book.set_breaker(Breaker(max_cost_per_hour=500))
        with book.run("parent") as parent:
            child = play(book, work)
        halted = play(book, use)
        assert spent(db, clock) == 30_030_200

        said = correct("0.01").words
        assert "Corrected 3 calls of tool:search in 1 run, from $30.00 to $0.03, at $0.01" in said
        assert "Already right: 3 calls" in correct("0.01").words
        assert costs(cli) == {parent.id: 0, child: 60_200, halted: 0}
        assert spent(db, clock) == 60_200
        assert cli("show", child, "--json").json["estimated_micros"] == 20_000
        assert cli("why", halted, "--json").json["confirmed"]
        report = cli("report", "--json").json
        assert report["corrections"]["change_micros"] == -29_970_000
        assert report["spend"]["total"]["cost_micros"] == 60_200
        for limit, reason in ("0.07", None), ("0.05", "limit_cost"):
            tried = cli("whatif", "--set", f"max_cost={limit}", "--json").json["runs"]
            assert [run["reason"] for run in tried if run["id"] == child] == [reason]

        correct("0")
        assert cli("whatif", "--set", "max_cost=0.04").code == 0
        left_open[0].record("late", cost="0.50")
    assert costs(cli)[child] == spent(db, clock) == 530_200


@pytest.mark.parametrize(
    "flags",
    [
        "--tool search",
        "--tool search --price 1 --input 1",
        "--model house --input 1",
        "--model tool:search --input 1 --output 1",
    ],
)
def test_a_tool_and_a_model_each_need_their_own_flags(haltledger, flags):
    refused = haltledger("reprice", *flags.split())
    assert refused.code == 2
    assert "or --tool with --price" in refused.err


@one_store
def test_what_if_holds_a_refused_call_at_the_corrected_price(book, cli, reprice):
    def work(run):
        with run.model_call("house", "hello", input_tokens=100, max_output_tokens=20) as call:
            call.failed(ValueError("overloaded"))
        ask(run)

    play(book, work)
    reprice(*SIGNED)
    [tried] = cli("whatif", "--set", "max_cost=0.01", "--json").json["runs"]
    assert tried["reason"] is None
