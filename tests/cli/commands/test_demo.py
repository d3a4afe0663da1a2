import shlex
from functools import partial
from pathlib import Path

from cli.commands import demo
from ledger import Ledger, Limits


def test_the_demo_can_run_twice(cli):
    assert "scripted" in cli("demo").out

    again = cli("demo", "--json")
    assert (again.code, again.json["confirmed"]) == (0, 4)
    reasons = [run["reason"] for run in again.json["runs"]]
    assert reasons == [None, "loop_detected", "limit_cost", "repeated_tool_failures"]
    assert cli("audit", "--json").json["confirmed"] == 8


def test_what_the_demo_suggests_can_be_typed(haltledger):
    lines = haltledger("--db", "my runs.db", "demo").out.splitlines()

    suggested = [shlex.split(line)[1:] for line in lines if line.startswith("  haltledger ")]
    assert [haltledger(*words).code for words in suggested] == [0] * 5
    assert max(map(len, lines)) <= 80


def test_the_demo_never_suggests_a_password(haltledger, postgres_db):
    result = haltledger("--db", f"{postgres_db}&sslpassword=hunter2", "demo")

    assert "--db YOUR_URL runs" in result.out and "hunter2" not in result.out


def test_the_month_has_every_kind_of_incident_and_audits_clean(haltledger, monkeypatch):
    monkeypatch.setattr(demo, "write_history", partial(demo.write_history, runs_a_day=0))
    cli = partial(haltledger, "--db", "month.db")

    made = cli("demo", "--history", "--json")

    assert (made.code, made.json["findings"], made.err) == (0, [], "")
    runs = cli("runs", "--limit", "0", "--json").json
    assert runs == cli("runs", "--limit", "0", "--tag", "demo=history", "--json").json
    assert {run["reason"] for run in runs} == {
        *(None, "loop_detected", "limit_cost", "limit_steps", "limit_active_time"),
        *("repeated_tool_failures", "limit_shared_cost", "breaker_open"),
    }
    events = "".join(cli("events", run["id"]).out for run in runs if not run["parent_id"])
    for kind in "run.amended", "run.reopened", "approval.decided", "limit.approached":
        assert f'"type": "{kind}"' in events
    assert len(cli("review", "--reason", "loop_detected", "--json").json) == 1  # of two

    waiting = cli("approvals", "--json").json
    assert [request["expired"] for request in waiting] == [False] * 3
    assert cli("approve", waiting[0]["id"], "--by", "support-lead").code == 0

    with Ledger("month.db") as book, book.run("real", Limits(), tags={"tenant": "a"}) as run:
        with run.model_call("a model with no price, which a budget would refuse", {}):
            pass
    assert cli("audit").code == 0


def test_made_up_history_stays_out_of_other_ledgers(cli, haltledger, monkeypatch):
    cli("budget", "set", "real", "--window", "1h", "--max-runs", "5")
    refused = cli("demo", "--history")
    assert refused.code == 2 and "is not empty" in refused.err
    assert cli("runs", "--json").json == []
    assert [budget["name"] for budget in cli("budget", "list", "--json").json] == ["real"]

    monkeypatch.setenv("HALTLEDGER_DB", "usual.db")
    unnamed = haltledger("demo", "--history")
    assert unnamed.code == 2 and "--db month.db" in unnamed.err
    assert not Path("usual.db").exists()
