"""Webhooks, from a real `serve` process to a real server."""

import json
import logging
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import pytest
from standardwebhooks import WebhookVerificationError

from cli.main import main
from ledger import Breaker, Budget, Call, Driver, Ledger, Limits, tool
from ledger.context import context_of
from ledger.log import outbox
from ledger.log.connect import open_store
from ledger.webhooks import attempt, delivery
from ledger.webhooks.attempt import Failure
from projections.alerts import ALERT_TYPES
from tests.cli.scenes import ask, play, use
from tests.cli.test_postgres_role import as_agents  # noqa: F401
from tests.conftest import PRICES
from tests.support.eventually import eventually
from tests.support.ledger_reader import rows
from tests.support.postgres import free_port
from tests.support.processes import PATIENCE_SECONDS, forking
from tests.support.raw_sql import execute
from tests.support.receiver import SECRET, receiving

on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("db", ["postgres"], indirect=True)


@pytest.fixture
def receiver(monkeypatch):
    """It is the webhook `pager`. Nothing is tried again until a test makes it due."""
    monkeypatch.setenv("PAGER_SECRET", SECRET)
    monkeypatch.setattr(attempt, "TIMEOUT_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr(delivery, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(delivery, "BUSY_REST_SECONDS", 0)
    monkeypatch.setattr(delivery, "_STOP_SECONDS", 0.1)
    monkeypatch.setattr(delivery, "FIRST_WAIT_MS", delivery.LONGEST_WAIT_MS)
    monkeypatch.setattr(delivery, "CLAIM_MS", delivery.LONGEST_WAIT_MS)
    with receiving() as server:
        Path("haltledger.toml").write_text('console_url = "https://console.test/"\n')
        add_webhook("pager", f"{server.url}/pager")
        yield server


def add_webhook(name, url, more='secret_env = "PAGER_SECRET"'):
    with open("haltledger.toml", "a") as file:
        file.write(f'[webhooks.{name}]\nurl = "{url}"\n{more}\n')


@contextmanager
def serve(db, *options):
    """A `serve` process that answers. What it prints is added to serve.log."""
    Ledger(db).close()
    port = free_port()

    def work():
        with open("serve.log", "a", buffering=1) as sys.stdout:
            sys.stderr = sys.stdout
            logging.basicConfig(level=logging.DEBUG, force=True)
            sys.exit(main(["--db", db, "serve", "--port", str(port), *options]))

    def answers():
        assert process.is_alive(), Path("serve.log").read_text()
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/healthz"):
            return True

    (process := forking.Process(target=work)).start()
    try:
        eventually(answers, True)
        yield process
        if process.is_alive():
            process.terminate()
            process.join(PATIENCE_SECONDS)
            assert process.exitcode == 0
    finally:
        process.kill()
        process.join()


def subscribe(db):
    with closing(open_store(db, "create")) as store:
        outbox.subscribe(store, "pager", ALERT_TYPES)


def opened(db):
    return Ledger(db, prices=PRICES)


def halt_in(book, name, **options):
    return play(book, ask, Limits(max_cost="0.0001"), name, **options)


def halt(db, *names):
    with opened(db) as book:
        return [halt_in(book, name) for name in names]


def waiting(db, condition="1 = 1"):
    return rows(db, f"SELECT COUNT(*) FROM webhook_outbox WHERE {condition}")[0][0]


def until_delivered(db):
    eventually(lambda: waiting(db), 0)


@tool(effect="remote_mutation")
def refund(order: str) -> str:
    return "refunded"


def test_every_kind_of_alert_arrives_signed_and_with_nothing_private(db, receiver, cli):
    add_webhook("slack", f"{receiver.url}/slack", 'format = "slack"')
    private = {"user": "PRIVATE-user", "tags": {"customer": "PRIVATE-tag"}}

    def repeat(run):
        for _ in range(4):
            with run.step():
                use(run, arguments={"q": "PRIVATE-argument"}, result="PRIVATE-result")

    def agent(turn):
        return Call("refund", {"order": "PRIVATE-order"})

    with serve(db), opened(db) as book:
        play(book, name="fine")
        costly = halt_in(book, "costly", **private)
        play(book, repeat, Limits(loop_threshold=2), "turn", key="PRIVATE-key", **private)
        play(book, ask, Limits(max_cost="0.0001", enforce=False), "observed", **private)
        asking = Driver(book, agent, [refund]).run("asking", "PRIVATE-goal", **private).run_id
        Driver(book, agent, [refund], policy=lambda p: p.abort("PRIVATE-why")).run("aborted", "go")
        book.set_budget(Budget("each", max_runs=1, window="1h", per="tag:customer", warn_at=0.5))
        play(book, name="near", **private)
        play(book, name="over", **private)
        book.set_breaker(Breaker(max_average_steps=1, min_runs=1))
        play(book, repeat, Limits(loop_threshold=9), "busy")
        play(book, name="refused")
        assert cli("breaker", "close").code == 0
        assert cli("breaker", "open", "--by", "PRIVATE-ann", "--note", "PRIVATE-note").code == 0
        until_delivered(db)

    told = [each.verified() for each in receiver.at("/pager")]
    found = [(each["type"], each["data"]["name"], each["data"]["reason"]) for each in told]
    assert sorted(found, key=str) == [
        ("approval.requested", "asking", None),
        *[("breaker.opened", None, "breaker_open")] * 2,
        ("limit.approached", "near", "limit_shared_runs"),
        ("limit.observed", "observed", "limit_cost"),
        ("run.halted", "aborted", "policy_abort"),
        ("run.halted", "costly", "limit_cost"),
        ("run.halted", "over", "limit_shared_runs"),
        ("run.halted", "refused", "breaker_open"),
        ("turn.halted", "turn", "loop_detected"),
    ]
    by_name = {each["data"]["name"]: each["data"] for each in told}
    assert by_name["asking"]["url"] == f"https://console.test/approvals/{asking}"
    assert by_name["costly"] == {
        "run_id": costly,
        "name": "costly",
        "route": None,
        "reason": "limit_cost",
        "tool": None,
        "headline": "A run was halted",
        "detail": "$0.00 settled + $0.00 held + $0.0003 requested = $0.0003, "
        "and max_cost is $0.0001",
        "url": f"https://console.test/runs/{costly}",
        "count": 1,
        "limit": "max_cost",
        "scope": "run",
        "unit": "micros",
        "value": 100,
        "settled": 0,
        "held": 0,
        "requested": 300,
    }
    assert len({each.id for each in receiver.at("/pager")}) == len(receiver.at("/slack")) == 10
    assert "PRIVATE" not in str(receiver.requests)
    assert cli("audit").code == cli("webhooks", "list").code == 0


def test_what_is_written_while_serve_is_down_or_killed_arrives_under_one_id(db, receiver):
    receiver.answer = receiver.hang
    with serve(db) as process:
        halt(db, "in flight")
        eventually(receiver.names, ["in flight"])
        process.kill()
        process.join()
    halt(db, "meanwhile")
    receiver.answer = lambda request: 200

    with serve(db):
        eventually(receiver.names, ["in flight", "meanwhile"])
        eventually(lambda: waiting(db), 1)
        execute(db, "UPDATE webhook_outbox SET due_ms = 0")  # the dead process's claim runs out
        until_delivered(db)

    first, other, again = receiver.requests
    assert (again.id, again.body) == (first.id, first.body) and other.id != first.id


def counts(receiver, path):
    told = [each.json["data"] for each in receiver.at(path)]
    return sorted((each["scope"], each["count"]) for each in told if each["run_id"])


def test_runs_that_one_cause_refuses_are_told_together_and_all_counted(db, receiver, cli):
    add_webhook("each", f"{receiver.url}/each", 'secret_env = "PAGER_SECRET"\ngroup_seconds = 0')
    add_webhook("slack", f"{receiver.url}/slack", 'format = "slack"')
    with serve(db), serve(db), opened(db) as book:
        book.set_budget(Budget("starts", max_runs=1, window="1h"))
        play(book), play(book)
        until_delivered(db)
        for _ in range(3):
            play(book)
        book.set_breaker(Breaker(max_cost_per_hour="100"))
        assert cli("breaker", "open").code == 0
        play(book)
        eventually(lambda: waiting(db), 6)
        assert counts(receiver, "/pager") == [("breaker", 1), ("budget:starts", 1)]
        assert cli("webhooks", "list").code == 0

        execute(db, "UPDATE webhook_groups SET sent_ms = 0", "UPDATE webhook_outbox SET due_ms = 0")
        until_delivered(db)

    assert counts(receiver, "/pager") == [("breaker", 1), *[("budget:starts", n) for n in (1, 3)]]
    assert counts(receiver, "/each") == [("breaker", 1), *[("budget:starts", 1)] * 4]
    assert "(and 2 more like it)" in receiver.at("/slack")[-1].json["text"]


def test_an_approval_that_expires_is_told_once_though_nobody_touches_it(db, receiver, cli):
    with opened(db) as book:
        driver = Driver(book, lambda turn: Call("refund", {"order": "A1"}), [refund])
        driver.run("late", "go", Limits(approval_ttl="1ms"))
        driver.run("in time", "go", Limits(approval_ttl="1h"))

    with serve(db), serve(db):
        eventually(receiver.names, ["late"])
        until_delivered(db)

    [told] = (each.verified() for each in receiver.requests)
    assert (told["type"], told["data"]["limit"]) == ("approval.expired", "approval_ttl")
    assert rows(db, "SELECT status FROM runs ORDER BY id") == [("cancelled",), ("waiting",)]
    assert cli("audit").code == 0


def test_open_gives_the_browser_the_link_that_is_printed(sqlite_db, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda link: Path("link").write_text(link))
    Path("link").touch()

    with serve(sqlite_db, "--open"):
        eventually(lambda: "/login?link=" in Path("link").read_text(), True)

    assert Path("link").read_text() in Path("serve.log").read_text().splitlines()


@on_postgres
def test_a_commit_that_is_overtaken_by_a_later_one_is_not_missed(db, receiver):
    with serve(db), opened(db) as slow:
        with context_of(slow).store.locked("a transaction that stays open"):
            halt_in(slow, "began first")
            halt(db, "began second")
            eventually(receiver.names, ["began second"])
            until_delivered(db)

        eventually(receiver.names, ["began first", "began second"])


def test_two_processes_share_the_work_and_send_nothing_twice(db, receiver):
    names = [f"run {number:02}" for number in range(30)]
    with serve(db), serve(db):
        halt(db, *names)
        until_delivered(db)

    assert receiver.names() == names


@on_sqlite
def test_a_slow_endpoint_a_dead_one_and_a_refused_message_hold_up_no_other(db, receiver, cli):
    add_webhook("slow", f"{receiver.url}/slow")
    add_webhook("dead", f"http://127.0.0.1:{free_port()}/HIDDEN")

    def answer(request):
        if request.path == "/slow" or b"stuck" in request.body:
            return receiver.hang(request)
        return 400 if b"refused" in request.body else 200

    receiver.answer = answer
    names = ["refused", "stuck", *(f"then {number}" for number in range(10))]
    with serve(db):
        halt(db, *names)
        eventually(receiver.names, names)
        eventually(lambda: waiting(db, "failure IS NOT NULL"), 13)
        eventually(lambda: waiting(db, "endpoint = 'pager'"), 2)
        eventually(lambda: len(receiver.at("/slow")), delivery.MOST_IN_FLIGHT)
        listed, shown = cli("webhooks", "list", "--json"), cli("webhooks", "list")

    assert len(receiver.at("/slow")) == delivery.MOST_IN_FLIGHT
    assert [(e["name"], e["waiting"], e["failing"], e["failure"]) for e in listed.json] == [
        ("dead", 12, 12, "cannot connect: Connection refused"),
        ("pager", 2, 1, "it answered 400"),
        ("slow", 12, 0, None),
    ]
    assert (listed.code, shown.code) == (1, 1) and "pager: it answered 400" in shown.out
    log = Path("serve.log").read_text()
    assert "webhook dead: attempt 1" in log and "HIDDEN" not in log and SECRET[6:] not in log


def test_a_message_is_tried_again_then_given_up_and_can_be_retried(db, receiver, cli, monkeypatch):
    monkeypatch.setattr(delivery, "FIRST_WAIT_MS", 1)
    monkeypatch.setattr(delivery, "MOST_ATTEMPTS", 3)
    receiver.answer = lambda request: 503
    with serve(db):
        halt(db, "unlucky")
        eventually(lambda: cli("webhooks", "list", "--json").json[0]["given_up"], 1)
        assert len(receiver.requests) == 3

        receiver.answer = lambda request: 200
        assert cli("webhooks", "retry", "pager", "--json").json["retried"] == 1
        until_delivered(db)

    assert receiver.names() == ["unlucky"] * 4
    assert len({each.id for each in receiver.requests}) == 1
    assert cli("webhooks", "list").code == 0


@pytest.mark.parametrize(
    ("attempts", "retry_after", "seconds"),
    [(1, 0, 2), (4, 0, 16), (1, 30, 30), (1, 10**8, 900), (299, 0, 900)],
)
def test_the_wait_doubles_up_to_a_limit_and_obeys_retry_after(attempts, retry_after, seconds):
    wait_ms = delivery.wait_after_ms(attempts, Failure("", True, retry_after))

    assert seconds * 1_000 <= wait_ms <= seconds * 1_200


@on_sqlite
def test_a_message_whose_event_is_gone_fails_alone(db, receiver, cli):
    subscribe(db)
    halt(db, "damaged")
    execute(db, "UPDATE webhook_outbox SET version = 99")
    halt(db, "whole")

    with serve(db):
        eventually(lambda: (waiting(db), waiting(db, "failure IS NOT NULL")), (1, 1))

    assert receiver.names() == ["whole"]
    assert "could not be read" in cli("webhooks", "list").words


def test_history_imports_copies_and_rebuilds_queue_nothing(db, receiver, cli):
    halt(db, "before")
    halt("elsewhere.db", "copied")
    subscribe(db)

    Path("chat.json").write_text('[{"role": "assistant", "content": "hi"}]')
    assert cli("import", "chat.json").code == 0
    assert cli("copy", "elsewhere.db").code == cli("rebuild").code == 0

    assert (len(rows(db, "SELECT id FROM runs")), waiting(db)) == (3, 0)


@on_sqlite
def test_an_endpoint_gets_only_its_types_even_for_an_erased_run(db, receiver, cli):
    more = 'secret_env = "PAGER_SECRET"\nevents = ["breaker.opened"]'
    add_webhook("breaker", f"{receiver.url}/breaker", more)
    with serve(db):
        pass
    [run_id] = halt(db, "erased")
    assert cli("erase", run_id, "--yes").code == cli("breaker", "open").code == 0

    with serve(db):
        until_delivered(db)

    assert [each.json["type"] for each in receiver.at("/breaker")] == ["breaker.opened"]
    assert {each.json["data"]["run_id"] for each in receiver.at("/pager")} == {run_id, None}


def test_messages_stop_collecting_when_nobody_serves_or_the_webhook_is_removed(db, receiver, cli):
    def state():
        return cli("webhooks", "list", "--json").json[0]["state"]

    subscribe(db)
    halt(db, "kept")
    execute(db, "UPDATE webhook_outbox SET due_ms = due_ms - 61000")
    assert state() == "behind"

    execute(db, f"UPDATE webhook_endpoints SET served_ms = served_ms - {outbox.KEEP_MS}")
    halt(db, "too late")
    assert (waiting(db), state()) == (1, "not_served")

    subscribe(db)
    assert cli("webhooks", "remove", "pager", "--json").json["dropped"] == 1
    halt(db, "unwanted")
    assert waiting(db) == 0


def test_the_least_privilege_role_queues_messages(postgres_db, as_agents, receiver):  # noqa: F811
    with serve(postgres_db):
        halt(as_agents, "by an agent")
        eventually(receiver.names, ["by an agent"])


@on_sqlite
def test_a_commit_with_no_alert_touches_neither_table(db):
    subscribe(db)
    execute(db, "DROP TABLE webhook_outbox", "DROP TABLE webhook_endpoints")

    with opened(db) as book:
        play(book)

    assert [status for (status,) in rows(db, "SELECT status FROM runs")] == ["completed"]


@on_sqlite
def test_names_stay_text_in_slack(db, receiver):
    add_webhook("slack", f"{receiver.url}/slack", 'format = "slack"')
    with serve(db):
        [run_id] = halt(db, "<!channel> <https://x.test|*pay*> &amp;\n@here")
        until_delivered(db)

    [body] = (each.json for each in receiver.at("/slack"))
    texts = [block["text"] for block in body["blocks"]]
    assert body["text"] == "A run was halted: limit_cost"
    assert [each["text"] for each in texts if each["type"] != "plain_text"] == [
        "*A run was halted*",
        f"<https://console.test/runs/{run_id}|Open the console>",
    ]
    assert texts[1]["text"] == (
        f"Run {run_id}: &lt;!channel&gt; &lt;https://x.test|*pay*&gt; &amp;amp;\\n@here"
    )


def test_a_test_message_is_signed_with_each_secret(receiver, haltledger, monkeypatch):
    newer = "whsec_" + "bmV3ZXIh" * 5
    monkeypatch.setenv("PAGER_SECRET", f"{SECRET} {newer}\n")

    assert haltledger("webhooks", "test")[:2] == (0, "pager: delivered\n")

    [request] = receiver.requests
    assert request.verified()["type"] == request.verified(newer)["type"] == "webhook.test"
    with pytest.raises(WebhookVerificationError):
        request.verified("whsec_" + "b3RoZXIh" * 5)


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_a_failure_and_is_not_followed(receiver, haltledger, status):
    receiver.answer, receiver.headers = lambda request: status, {"location": "/elsewhere"}

    result = haltledger("webhooks", "test", "pager")

    assert result.code == 1 and "a redirect is never followed" in result.out
    assert [each.path for each in receiver.requests] == ["/pager"]


def test_an_endpoint_that_never_answers_is_a_failure(receiver, haltledger, monkeypatch):
    monkeypatch.setattr(attempt, "TIMEOUT_SECONDS", 0.05)
    receiver.answer = receiver.hang

    [result] = haltledger("webhooks", "test", "--json").json

    assert result["failure"] == "no answer came within 0.05 s"


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"secret_env": "UNSET_HERE"}, "needs the variable UNSET_HERE"),
        ({"secret_env": "BAD"}, "a secret is whsec_ and then"),
        ({"secret_env": "whsec_HIDDEN"}, "and not its value"),
        ({"secret": "whsec_HIDDEN"}, "did you mean 'secret_env'"),
        ({}, "give secret_env"),
        ({"format": "slack", "url": "127.0.0.1/HIDDEN"}, "begins with https://"),
        ({"format": "slack", "url": None, "url_env": "BAD"}, "cannot use BAD"),
        ({"format": "slack", "url": None}, "give either url"),
        ({"format": "slack", "events": ["halt"]}, "'run.halted'"),
    ],
)
def test_a_mistake_stops_serve_and_shows_no_secret(
    receiver, haltledger, sqlite_db, monkeypatch, settings, said
):
    Ledger(sqlite_db).close()
    monkeypatch.setenv("BAD", "whsec_HIDDEN")
    given = {"url": receiver.url} | settings
    lines = [f"{key} = {json.dumps(value)}" for key, value in given.items() if value]
    Path("haltledger.toml").write_text("\n".join(["[webhooks.pager]", *lines]))

    for command in ("serve", "--port", "0"), ("webhooks", "test"):
        result = haltledger("--db", sqlite_db, *command)

        assert result.code == 2 and said in result.err and "HIDDEN" not in result.err
