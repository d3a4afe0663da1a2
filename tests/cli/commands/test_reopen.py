import asyncio
import csv
from datetime import UTC, datetime, timedelta

import pytest

from ledger import Budget, Call, Complete, Driver, Halted, LedgerError, Limits, Usage
from ledger.log.connect import open_store
from ledger.log.streams import read_stream
from projections.audit.run import audit_run
from projections.chain import Head, Record, link_hash

TIGHT, ROOMY = Limits(max_cost="0.001"), Limits(max_cost="0.002")


def spend(run):
    """A tenth of a cent."""
    with run.model_call("house", "hi", max_output_tokens=10, input_tokens=900) as call:
        call.record("ok", Usage(input=900, output=10))


def until_halted(run, work=spend):
    with pytest.raises(Halted) as caught, run:
        for _ in range(10):
            work(run)
    return caught.value


def test_a_reopened_run_keeps_its_spend_and_every_halt_is_shown(book, cli, clock, tmp_path):
    book.set_budget(Budget("all", max_cost="1", max_runs=1, window="1d"))
    halt = until_halted(old := book.run("job", TIGHT))
    with pytest.raises(Halted, match="limit_cost"), book.resume(old.id):
        pass
    said = cli("reopen", old.id, "--set", "max_cost=0.002", "--by", "ops", "--note", "ticket 41")
    assert f'book.resume("{old.id}")' in said.out
    (row,) = cli("runs", "--json").json
    assert (row["status"], row["reason"], row["reopenings"]) == ("idle", None, 1)
    assert "Halted for limit_cost" in cli("why", old.id).words
    why = cli("why", old.id, "--json").json
    (near,) = (
        near for near in why["nearness"] if (near["limit"], near["scope"]) == ("max_cost", "run")
    )
    assert (why["halt"], near["peak"], near["value"]) == (None, 1_000, 2_000)
    assert cli("erase", old.id, "--yes", "--json").json["erased"] == []
    assert cli("audit").code == 0

    def go_on(run):
        with pytest.raises(Halted) as again:
            spend(old)
        assert again.value is halt
        with pytest.raises(LedgerError, match="is running"), book.resume(old.id):
            pass
        spend(run)

    until_halted(book.resume(old.id), go_on)
    why = cli("why", old.id, "--json").json
    assert (why["cost_micros"], why["halt"]["replayed"]["value"]) == (2_000, 2_000)
    assert why["amendments"][0]["lifted"]["halt"]["value"] == 1_000
    assert cli("stats", "--json").json["lifted_halts"] == {"limit_cost": 1}
    assert "limit_cost" in cli("stats").out and "reopened" in cli("runs").out
    audit = cli("audit", "--json")
    assert (audit.code, audit.json["halts"], audit.json["confirmed_halts"]) == (0, 2, 2)
    report = cli("report", "--json").json
    assert [(row["halts"], row["reviewed"]) for row in report["halts"]] == [(2, 1)]
    assert cli("report", "--out", "report.html").code == 0
    assert "icket 41" in (tmp_path / "report.html").read_text()
    assert cli("show", old.id, "--html", "run.html").code == 0
    assert "Reopened by ops" in cli("show", old.id).words
    (tried,) = cli("whatif", "--set", "max_cost=0.001", "--json").json["runs"]
    assert (tried["verdict"], tried["cost_saved_micros"]) == ("halts", 1_000)
    assert cli("rebuild").code == 0 and cli("runs", "--json").json[0]["status"] == "halted"
    assert cli("erase", old.id, "--yes").code == 0 and cli("audit").code == 0
    assert "it was erased" in cli("reopen", old.id).err


def test_streaks_start_again_and_only_elapsed_time_counts_the_wait(book, cli, clock):
    def repeat(run):
        with run.step(), run.tool_call("search", "a") as call:
            call.record("nothing")

    run_id = until_halted(book.run("job"), repeat).run_id
    clock.advance(days=3)
    book.reopen(run_id, by="ops")

    async def go_on():
        async with book.resume(run_id) as run:
            await asyncio.to_thread(repeat, run)
            await asyncio.to_thread(repeat, run)

    asyncio.run(go_on())
    (row,) = cli("runs", "--json").json
    assert (row["status"], row["tool_calls"], row["active_ms"]) == ("completed", 5, 0)
    assert row["elapsed_ms"] == 3 * 86_400_000
    since = (clock() - timedelta(hours=1)).isoformat()
    assert cli("report", "--since", since, "--json").json["amendments"]["count"] == 1
    assert cli("report", "--until", since, "--json").json["amendments"]["count"] == 0
    assert cli("audit").code == 0


