import json
import os
import re
import shutil
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ledger import Call, Driver, Halted, Ledger, Limits, Usage, tool
from ledger.context import context_of
from ledger.log import outbox
from ledger.queries import metrics
from tests.ledger.importers.spans import chat_span, export
from tests.support.eventually import eventually

RULES = Path(__file__).parents[3] / "docs" / "examples" / "alert_rules.yml"
ON_SQLITE = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture
def promtool():
    if not shutil.which("promtool"):
        stop = pytest.fail if os.environ.get("HALTLEDGER_REQUIRE_PROMTOOL") else pytest.skip
        stop("the metrics were NOT checked with promtool: install Prometheus")

    def run(*arguments, text=None):
        done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


class Scrape:
    def __init__(self, site):
        with site.client("viewer") as client:
            self.text = client.get("/metrics").raise_for_status().text
        self.samples = [s for f in text_string_to_metric_families(self.text) for s in f.samples]

    def __call__(self, metric, /, **labels):
        named = (s for s in self.samples if s.name == f"haltledger_{metric}")
        values = [s.value for s in named if labels.items() <= s.labels.items()]
        return round(sum(values), 6) if values else None

    @property
    def counters(self):
        totals = (s for s in self.samples if s.name.endswith("_total"))
        return {(s.name, *sorted(s.labels.items())): s.value for s in totals}


def call(run, model="house"):
    with run.model_call(model, "secret", max_output_tokens=50, input_tokens=100) as made:
        made.record("secret", Usage(input=100, output=10, cached_input=40))


def one_call(book, name="job", model="house", **options):
    with book.run(name, **options) as run:
        call(run, model)


def halt(book, **options):
    with suppress(Halted), book.run("job", Limits(max_steps=1), **options) as run:
        for _ in range(2):
            with run.step():
                call(run)
    return run.id


def ok(result):
    assert result.code == 0, result.err
    return result


def test_the_figures_are_the_commands_and_promtool_accepts_them(book, site, cli, clock, promtool):
    ok(cli("budget", "set", "each", "--per=user", "--max-cost=1", "--max-runs=5", "--window=1d"))
    ok(cli("breaker", "set", "--max-cost-per-hour=100"))
    for user in "secret-a", "secret-b", "secret-b":
        one_call(book, 'a "b"\\\n', user=user)
    one_call(book, model="no-price")
    halted = halt(book)
    outbox.subscribe(context_of(book).store, "pager", ["run.halted"])
    ok(cli("breaker", "open"))

    scrape = Scrape(site)

    total = cli("cost", "--json").json["total"]
    assert scrape("spend_dollars") == total["reported_micros"] / 1e6 == 0.0008
    assert scrape("reported_dollars_total") == 0.0008
    assert scrape("unpriced_calls", model="no-price") == total["unpriced_calls"] == 1
    assert scrape("model_calls_total") == total["calls"] == 5
    assert scrape("tokens", kind="input") == total["input_tokens"] == 500
    assert scrape("reported_tokens_total", kind="cached_input") == 200
    assert (scrape("runs", status="completed"), scrape("runs", status="halted")) == (4, 1)
    assert scrape("halts_total", reason="limit_steps") == 1
    assert scrape("halts_total", reason="limit_cost") == 0
    assert (scrape("budget_used_dollars"), scrape("budget_limit_dollars")) == (0.0004, 1)
    assert (scrape("budget_used_runs"), scrape("budget_limit_runs")) == (2, 5)
    assert scrape("breaker_open") == 1
    assert "secret" not in scrape.text and halted not in scrape.text
    promtool("check", "metrics", text=scrape.text)
    assert set(re.findall(r"haltledger_\w+", RULES.read_text())) <= {s.name for s in scrape.samples}


def test_no_counter_moves_unless_an_agent_does_something(book, site, cli):
    one_call(book, model="no-price")
    halted = halt(book)
    halt(book, key="chat")
    before = Scrape(site)
    Path("trace.json").write_text(json.dumps(export(chat_span("1", 0, 1, {"operation.cost": 9}))))

    ok(cli("reprice", "--note=n", "--model=house", "--input=0.5", "--output=1", "--yes"))
    ok(cli("reprice", "--note=n", "--model=no-price", "--input=100", "--output=100", "--yes"))
    ok(cli("reopen", halted, "--set", "max_steps=5"))
    ok(cli("cancel", halted))
    ok(cli("erase", halted, "--yes"))
    ok(cli("import", "trace.json"))
    ok(cli("rebuild"))
    after = Scrape(site)

    assert after.counters == before.counters and after("halts_total") == 2
    assert after("spend_dollars") == cli("cost", "--json").json["total"]["cost_micros"] / 1e6
    assert after("spend_dollars") != before("spend_dollars")
    assert (before("unpriced_calls"), after("unpriced_calls")) == (1, 0)


