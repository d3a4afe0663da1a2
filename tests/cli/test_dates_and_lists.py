import csv
from contextlib import suppress
from datetime import datetime

import httpx2
import openai
import pytest

from ledger import Halted, Ledger, Limits, Price, Usage
from ledger.prices import PriceList, PriceQuery

BERLIN = "--timezone", "Europe/Berlin"


@pytest.fixture
def book(db, clock):
    prices = {name: Price(input=1, output=1) for name in ("m", "gpt-4o")}
    with Ledger(db, prices=prices, clock=clock) as opened:
        yield opened


def spend(book, tokens, model="m", cap=10, limits=None, **labels):
    with (
        suppress(Halted),
        book.run("job", limits or Limits(), **labels) as run,
        run.model_call(model, "hi", max_output_tokens=cap, input_tokens=tokens) as call,
    ):
        call.record("ok", usage=Usage(input=tokens, output=0))
    return run.id


@pytest.fixture
def autumn(book, clock):
    """Berlin's clocks go back at 01:00 UTC on Sunday the 25th."""
    for tokens, at in (1, "24 22:10"), (2, "25 00:30"), (4, "25 01:30"), (8, "25 23:10"):
        clock.now = datetime.fromisoformat(f"2026-10-{at}Z")
        spend(book, tokens)


def costs(cli, key, *options):
    groups = cli("cost", "--by", key, "--json", *options).json["groups"]
    return [(group[key], group["cost_micros"]) for group in groups]


def test_cost_follows_the_calendar_of_the_zone(cli, autumn):
    assert costs(cli, "day") == [("2026-10-24", 1), ("2026-10-25", 14)]
    assert costs(cli, "day", *BERLIN) == [("2026-10-25", 7), ("2026-10-26", 8)]
    assert costs(cli, "week", *BERLIN) == [("2026-W43", 7), ("2026-W44", 8)]
    assert costs(cli, "month", *BERLIN) == [("2026-10", 15)]
    assert costs(cli, "hour", *BERLIN)[1:3] == [
        ("2026-10-25T02:00+02:00", 2),
        ("2026-10-25T02:00+01:00", 4),
    ]
    assert costs(cli, "hour", "--timezone", "Asia/Kathmandu")[1] == ("2026-10-25T06:00+05:45", 2)


def test_the_zone_goes_before_or_after_the_command_and_json_stays_in_utc(cli, autumn):
    day = "--since", "2026-10-25", "--until", "2026-10-25"
    text = cli(*BERLIN, "runs", *day)

    assert text == cli("runs", *day, *BERLIN)
    assert "10-25 00:10" in text.out
    assert "2026-10-25 00:00:00 +02:00 and before 2026-10-26 00:00:00 +01:00" in text.words
    assert cli("runs", *day, *BERLIN, "--json").json[2]["started_at"] == "2026-10-24T22:10:00Z"
    assert cli("budget", "list", *BERLIN).code == 0
    assert "Europe/Berlin" in cli("runs", "--timezone", "berlin").err


def test_the_chart_follows_the_clocks_of_the_zone(cli, autumn):
    def chart(*options):
        periods = cli("stats", *BERLIN, "--json", *options).json["periods"]
        return [(period["start"][8:16], period["runs"]) for period in periods if period["runs"]]

    assert chart() == [("24T22:00", 3), ("25T23:00", 1)]
    assert chart("--until", "2026-10-25") == [("24T22:00", 1), ("25T00:30", 1), ("25T01:30", 1)]


def test_an_empty_selection_says_how_it_was_read(cli, autumn):
    text, as_json = cli("runs", "--until", "2020-Q1"), cli("cost", "--until", "2020-Q1", "--json")

    assert "before 2020-04-01 00:00:00 UTC. No run matches" in text.words
    assert "no model call matches these filters before 2020-04-01" in as_json.err
    assert "3mo for months" in cli("runs", "--since", "3m").err
    assert cli("runs", "--since", "2026-09", "--until", "2026-08").code == 2


