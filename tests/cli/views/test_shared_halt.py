import json
from contextlib import suppress
from pathlib import Path
from typing import get_args

import pytest

from cli.views.audit import _KINDS
from ledger import Breaker, Budget, Halted, Ledger, Limits, Usage
from ledger.admin import breaker as breaker_admin
from projections.audit.findings import Kind
from tests.cli.scenes import ask, execute, look, one_store, play, rewrite, unlock
from tests.conftest import PRICES


def asking(times):
    return lambda run: [ask(run) for _ in range(times)]


def test_a_shared_refusal_names_who_spent_its_window(book, clock, cli):
    book.set_budget(Budget("each", max_cost="0.0022", window="1h", per="user"))
    play(book, asking(5), name="too early", user="ann")
    clock.advance(minutes=61)
    play(book, asking(5), name="not hers", user="bob")
    most = play(book, asking(3), name="most", user="ann")
    assert "per user, over 1h, as this run saw it max_cost $0.0007 $0.0022 31%" in look(cli, "why")
    for _ in range(5):
        play(book, user="ann")
    size = {"input_tokens": 400, "max_output_tokens": 1}
    with book.run("slow", user="ann") as slow, slow.model_call("house", "", **size) as call:
        refused = play(book, user="ann")
        call.record("", Usage(input=1, output=1))

    halt = cli("why", refused, "--json").json["halt"]
    assert [halt["replayed"][n] for n in ("settled", "held", "requested")] == [1_600, 410, 300]
    spent = [run["cost_micros"] for run in halt["budget"]["spenders"]]
    assert (spent, halt["budget"]["other_micros"]) == ([600, 410, 200, 200, 200], 400)
    words = look(cli, "why", refused)
    assert "the runs of user ann" in words and f"{most} $0.000600 most" in words
    assert "calls in flight hold the rest" in words and "Replay confirms" in words
    assert "opened only for a model call that was refused" in look(cli, "show", refused)
    first = json.loads(cli("events", halt["budget"]["stream"]).out.splitlines()[0])
    assert first["type"] == "meter.held"
    assert "10 of 10 runs, 1 of 1 halt and 3 of 3 shared streams" in cli("audit").words


@one_store
def test_a_refused_start_shows_the_budget_the_trip_or_the_operator(book, cli):
    book.set_budget(Budget("few", max_runs=1, window="1h", per="tag:team"))
    book.set_breaker(Breaker(max_average_steps=2, min_runs=2))
    for _ in "ab":
        play(book, tags={"team": "red"})
    assert "1 started + 1 requested" in look(cli, "why")

    tipping = play(book, asking(4), name="greedy")
    play(book)
    words = look(cli, "why")
    assert "2.5 steps a run" in words and "2 runs, 5 steps" in words and tipping in words

    breaker_admin.open_breaker(book._context, "dana", "bad deploy")
    play(book)
    assert "by dana note bad deploy" in look(cli, "why")


@one_store
def test_a_family_is_counted_once_and_each_share_is_apart(book, cli):
    with book.run("lead", Limits(max_cost="0.0014")) as lead:
        asking(2)(lead)
        with book.run("scout", parent=lead) as scout:
            ask(scout)
            reader = play(book, name="reader", parent=scout)
        writer = play(book, asking(9), name="writer", parent=lead)

    tree = cli("show", lead.id, "--json").json["tree"]
    assert [(run["name"], run["depth"], run["cost_micros"]) for run in tree["runs"]] == [
        ("lead", 0, 400),
        ("scout", 1, 200),
        ("reader", 2, 200),
        ("writer", 1, 400),
    ]
    assert "total 6 $0.001200" in look(cli, "show", lead.id)
    words = look(cli, "why", lead.id)
    assert "$0.0004; its sub-runs $0.0008; together $0.0012" in words
    assert "max_cost $0.0013 $0.0014" in words  # a sub-run's hold
    assert f"parent {scout.id} (scout), under {lead.id} (lead)" in look(cli, "show", reader)
    assert f"Of ancestor {lead.id}, as this run saw it max_cost $0.0009" in look(cli, "why", reader)
    shares = cli("why", writer, "--json").json["halt"]["shares"]
    assert [share["settled"] for share in shares] == [400, 400, 400]
    assert "the ancestor itself $0.000400" in look(cli, "why", writer)
    assert "> writer" in cli("runs").words
    assert cli("runs", "--json").json[0]["parent_id"] == lead.id