def test_a_keyed_run_is_entered_as_usual(book, cli):
    run_id = until_halted(book.run("chat", TIGHT, key="c")).run_id
    book.reopen(run_id, ROOMY, by="ops")
    with pytest.raises(LedgerError, match="key="), book.resume(run_id):
        pass
    with book.run("chat", TIGHT, key="c") as run:
        spend(run)
    assert until_halted(book.run("chat", TIGHT, key="c")).run_id == run.id == run_id
    assert (cli("runs", "--json").json[0]["cost_micros"], cli("audit").code) == (2_000, 0)


@pytest.mark.parametrize("limit", ["max_tool_calls", "max_steps"])
def test_a_driven_run_goes_on_where_it_stopped(book, cli, limit):
    ran = []

    def note(number: int):
        ran.append(number)

    def agent(turn):
        return Call("note", {"number": len(ran)}) if len(ran) < 3 else Complete("done")

    driver = Driver(book, agent, [note])
    halted = driver.run("job", "count", Limits(**{limit: 1}))
    book.reopen(halted.run_id, Limits(**{limit: 9}), by="ops")
    with pytest.raises(LedgerError, match=r"driver\.resume"), book.resume(halted.run_id):
        pass
    assert (halted.status, driver.resume(halted.run_id).result, ran) == (
        "halted",
        "done",
        [0, 1, 2],
    )
    assert (cli("runs", "--json").json[0]["steps"], cli("audit").code) == (4, 0)


def test_a_sub_run_is_reopened_after_its_ancestor(book, cli):
    with pytest.raises(Halted), book.run("job", TIGHT) as run:
        with book.run("part", parent=run) as part:
            spend(part)
            spend(part)
    with pytest.raises(LedgerError, match="reopen that first"):
        book.reopen(part.id, by="ops")
    book.reopen(run.id, ROOMY, by="ops")
    book.reopen(part.id, by="ops")
    with book.resume(run.id):
        assert "$0.002" in until_halted(book.resume(part.id)).detail
    assert cli("show", run.id, "--json").json["descendants"]["cost_micros"] == 2_000
    assert cli("audit").code == 0


def test_only_a_halt_of_a_run_that_began_can_be_lifted(book):
    book.set_budget(Budget("one", max_runs=1, window="1d"))
    with book.run("job") as run, pytest.raises(LedgerError, match="running, not halted"):
        book.reopen(run.id, by="ops")
    with pytest.raises(LedgerError, match="completed, not halted"):
        book.reopen(run.id, by="ops")
    with pytest.raises(LedgerError, match="refused at its start"):
        book.reopen(until_halted(book.run("job")).run_id, by="ops")


def chained(records):
    head = Head()
    for version, record in enumerate(records, start=1):
        row = record.stream, version, record.type, record.data
        yield (new := Record(*row, link_hash(head.hash, *row)))
        head = new.head


@pytest.fixture
def log(book, db):
    run_id = until_halted(book.run("job", TIGHT)).run_id
    book.reopen(run_id, ROOMY, by="ops")
    with book.resume(run_id) as run:
        spend(run)
        book.amend(run_id, Limits(max_cost="0.003"), by="ops")
        spend(run)
    store = open_store(db, "read")
    records = list(read_stream(store, run_id))
    store.close()
    assert audit_run(run_id, records).findings == []
    return records