def test_compare_splits_the_runs_at_a_time(cli, autumn):
    found = cli("compare", "before:2026-10-26", "after:2026-10-26", *BERLIN, "--json").json

    assert [found[side]["total"]["cost_micros"] for side in "ab"] == [7, 8]
    assert found["runs_in_both"] == 0


def test_runs_are_sorted_filtered_by_tool_and_carry_their_labels(cli, book):
    dear = spend(book, 900, user="=ann", tags={"team": "a"})
    spend(book, 5)
    with book.run("job") as run, run.step(), run.tool_call("refund", {}) as call:
        call.record("ok")

    for key in "cost", "tokens":
        [top] = cli("runs", "--sort", key, "--limit", "1", "--json").json
        assert (top["id"], top["user_id"], top["tags"]) == (dear, "=ann", {"team": "a"})
    row = next(csv.DictReader(cli("runs", "--sort", "cost", "--csv").out.splitlines()))
    assert (row["user_id"], row["tags"]) == ("'=ann", '{"team": "a"}')
    assert [row["id"] for row in cli("runs", "--tool", "refund", "--json").json] == [run.id]
    assert "TOKENS" in cli("runs", "--sort", "tokens").out


def test_a_missing_cap_or_price_is_told_from_spend(cli, book):
    limits = Limits(max_cost="0.001")
    spend(book, 5_000, limits=limits)
    spend(book, 1, cap=None, limits=limits)
    spend(book, 1, model="no-such-model", limits=limits)

    [outcome] = cli("stats", "--json").json["outcomes"]
    assert (outcome["runs"], outcome["causes"]) == (3, {"uncapped": 1, "unpriced": 1})
    assert {run["cause"] for run in cli("runs", "--json").json} == {None, "uncapped", "unpriced"}
    assert "halted: no price" in cli("runs").out
    assert "of which no cap 1" in cli("stats").words


def ask(book, provider, tokens):
    """The transport answers by itself, so nothing goes to that address."""
    reply = {
        "model": "gpt-4o",
        "choices": [{"message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": tokens - 1, "completion_tokens": 1},
    }
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=reply))
    plain = openai.OpenAI(
        api_key="fake",
        base_url="http://127.0.0.1:9/v1",
        http_client=httpx2.Client(transport=transport),
    )
    with book.run("job", Limits()):
        book.wrap(plain, provider=provider).chat.completions.create(
            model="gpt-4o", messages=[{"role": "user", "content": "hi"}], max_tokens=5
        )


def test_an_azure_call_is_not_on_openais_bill(cli, book, tmp_path):
    def reconcile(dollars, *options):
        (tmp_path / "bill.csv").write_text(f"date,model,cost\n2026-11-02,gpt-4o,{dollars}\n")
        return cli("reconcile", str(tmp_path / "bill.csv"), "--json", *options).json

    ask(book, "azure", 30_001)
    assert reconcile("0.030001")["verdict"] == "agrees"  # Azure's own CSV
    ask(book, None, 50_001)

    assert costs(cli, "provider") == [("openai", 50_001), ("azure", 30_001)]
    found = reconcile("0.050001")
    assert found["verdict"] == "agrees"
    assert found["other_providers"] == [{"provider": "azure", "model": "gpt-4o", "calls": 1}]
    assert reconcile("0.030001", "--provider", "azure")["verdict"] == "agrees"
    assert cli("audit").code == 0


@pytest.mark.parametrize(
    ("address", "model", "provider"),
    [
        ("https://acme.openai.azure.com/openai/v1/chat/completions", "gpt-4o", "azure"),
        ("https://openrouter.ai/api/v1/chat/completions", "openai/gpt-4o", "openrouter"),
        ("https://gateway.example/v1/chat/completions", "gpt-4o", "openai"),
        (None, "mistral-large-latest", "mistral"),
        (None, "house", None),
    ],
)
def test_a_provider_is_told_from_the_host_and_then_from_the_name(address, model, provider):
    prices = PriceList({"gpt-4o": Price(input=1, output=1)})

    assert prices.provider_of(PriceQuery(model, address)) == provider
