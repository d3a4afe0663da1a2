import json
import re
import shlex
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path

import pytest

from cli.commands import audit
from cli.console.json_commands import JSON_COMMANDS
from ledger import Ledger
from ledger.context import wall_clock
from ledger.demo.month import write_history
from tests.cli.console.site import serving

REFERENCE = Path(__file__).parents[3] / "docs/reference/console-json.md"
SAME = {
    "runs": "runs",
    "runs?status=halted&status=waiting&tag=demo%3Dhistory&sort=cost&limit=5": (
        "runs --status halted --status waiting --tag demo=history --sort cost --limit 5"
    ),
    "runs?name=--help": "runs --name=--help",
    "show/{loop}": "show {loop}",
    "show/{loop}?call=2&refused=false": "show {loop} --call 2",
    "show/{costly}?refused=true": "show {costly} --refused",
    "why/{costly}": "why {costly}",
    "events/{loop}": "events {loop}",
    "diff/{loop}/{costly}": "diff {loop} {costly}",
    "search?text=no+RESULTS&name=catalogue-search": "search 'no RESULTS' --name catalogue-search",
    "search?text=--csv&reason=loop_detected": "search --reason loop_detected -- --csv",
    "top": "top",
    "cost?by=hour,model&timezone=Asia/Kolkata": "cost --by hour,model --timezone Asia/Kolkata",
    "stats?user=analyst-1": "stats --user analyst-1",
    "tools?tool=refund": "tools --tool refund",
    "tools/{loop}": "tools {loop}",
    "compare?a=name:support-chat&b=name:invoice-sync": (
        "compare name:support-chat name:invoice-sync"
    ),
    "limits?route=support-chat": "limits support-chat",
    "prices?name=gpt-4o&name=nothing": "prices gpt-4o nothing",
    "whatif?set=max_steps%3D2&run={loop}&run={costly}": "whatif {loop} {costly} --set max_steps=2",
    "whatif?budget=max_cost%3D0.03,period%3Dday&name=catalogue-search": (
        "whatif --budget max_cost=0.03,period=day --name catalogue-search"
    ),
    "advise?name=invoice-sync&cost-multiple=4": "advise --name invoice-sync --cost-multiple 4",
    "budgets": "budget list",
    "breaker": "breaker status",
    "approvals": "approvals",
    "approvals/last": "approvals last",
    "audit?status=halted": "audit --status halted",
    "holds?matter=dispute": "hold --list --matter dispute",
}


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    db = str(tmp_path_factory.mktemp("month") / "month.db")
    write_history(db, datetime.now(UTC), runs_a_day=0)
    with Ledger(db) as book:
        loop, costly = (book.runs(reason=r)[0]["id"] for r in ("loop_detected", "limit_cost"))
    with serving(db, wall_clock) as site:
        site.db, site.runs = db, {"loop": loop, "costly": costly}
        yield site


def timeless(text):
    """`top` tells the time, and how long each run has been idle."""
    return re.sub(r'^  "at": ".*"|"idle_ms": \d+', "", text, flags=re.MULTILINE)


def test_each_address_gives_what_its_command_prints(month, haltledger):
    held = haltledger("--db", month.db, "hold", month.runs["loop"], "--note", "dispute")
    assert held.code == 0
    with month.client() as client:
        for address, line in SAME.items():
            path = f"/api/{address}".format(**month.runs)
            client.get(path)  # that it was read is itself recorded
            words = shlex.split(line.format(**month.runs))
            words.insert(words.index("--") if "--" in words else len(words), "--json")
            printed = haltledger("--db", month.db, *words)
            answer = client.get(path)
            if timeless(answer.text) != timeless(printed.out):  # a run has just left a window
                printed = haltledger("--db", month.db, *words)

            assert answer.status_code == 200, (address, answer.text)
            assert printed.out and timeless(answer.text) == timeless(printed.out), address
            assert answer.headers["Haltledger-Exit-Code"] == str(printed.code)
            warnings = json.loads(answer.headers.get("Haltledger-Warnings", "[]"))
            assert [f"haltledger: {each}" for each in warnings] == printed.err.splitlines()