@pytest.mark.parametrize("db", ["forged.db"])
def test_forgeries_are_findings(log):
    def found(records):
        return {finding.kind for finding in audit_run(log[0].stream, records).findings}

    def edited(kind, old, new):
        return [r._replace(data=r.data.replace(old, new)) if r.type == kind else r for r in log]

    for kind, limit in ("run.reopened", b"0.002"), ("run.amended", b"0.003"):
        assert "broken_chain" in found(edited(kind, b'"ops"', b'"ann"'))
        assert found(chained(edited(kind, b'"ops"', b'" "'))) == {"no_grant"}
        assert found(chained(edited(kind, limit, b"0.001"))) == {"halt_missed"}
    for kind in "run.reopened", "run.resumed", "run.amended":
        assert found(chained(r for r in log if r.type != kind))
    (reopening,) = (r for r in log if r.type == "run.reopened")
    for place in 1, len(log):
        assert "inconsistent" in found(chained([*log[:place], reopening, *log[place:]]))
    assert "inconsistent" in found(chained(edited("run.started", b'"rules":2', b'"rules":1')))


@pytest.mark.parametrize("db", ["forged.db"])
def test_a_reopening_forged_after_an_erasure_is_a_finding(book, db, cli, log):
    run_id = until_halted(book.run("job", TIGHT)).run_id
    assert cli("erase", run_id, "--yes").code == 0
    store = open_store(db, "write")
    (reopening,) = (r._replace(stream=run_id) for r in log if r.type == "run.reopened")
    store.append([list(chained([*read_stream(store, run_id), reopening]))[-1]], [])
    store.close()
    cli("rebuild")
    (finding,) = cli("audit", "--json").json["findings"]
    assert (finding["kind"], finding["recorded"]) == ("inconsistent", "run.reopened")


def test_a_run_that_a_budget_halted_goes_on_under_the_raised_budget(book, cli):
    book.set_budget(Budget("all", max_cost="0.001", window="1d"))
    run_id = until_halted(book.run("job")).run_id
    book.set_budget(Budget("all", max_cost="0.003", window="1d"))
    book.reopen(run_id, by="ops")
    assert until_halted(book.resume(run_id)).reason == "limit_shared_cost"
    assert (cli("runs", "--json").json[0]["cost_micros"], cli("audit").code) == (3_000, 0)


def test_a_sealed_run_can_be_reopened_and_then_exported(book, cli):
    run_id = until_halted(book.run("job", TIGHT)).run_id
    assert cli("keygen", "ops").code == 0
    assert cli("seal", "--key", "ops", "--out", "sealed.json").code == 0
    book.reopen(run_id, ROOMY, by="ops")
    with book.resume(run_id) as run:
        spend(run)
    assert cli("verify", "--checkpoint", "sealed.json", "--key", "ops.pub").code == 0
    assert cli("seal", "--key", "ops", "--out", "later.json").code == 0
    assert cli("export", "--checkpoint", "later.json", "--out", "run.jsonl").code == 0
    assert cli("verify", "--bundle", "run.jsonl", "--key", "ops.pub").code == 0


def test_the_policy_is_asked_again_after_its_abort_is_lifted(book, cli):
    def note():
        return "noted"

    def agent(turn):
        return Complete("done") if turn.steps else Call("note")

    run_id = Driver(book, agent, [note], policy=lambda p: p.abort("no")).run("job", "x").run_id
    book.reopen(run_id, by="ops")
    assert Driver(book, agent, [note]).resume(run_id).result == "done"
    assert "Halted for policy_abort" in cli("why", run_id).words
    assert cli("audit").code == 0


def test_a_reopened_run_is_not_finished_for_the_age_of_its_halt(book, cli, clock):
    clock.now = datetime.now(UTC) - timedelta(days=60)
    run_id = until_halted(book.run("chat", TIGHT, key="c")).run_id
    assert cli("reopen", run_id).code == 0
    assert cli("finish", "--idle-for", "30d", "--json").json == []


def test_a_review_before_a_reopening_is_no_review_of_the_next_halt(book, cli, clock):
    def halt():
        with pytest.raises(Halted) as caught:
            with book.run("chat", Limits(max_tool_calls="nothing"), key="c") as run:
                with run.tool_call("search"):
                    pass
        return caught.value.run_id

    def is_reviewed():
        [row] = csv.DictReader(cli("report", "--csv").out.splitlines())
        return row["reviewed"], cli("report", "--json").json["unreviewed_halts"]["count"]

    run_id = halt()
    assert cli("review", run_id).code == 0
    assert is_reviewed() == ("true", 0)
    clock.now = datetime.now(UTC) + timedelta(hours=1)  # the command dated the review
    book.reopen(run_id, by="ops")
    halt()
    assert is_reviewed() == ("false", 1)