@one_store
def test_a_halted_parent_takes_its_sub_run_along(book, db, cli):
    with suppress(Halted), book.run("lead", Limits(max_model_calls=2)) as lead:
        first = play(book, asking(2), parent=lead)
        ask(lead)
    play(book, parent=lead)

    assert "once a run above it is halted" in look(cli, "why")
    assert "this run 0 0 its sub-runs 2 0" in look(cli, "why", lead.id)
    rewrite(db, first, b'"step":1', b'"step":7', rehash=False)
    assert "total unknown unknown" in cli("show", lead.id).words


@one_store
def test_a_route_is_shown_with_its_why_and_selects_runs(db, cli):
    Path("haltledger.toml").write_text('[routes.faq]\nwhy = "One lookup is enough."\n')
    with Ledger(db, prices=PRICES) as book:
        routed = play(book, route="faq")
        play(book)

    listed = cli("runs", "--route", "faq", "--json").json
    assert [(run["id"], run["route"]) for run in listed] == [(routed, "faq")]
    assert "route faq: One lookup is enough." in look(cli, "why", routed)


@one_store
def test_only_the_whole_audit_derives_a_meters_tallies_again(book, db, cli):
    book.set_budget(Budget("all", max_cost="0.0004", window="1h"))
    run_id = play(book, asking(2))
    rewrite(db, "budget:all:1:", b'"total":{"micros":200}', b'"total":{"micros":2}', rehash=False)

    result = cli("audit", "--json")
    assert (result.code, result.json["runs"], result.json["confirmed_shared_streams"]) == (1, 1, 1)
    found = {(one["run_id"], one["kind"]) for one in result.json["findings"]}
    assert {("budget:all:1:", "broken_chain"), ("budget:all:1:", "wrong_echo")} <= found
    assert "Stream budget:all:1:, event 2" in cli("audit").words
    assert "taken on trust" not in cli("audit").words
    assert "taken on trust" in cli("audit", run_id).words
    assert cli("why", run_id).code == 1 and "Replay is not possible" in cli("why", run_id).words
    assert "there is no stream" in cli("events", "budget:all").err


@one_store
def test_a_finding_in_the_definitions_alone_exits_1(book, db, cli):
    book.set_budget(Budget("all", max_cost=1, window="1h"), by="dana")
    rewrite(db, "admin:limits", b"dana", b"eli", rehash=False)

    result = cli("audit")
    assert result.code == 1 and "Findings in 1 shared stream." in result.words


@one_store
@pytest.mark.parametrize("change", ["originator_version = 'x'", "state = x'ff'", "hash = x'ff'"])
def test_a_run_can_be_read_beside_a_damaged_meter(book, db, cli, change):
    book.set_budget(Budget("all", max_cost="0.0006", window="1h"))
    ids = [play(book, asking(2)), play(book)]
    unlock(db)
    where = "originator_id = 'budget:all:1:' AND originator_version = 2"
    execute(db, f"UPDATE events SET {change} WHERE {where}")

    for command in ["audit"], *([verb, run_id] for verb in ("why", "show") for run_id in ids):
        assert cli(*command).code == 1, command


def test_every_kind_of_finding_has_words_and_an_entry_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/reference/findings.md").read_text()

    assert set(_KINDS) == set(get_args(Kind))
    assert [kind for kind in _KINDS if f"| `{kind}` |" not in manual] == []
