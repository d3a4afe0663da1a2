import json
import os
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from genai_prices.data import providers as bundled

from ledger import LedgerError
from ledger.prices import PriceList, PriceQuery


def feed_of(**input_rates):
    models = [
        {"id": name, "match": {"equals": name}, "prices": {"input_mtok": rate, "output_mtok": 9}}
        for name, rate in input_rates.items()
    ]
    openai = {"id": "openai", "name": "OpenAI", "api_pattern": r"https://api\.openai\.com"}
    return json.dumps([{**openai, "models": models}])


@pytest.fixture
def update(haltledger):
    """Run --update against a loopback server that has this feed."""

    def run(feed, status=200, modified=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response_only(status)
                if modified:
                    self.send_header("Last-Modified", modified)
                self.end_headers()
                self.wfile.write(feed.encode())

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            url = f"http://127.0.0.1:{server.server_port}/prices?key=a-secret"
            return haltledger("prices", "--update", "--url", url)

    return run


@pytest.fixture
def rates(haltledger):
    def of(*arguments):
        (model,) = json.loads(haltledger("prices", "--json", *arguments).out)["models"]
        return model["source"], [row["input"] for row in model["rates"]][:2]

    return of


def held(model):
    return PriceList({}).held(PriceQuery(model, catalogue="openai"), 1, datetime.now(UTC))


def test_it_says_which_entry_matched_and_where_that_came_from(haltledger):
    code, out, _ = haltledger("prices", "claude-sonnet-4-5-20250929[1m]")
    assert code == 0 and "anthropic's entry claude-sonnet-4-5, bundled with genai-prices 0." in out
    assert "standard over 200,000 $6 $22.5 $0.6 $7.5 $12" in " ".join(out.split())


def test_an_unknown_name_gets_near_ones(haltledger, rates):
    code, out, _ = haltledger("prices", "claude-sonet-4-5", "llama-3.3-70b-versatile")
    assert code == 1 and "Near names: claude-sonnet-4-5" in out
    assert "llama-3.3-70b-versatile --provider groq" in out
    assert rates("llama-3.3-70b-versatile", "--provider", "groq")[0] == "bundled"


def test_the_file_comes_first_with_its_tiers(rates):
    Path("haltledger.toml").write_text(
        "[prices.gpt-5]\ninput = 1\noutput = 2\n[prices.gpt-5.above.1000]\ninput = 3\noutput = 4\n"
    )
    assert rates("gpt-5") == rates() == ("own", ["1", "3"])


def test_an_update_prices_later_calls_and_keeps_what_it_lacks(update, rates):
    assert held("novel") is None
    code, out, _ = update(feed_of(novel=7, o3=5))
    assert code == 0 and "a-secret" not in out + Path(os.environ["HALTLEDGER_PRICES"]).read_text()
    assert (held("novel").input, held("o3").input) == (7, 5)
    assert rates("o3") == ("update", ["5"]) and rates("gpt-4o")[0] == "bundled"


@pytest.mark.parametrize(
    ("feed", "status"),
    [
        (feed_of(novel=1), 500),
        ("<html>", 200),
        ("[]", 200),
        ('{"providers": []}', 200),
        ("[" * 5_000, 200),
        (feed_of(novel=-1), 200),
        (feed_of(novel="NaN"), 200),
        (feed_of(novel=1).replace('"equals": "novel"', '"regex": "("'), 200),
        (feed_of(novel=1) + " " * 10_000, 200),
    ],
    ids=range(9),
)
def test_a_bad_feed_changes_nothing(update, monkeypatch, feed, status):
    monkeypatch.setattr("ledger.catalogue.updates.MAX_BYTES", 10_000)
    update(feed_of(novel=7))
    code, _, err = update(feed, status)
    assert code == 2 and "--url" in err and held("novel").input == 7


def test_older_data_is_refused(update):
    assert "older" in update(feed_of(o3=1), modified="Mon, 01 Jan 2024 00:00:00 GMT").err
    undated = feed_of(**{f"m{n}": 1 for n in range(sum(len(each.models) for each in bundled))})
    assert "older" in update(undated).err
    assert held("o3").input != 1


def test_a_later_catalogue_comes_before_an_update(update, rates, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("genai_prices.__version__", "0.0.1")
        update(feed_of(novel=7, o3=5))
    os.utime(os.environ["HALTLEDGER_PRICES"], (0, 0))  # so that this process reads it again
    assert (rates("o3")[0], rates("novel")[0]) == ("bundled", "update")


def test_a_damaged_update_is_reported_and_can_be_fetched_again(update):
    Path(os.environ["HALTLEDGER_PRICES"]).write_text("{")
    with pytest.raises(LedgerError, match="damaged; delete it"):
        held("o3")
    assert update(feed_of(o3=5)).code == 0 and held("o3").input == 5