def test_the_last_hour_has_estimates_and_nothing_older(book, site, cli, clock):
    one_call(book)
    clock.advance(minutes=61)
    one_call(book)
    with suppress(TimeoutError), book.run("job") as run:
        with run.model_call("house", "", max_output_tokens=50, input_tokens=100):
            raise TimeoutError

    scrape = Scrape(site)

    assert scrape("last_hour_dollars", basis="reported") == 0.0002
    assert scrape("last_hour_dollars", basis="estimated") == 0.0006


def test_the_last_hour_has_a_paid_tool_that_its_run_left_in_flight(db, clock, site):
    with Ledger(db, clock=clock, tool_prices={"search": "0.25"}) as book, ExitStack() as later:
        with book.run("job") as run:
            later.enter_context(run.tool_call("search"))

        assert Scrape(site)("last_hour_dollars", basis="estimated") == 0.25


@ON_SQLITE
def test_a_webhook_that_fails_is_not_ok(book, site):
    outbox.subscribe(store := context_of(book).store, "pager", ["run.halted"])
    halt(book)
    assert Scrape(site)("webhook_ok", webhook="pager") == 1

    [message] = outbox.claim(store, "pager", 1, 0, 0)
    outbox.mark_failed(store, message, "it answered 500", None)

    scrape = Scrape(site)
    assert (scrape("webhook_ok"), scrape("webhook_undelivered")) == (0, 1)


@ON_SQLITE
def test_a_hold_is_in_no_counter(book, site):
    with book.run("job") as run:
        with run.model_call("house", "", max_output_tokens=50, input_tokens=100) as made:
            during = Scrape(site)
            made.record("", Usage(input=1, output=1))

    assert during("spend_dollars", basis="held") == 0.0006
    assert during("reported_dollars_total") == during("reported_tokens_total") == 0
    assert Scrape(site)("reported_dollars_total") == 0.000011


@ON_SQLITE
def test_later_names_and_models_share_a_label_however_large(book, site, clock, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_LABEL_VALUES", 2)
    for name in "z", "other", "b", "a", "a", "a":
        clock.advance(seconds=1)
        one_call(book, name, name)
    before = Scrape(site)
    clock.advance(days=-1)
    one_call(book, model="copied-in")

    calls = [(s.labels, s.value) for s in before.samples if "model_calls" in s.name]
    assert calls == [
        ({"model": "z"}, 1),
        ({"model": "other"}, 1),
        ({"model": "other", "after": "other"}, 4),
    ]
    assert before("runs", name="other", after="other") == 4
    after = Scrape(site).counters
    assert all(after.get(series, value) == value for series, value in before.counters.items())


@ON_SQLITE
def test_only_an_undecided_request_waits(book, site, cli, clock):
    @tool(effect="remote_mutation")
    def refund(order: str):
        return "done"

    driver = Driver(book, lambda turn: Call("refund", {"order": "A1"}), [refund])
    first = driver.run("job", "goal").run_id
    clock.advance(seconds=60)
    late = driver.run("job", "goal", Limits(approval_ttl="1m")).run_id
    clock.advance(seconds=30)

    def waiting():
        scrape = Scrape(site)
        return scrape("approvals_waiting"), scrape("oldest_approval_age_seconds")

    assert waiting() == (2, 90)
    ok(cli("reject", first, "--by=dana"))
    assert waiting() == (1, 30)
    clock.advance(seconds=31)
    assert waiting() == (0, 0)
    assert Scrape(site)("halts_total", reason="approval_expired") == 0
    assert cli("approve", late, "--by=dana").code == 1
    assert Scrape(site)("halts_total", reason="approval_expired") == 1


@ON_SQLITE
def test_a_scrape_does_not_wait_for_a_slow_reading(book, site, clock, monkeypatch):
    def read_slowly(context):
        may_read.wait()
        figures = metrics.read_metrics(context)
        clock.advance(seconds=1)
        return figures

    may_read = threading.Event()
    monkeypatch.setattr("cli.console.pages.metrics.read_metrics", read_slowly)
    one_call(book)
    may_read.set()
    assert Scrape(site)("runs") == 1
    may_read.clear()
    one_call(book)
    clock.advance(seconds=14)

    scrape = Scrape(site)
    may_read.set()

    assert (scrape("runs"), scrape("metrics_age_seconds")) == (1, 15)
    eventually(lambda: Scrape(site)("runs"), 2)


def test_the_example_rules_fire_when_they_should(promtool):
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).with_name("alert_rules_test.yml"))