def test_each_address_is_compared_and_documented():
    compared = {re.sub(r"{\w+}|last", "RUN", address.partition("?")[0]) for address in SAME}
    paths = [served.path for served in JSON_COMMANDS]

    assert compared == {re.sub(r"{\w+}", "RUN", path.removeprefix("/api/")) for path in paths}
    documented = re.findall(r"^\| `(/api/\S+)`", REFERENCE.read_text(), re.MULTILINE)
    assert documented == [re.sub(r"{(\w+)}", lambda name: name[1].upper(), p) for p in paths]


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("runs?staus=halted", 400, "'status'"),
        ("runs?status=halt", 400, "'halted'"),
        ("runs?user=", 400, "user is empty"),
        ("runs?limit=1&limit=2", 400, "more than once"),
        ("runs?timezone=Mars", 400, "no time zone"),
        ("runs?csv=true", 400, "no parameter 'csv'"),
        ("show/last?html=page.html", 400, "no parameter 'html'"),
        ("show/last?refused=yes", 400, "true or false"),
        ("events/last?follow=true", 400, "no parameter 'follow'"),
        ("prices?update=true", 400, "no parameter 'update'"),
        ("holds?release=true", 400, "no parameter 'release'"),
        ("search", 400, "text is missing"),
        ("whatif", 400, "give a limit to try"),
        ("why/zzz", 404, "no run 'zzz'"),
        ("why/--help", 404, "no run '--help'"),
        ("audit?run=zzz", 404, "no run 'zzz'"),
        ("events/admin:limits", 404, "no run"),
    ],
)
def test_a_mistake_is_named(month, address, status, words):
    with month.client() as client:
        answer = client.get(f"/api/{address}")

    assert answer.status_code == status and words in answer.json()["error"]


def test_a_viewer_gets_the_same_figures_and_no_content(month):
    with month.client("viewer") as viewer, month.client() as operator:
        for address in SAME:
            path = f"/api/{address}".format(**month.runs)
            answer = viewer.get(path)

            assert not re.search("No results|dark green|cents|source 1", answer.text), address
            if address.startswith(("search", "diff", "approvals")):
                assert answer.status_code == 403
            elif address.startswith(("show", "why", "tools/")):
                assert answer.status_code == 200, (address, answer.text)
            else:
                assert timeless(answer.text) == timeless(operator.get(path).text), address
        assert '"withheld"' in viewer.get("/api/show/{loop}".format(**month.runs)).text
    with month.client("approver") as approver:
        assert "cents" in approver.get("/api/approvals").text


def test_reading_content_is_recorded_and_reading_figures_is_not(month, haltledger):
    with month.client(name="reader") as client:
        for address in "runs", "cost", "events/{loop}", "audit?run={loop}", "show/{loop}":
            client.get(f"/api/{address}".format(**month.runs))

    lines = haltledger("--db", month.db, "events", "access:reads").out.splitlines()
    reads = [read for read in map(json.loads, lines) if read["by"] == "reader"]
    assert [(read["page"], read["run_ids"]) for read in reads] == [
        ("/api/show/{run}", [month.runs["loop"]])
    ]


def test_it_reads_the_consoles_own_ledger(site, cli):
    cli("demo")
    with site.client() as client:
        for name in "runs", "cost", "audit":
            assert client.get(f"/api/{name}").text == cli(name, "--json").out


def test_a_finding_shows_in_the_exit_code(sqlite_db, haltledger):
    haltledger("--db", sqlite_db, "demo")
    with closing(sqlite3.connect(sqlite_db)) as connection, connection:
        connection.execute("DELETE FROM run_rows WHERE name = 'refund'")

    with serving(sqlite_db, wall_clock) as site, site.client("viewer") as client:
        answer = client.get("/api/audit")

    assert answer.headers["Haltledger-Exit-Code"] == "1" and answer.json()["findings"]


def test_long_questions_hold_up_neither_pages_nor_short_ones(month, monkeypatch):
    begun, may_end, real = threading.Semaphore(0), threading.Event(), audit.audit_ledger

    def slow(*arguments, for_workers):
        begun.release()
        may_end.wait(60)
        return real(*arguments)

    monkeypatch.setattr(audit, "audit_ledger", slow)
    with month.client() as client, ThreadPoolExecutor(8) as pool:
        audits = [pool.submit(client.get, "/api/audit?run=last") for _ in range(8)]
        try:
            assert begun.acquire(timeout=30) and begun.acquire(timeout=30)
            for path in "/api/runs", "/runs":
                assert client.get(path, timeout=30).status_code == 200
            assert not any(each.done() for each in audits)
        finally:
            may_end.set()
        assert {each.result().status_code for each in audits} == {200}


def test_long_work_stops_when_its_client_has_left(month, monkeypatch):
    begun, stopped, given_up = (threading.Event() for _ in range(3))

    def endless(store, runs, selection, progress, for_workers):
        try:
            with progress(lambda: None) as advance:
                begun.set()
                while not given_up.wait(0.01):
                    advance(1)
        finally:
            stopped.set()

    monkeypatch.setattr(audit, "audit_ledger", endless)
    with closing(HTTPConnection(month.url.removeprefix("http://"))) as client:
        client.request("GET", "/api/audit", headers={"Authorization": f"Bearer {month.token()}"})
        assert begun.wait(30) and not stopped.is_set()

    has_stopped = stopped.wait(30)
    given_up.set()
    assert has_stopped
