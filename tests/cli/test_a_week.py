"""The guide's support desk through a week, as two processes on PostgreSQL, against a bill."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path

import httpx2
import pytest

from ledger.log.connect import open_store
from ledger.log.streams import read_stream
from tests.cli.commands.test_reopen import chained
from tests.support import raw_sql
from tests.support.eventually import eventually
from tests.support.provider import Response, sse, streamed
from tests.support.relay import relay_to

PROJECT = Path(__file__).parents[2]
pytestmark = pytest.mark.parametrize("db", ["postgres"], indirect=True)


class Model:
    """Writes as much as it may, and bills the tenant that the last message begins with."""

    def __init__(self):
        self.bill = Counter()
        self.is_thinking, self.may_answer = threading.Event(), threading.Event()

    def __call__(self, request):
        messages = request.body["messages"]
        asked = [call["id"] for message in messages for call in message.get("tool_calls", [])]
        if asked != [message["tool_call_id"] for message in messages if message["role"] == "tool"]:
            return Response({"error": {"message": "each call needs one result"}}, 400)
        tenant, text = [m for m in messages if m["role"] == "user"][-1]["content"].split(": ")
        if text == "think":
            self.is_thinking.set()
            self.may_answer.wait(30)
        deltas, finish = [{"content": "Heard "}, {"content": f"{len(messages)}."}], "stop"
        may_call = "tools" in request.body and messages[-1]["role"] == "user"
        if text in ("refund", "garble") and may_call:
            arguments = '{"order": "A1", "cents": 9000}'[: None if text == "refund" else 12]
            function = {"name": "refund", "arguments": arguments}
            call = {"index": 0, "id": f"c{len(messages)}", "type": "function", "function": function}
            deltas, finish = (
                [{"tool_calls": [call]}],
                "tool_calls" if text == "refund" else "length",
            )
        written = request.body["max_completion_tokens"]
        self.bill[tenant] += 10 + 10 * written
        head = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
        choices = [{"delta": delta} for delta in [{"role": "assistant"}, *deltas]]
        choices.append({"delta": {}, "finish_reason": finish})
        chunks = [{**head, "choices": [{"index": 0, **choice}]} for choice in choices]
        usage = {"prompt_tokens": 10, "completion_tokens": written, "total_tokens": 10 + written}
        return streamed(sse(*chunks, {**head, "choices": [], "usage": usage}, "[DONE]"))


@contextmanager
def worker(db, provider):
    settings = {
        "CREDIT": "0.33",
        "HALTLEDGER_DB": db,
        "OPENAI_BASE_URL": provider.url,
        "OPENAI_API_KEY": "fake",
        "PYTHONPATH": os.pathsep.join([str(PROJECT), str(PROJECT / "docs" / "examples")]),
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-m", "tests.support.desk_worker", str(descriptor)]
        process = subprocess.Popen(command, env=os.environ | settings, pass_fds=[descriptor])
    with process, httpx2.Client(base_url=url, timeout=60) as client:
        try:
            yield client
        finally:
            process.terminate()


class Visitors:
    """Sends each request to the other worker."""

    def __init__(self, clients):
        self.clients = cycle(clients)

    def say(self, tenant, user, chat, text="hello"):
        body = {"tenant": tenant, "user": user, "chat": chat, "text": f"{tenant}: {text}"}
        response = next(self.clients).post("/chat", json=body)
        assert response.status_code != 500, Path("desk.log").read_text()
        lines = [json.loads(line) for line in response.text.splitlines()]
        said = "".join(line.pop("text", "") for line in lines)
        return {"status": response.status_code, "text": said, **lines[-1]}

    def until_refused(self, *who):
        answers = []
        while not answers or "error" not in answers[-1]:
            answers.append(self.say(*who))
            assert len(answers) < 20
        return answers

    def staff(self, path, **body):
        method = "POST" if body else "GET"
        response = next(self.clients).request(method, f"/staff/{path}", json=body or None)
        assert response.status_code == 200, response.text + Path("desk.log").read_text()
        return response.json()

    def newest_run(self, tenant):
        return self.staff(f"tenants/{tenant}")["runs"][0]["id"]


def set_time(utc):
    Path("soon").write_text(f"{utc}+00:00")
    Path("soon").replace("now")


def logged(start):
    lines = Path("desk.log").read_text().splitlines()
    return [line for line in lines if line.startswith(f"support_desk {start}")]


def test_a_week_at_the_support_desk(db, sqlite_db, provider, cli, haltledger):
    provider.script = model = Model()
    set_time("2026-10-26 09:00")
    with relay_to(db) as relay, ExitStack() as stack:
        clients = [stack.enter_context(worker(relay.url, provider)) for _ in range(2)]
        desk = Visitors(clients)
        observe(desk, cli)
        run_id = enforce_halt_and_go_on(desk, cli)
        approve_a_refund(desk, model)
        reject_a_refund(desk, cli)
        upgrade_a_tenant(desk, model)
        start_a_new_month(desk, cli)
        with relay.outage():
            assert desk.say("globex", "gil", "g1") == {"status": 200, "text": "Heard 1."}
    assert cli("copy", "local.db").code == 0

    check_the_books(cli, model)
    check_the_evidence(cli, haltledger, db, sqlite_db, model, run_id)
    check_forgeries(haltledger, sqlite_db, run_id)


def observe(desk, cli):
    """Monday. Eleven cents go through a limit of ten."""
    answers = [desk.say("acme", "ann", "a1") for _ in range(11)]
    assert [answer["text"] for answer in answers] == [f"Heard {n}." for n in range(1, 22, 2)]
    (seen,) = cli("stats", "--json").json["observed"]
    assert (seen["limit"], seen["runs"], seen["later_calls"]) == ("max_cost", 1, 4)
    eventually(lambda: len(logged("limit.observed")), 1)


def enforce_halt_and_go_on(desk, cli):
    """Tuesday and Wednesday."""
    set_time("2026-10-27 09:00")
    plan = "--max-cost 0.30 --period month --timezone Europe/Berlin --per tag:tenant --warn-at 0.8"
    assert cli("budget", "set", "plan", *plan.split()).code == 0
    *answers, last = desk.until_refused("acme", "ann", "a2")
    assert [a["left_micros"] for a in answers] == [80_000 - 10_010 * n for n in range(1, 8)]
    assert (last["text"], last["reason"]) == ("Heard 15.", "limit_cost")  # the wrap-up
    again = desk.say("acme", "ann", "a2")
    assert (again["status"], again["text"], again["reason"]) == (422, "", "limit_cost")
    run_id = desk.newest_run("acme")
    eventually(lambda: [run_id in line for line in logged("limit.approached")].count(True), 1)

    set_time("2026-10-28 09:00")
    desk.staff(f"runs/{run_id}/raise", max_cost="0.12", by="olga", note="ticket 41")
    assert desk.say("acme", "ann", "a2")["left_micros"] == 100_000 - 9 * 10_010
    desk.staff(f"runs/{run_id}/raise", max_cost="0.40", by="omar", note="ticket 42")
    assert desk.say("acme", "ann", "a2")["left_micros"] == 380_000 - 10 * 10_010
    return run_id


def approve_a_refund(desk, model):
    """Thursday."""
    set_time("2026-10-29 09:00")
    gil = "globex", "gil", "g1"
    assert "waiting" in desk.say(*gil, "refund") and "waiting" in desk.say(*gil)
    (asked,) = desk.staff("approvals")
    assert asked["arguments"]["value"] == {"order": "A1", "cents": 9000}
    assert logged("refunded") == []
    desk.staff(f"runs/{asked['id']}/approve", digest=asked["digest"], by="olga")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(desk.say, *gil, "think")
        try:
            assert model.is_thinking.wait(30) and desk.say(*gil)["status"] == 409
        finally:
            model.may_answer.set()
    assert (slow.result()["text"], desk.say(*gil)["text"]) == ("Heard 4.", "Heard 6.")
    assert logged("refunded") == ["support_desk refunded 9000 cents of A1"]
    assert desk.staff("approvals") == []


def reject_a_refund(desk, cli):
    """Neither a model that asks again nor a call that is cut short breaks the chat."""
    gus = "globex", "gus", "g2"
    assert "waiting" in desk.say(*gus, "refund")
    assert cli("reject", desk.newest_run("globex"), "--by", "olga", "--go-on").code == 0
    assert desk.say(*gus, "refund")["text"] == "Heard 6."
    assert desk.say(*gus, "garble")["text"] == "Heard 10."
    assert len(logged("refunded")) == 1


def upgrade_a_tenant(desk, model):
    """Friday. The plan has counted since Monday, and stops only the tenant that used it up."""
    set_time("2026-10-30 09:00")
    last = desk.until_refused("acme", "ann", "a2")[-1]
    assert (last["status"], last["reason"]) == (429, "limit_shared_cost")
    assert model.bill["acme"] == 29 * 10_010
    eventually(lambda: sum("budget" in line for line in logged("limit.approached")), 1)
    assert desk.say("globex", "gil", "g1")["status"] == 200
    desk.staff("tenants/acme/upgrade", max_cost="0.32", by="olga", note="paid")
    assert [a["status"] for a in desk.until_refused("acme", "ann", "a2")] == [200, 200, 429]


def start_a_new_month(desk, cli):
    """Saturday night, when November begins in Berlin."""
    set_time("2026-10-31 22:59")
    assert desk.say("acme", "ann", "a2")["status"] == 429
    set_time("2026-10-31 23:00")
    assert desk.say("acme", "ann", "a2")["status"] == 200

    set_time("2026-11-01 09:00")  # Ann has spent 32 x 10,010 of her credit of 330,000
    last_cents = desk.say("acme", "ann", "a3")
    assert (last_cents["text"], last_cents["reason"]) == ("Heard 1.", "limit_cost")
    assert desk.say("acme", "ann", "a4")["reason"] == "limit_cost"


def check_the_books(cli, model):
    groups = cli("cost", "--by", "tag:tenant", "--json").json["groups"]
    assert {group["tag:tenant"]: group["cost_micros"] for group in groups} == model.bill
    assert 325_000 < model.bill["acme"] <= 330_000
    audit = cli("audit", "--json").json
    assert (audit["findings"], audit["confirmed"]) == ([], audit["runs"])
    assert audit["confirmed_halts"] == audit["halts"] > 0


def check_the_evidence(cli, haltledger, db, other_db, model, run_id):
    def listed(db_cli):
        return db_cli("runs", "--json").json, db_cli("budget", "list", "--json").json

    def copied(*arguments):
        return haltledger("--db", other_db, *arguments)

    before = listed(cli)
    assert cli("rebuild").code == 0 and listed(cli) == before
    assert copied("copy", db).code == 0 and listed(copied) == before
    check_the_books(copied, model)
    assert cli("export", "--out", "week.bundle").code == 0
    assert haltledger("verify", "--bundle", "week.bundle").code == 0
    assert cli("report", "--out", "week.html").code == 0
    for text in cli("why", run_id).words, Path("week.html").read_text():
        assert all(word in text for word in ("olga", "ticket 41", "omar", "ticket 42"))
    (lower,) = cli("whatif", run_id, "--set", "max_cost=0.05", "--json").json["runs"]
    assert (lower["verdict"], lower["steps_run"]) == ("halts", 3)
    assert lower["succeeded"] is None  # its halt was lifted, and it has not ended since
    tried = cli("whatif", "--budget", "max_cost=0.2,period=month,per=tag:tenant")
    assert tried.code == 0 and "acme" in tried.out and "globex" not in tried.out


def check_forgeries(haltledger, db, run_id):
    """Each forger makes the hashes right again, so only the rules can tell."""
    store = open_store(db, "read")
    log = list(read_stream(store, run_id))
    store.close()

    raw_sql.execute(db, "DROP TRIGGER events_no_delete")

    def found(records):
        with raw_sql.connect(db) as connection:
            connection.execute("BEGIN")
            connection.execute("DELETE FROM events WHERE originator_id = ?", [run_id])
            connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", chained(records))
            connection.execute("COMMIT")
        findings = haltledger("--db", db, "audit", run_id, "--json").json["findings"]
        return {finding["kind"] for finding in findings}

    def edited(kind, old, new):
        return [r._replace(data=r.data.replace(old, new)) if r.type == kind else r for r in log]

    assert found(log) == set()
    for kind, limit, by in ("run.reopened", b"0.12", b"olga"), ("run.amended", b"0.4", b"omar"):
        assert "halt_missed" in found(edited(kind, b'"' + limit, b'"0.10'))
        assert "no_grant" in found(edited(kind, by, b" "))
        assert found(r for r in log if r.type != kind) & {"inconsistent", "halt_missed"}
    assert "inconsistent" in found([*log, *(r for r in log if r.type == "run.reopened")])
