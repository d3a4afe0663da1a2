"""Limits that only observe or warn. A call of `spend` costs exactly what it holds."""

import logging
import subprocess
import sys
import threading

import pytest

from ledger import Budget, Halted, Ledger, Limits, Usage
from projections.audit.run import audit_run
from tests.support.history import chained
from tests.support.ledger_reader import events_of, findings, types_of


def spend(run, micros=100_000, model="house"):
    with run.model_call(model, "hi", input_tokens=micros - 10, max_output_tokens=1) as call:
        call.record("ok", Usage(input=micros - 10, output=1))
    return call


def notices(db, kind, *runs):
    return [e for run in runs for e in events_of(db, run.id) if e.type == f"limit.{kind}"]


def test_observed_limits_refuse_nothing_and_each_is_recorded_once(book, db, clock):
    limits = Limits(enforce=False, max_cost="0.25", max_steps=3, max_elapsed_time="10s")
    with book.run("task", limits) as run:
        for _ in range(5):
            with run.step():
                assert spend(run).timeout is None
                with run.tool_call("same") as tool:
                    tool.record("same")
            clock.advance(seconds=3)
    seen = notices(db, "observed", run)
    assert [e.limit for e in seen] == [
        "max_cost",
        "max_steps",
        "loop_threshold",
        "max_elapsed_time",
    ]
    assert (seen[0].settled, seen[0].requested, run.spent.cost_micros) == (
        200_000,
        100_000,
        500_000,
    )
    assert findings(db) == []


def cap_of(run, own=None):
    with run.model_call("house", "hi", max_output_tokens=own) as call:
        call.record("ok", Usage(input=1, output=1))
    return call.max_output_tokens


def test_an_observed_cap_is_not_sent_and_is_not_reported_as_missing(book, db):
    limits = Limits(enforce=False, max_cost="0.01", max_output_tokens_per_call=100)
    with book.run("task", limits) as run, book.run("part", parent=run) as part:
        assert [cap_of(run), cap_of(run, 9_000), cap_of(part)] == [None, 9_000, None]
    assert notices(db, "observed", run, part) == []
    assert findings(db) == []


def test_each_of_a_parent_and_its_sub_run_decides_for_its_own_limits(book, db):
    with book.run("task", Limits(enforce=False, max_cost="0.1")) as run:
        with pytest.raises(Halted, match="max_model_calls"):
            with book.run("part", Limits(max_model_calls=2), parent=run) as part:
                for _ in range(3):
                    spend(part)
    assert [e.scope for e in notices(db, "observed", part)] == [f"ancestor:{run.id}"]

    with book.run("task", Limits(max_cost="0.1", max_output_tokens_per_call=64)) as run:
        with pytest.raises(Halted, match="for ancestor"):
            with book.run("part", Limits(enforce=False), parent=run) as part:
                assert cap_of(part) == 64
                spend(part)
    assert findings(db) == []


def test_a_budget_and_a_run_observe_apart(book, db):
    book.set_budget(Budget("trial", window="1h", max_cost="0.1", max_runs=1, enforce=False))
    book.set_budget(Budget("real", window="1h", max_cost="0.3"))
    with pytest.raises(Halted, match="max_model_calls"):
        with book.run("a", Limits(max_model_calls=2)) as first:
            for _ in range(3):
                spend(first)
    with pytest.raises(Halted, match="budget real"), book.run("b", Limits(enforce=False)) as second:
        spend(second)
        spend(second)
    seen = notices(db, "observed", first, second)
    assert [e.limit for e in seen] == ["max_cost", "max_runs", "max_cost"]
    assert findings(db) == []


def test_a_run_and_its_sub_runs_are_warned_once_for_each_limit(book, db):
    with book.run("task", Limits(max_cost="1", max_model_calls=20, warn_at=0.5)) as run:
        for _ in range(9):
            with book.run("part", parent=run) as part:
                spend(part)
            if notices(db, "approached", part):
                assert run.spent.cost_micros == 500_000
        spend(run)
    assert types_of(db, run.id).count("child.warned") == 1
    assert [(e.limit, e.level) for e in notices(db, "approached", run)] == [("max_model_calls", 10)]
    assert findings(db) == []


def test_a_budget_warns_once_for_each_key_and_crossing(book, db, clock):
    book.set_budget(Budget("plan", window="1h", max_cost="1", max_runs=5, per="user", warn_at=0.6))

    def warnings(user, *costs):
        seen = []
        for micros in costs:
            with book.run("task", user=user) as run:
                spend(run, micros)
            seen.append([e.limit for e in notices(db, "approached", run)])
        return seen

    for user in "ann", "bob", "ann":
        expected = [[], ["max_cost"], ["max_runs"], []]
        assert warnings(user, 500_000, 100_000, 100_000, 100_000) == expected
        clock.advance(minutes=31)
    assert findings(db) == []


@pytest.mark.parametrize("kind", ["limit.observed", "limit.approached"])
@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_the_audit_checks_a_notice_both_ways(book, db, kind):
    with book.run("task", Limits(enforce=False, max_cost="0.25", warn_at=0.5)) as run:
        for _ in range(3):
            spend(run)
    events = events_of(db, run.id)
    place = [e.type for e in events].index(kind)
    before, notice, after = events[:place], events[place], events[place + 1 :]

    def found(*forged):
        return {f.kind for f in audit_run("run", chained(forged)).findings}

    assert found(*events) == set()
    assert found(*before, *after) == {"notice_missed"}
    assert found(*before, notice, notice, *after) == {"notice_not_due"}
    assert found(*before, notice.model_copy(update={"settled": 1}), *after) == {"wrong_numbers"}
    enforced = events[0].limits.model_copy(update={"enforce": True})
    assert "halt_missed" in found(events[0].model_copy(update={"limits": enforced}), *events[1:])


def test_spent_and_remaining(book):
    with book.run("task", Limits(max_cost="1", wrap_up_cost="0.1", max_model_calls=5)) as run:
        spend(run)
        with book.run("part", parent=run) as part:
            spend(part)
        assert run.spent[:4] == (200_000, 199_982, 2, 0)
        assert run.remaining[:4] == (700_000, None, 3, None)
    with book.run("task") as run:
        spend(run, model="nobody-knows")
        assert run.spent.cost_micros is None


def test_on_event_gets_every_event_in_order_however_it_behaves(sqlite_db):
    seen, may_go_on = [], threading.Event()

    def on_event(event):
        may_go_on.wait()
        seen.append(event)
        raise SystemExit

    with Ledger(sqlite_db, on_event=on_event) as book:
        with pytest.raises(Halted), book.run("task", Limits(max_model_calls=1)) as run:
            spend(run)
            spend(run)
        may_go_on.set()
    assert [event.type for event in seen] == types_of(sqlite_db, run.id)
    assert (seen[-2].run_id, seen[-2].limit, seen[-1].version) == (
        run.id,
        "max_model_calls",
        len(seen),
    )


def test_a_stuck_on_event_misses_other_events_before_a_halt(sqlite_db, monkeypatch, caplog):
    monkeypatch.setattr("ledger.background.listener.MAX_WAITING_EVENTS", 2)
    seen, may_go_on = [], threading.Event()
    with Ledger(sqlite_db, on_event=lambda e: may_go_on.wait() and seen.append(e.type)) as book:
        with pytest.raises(Halted), book.run("task", Limits(max_model_calls=3)) as run:
            for _ in range(4):
                spend(run)
        may_go_on.set()
    assert len(seen) <= 4 and seen[-1] == "limit.exceeded"
    assert caplog.text.count("on_event is too slow") == 1


def test_a_halt_is_one_record_in_logging(book, caplog):
    with pytest.raises(Halted), book.run("task", Limits(max_cost="0.01")) as run:
        with pytest.raises(Halted):
            spend(run)
        spend(run)
    [record] = [each for each in caplog.records if each.name == "haltledger.halts"]
    assert (record.levelno, record.run_id, record.reason) == (logging.WARNING, run.id, "limit_cost")


def test_a_halt_prints_nothing_where_logging_is_not_configured():
    code = """
from ledger import Halted, Ledger, Limits
try:
    with Ledger("runs.db", on_event=lambda e: print(e.type)).run("a", Limits(max_steps=1)) as run:
        with run.step(), run.step(): pass
except Halted: pass
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stderr, done.stdout.split()[-2:]) == ("", ["limit.exceeded", "run.finished"])


@pytest.mark.parametrize("fields", [{"warn_at": 80}, {"enforce": None}, {"wrap_up_cost": "-1"}])
def test_a_setting_that_cannot_work_is_refused(fields):
    with pytest.raises(ValueError, match=list(fields)[-1]):
        Limits(**fields)


def test_a_budget_warns_once_in_each_period_of_a_conversation(book, db, clock):
    book.set_budget(Budget("plan", period="day", max_cost="0.2", warn_at=0.5, enforce=False))
    for _ in range(6):
        with book.run("chat", key="17") as run:
            spend(run)
        clock.advance(hours=5)
    assert [e.at.day for e in notices(db, "approached", run)] == [2, 3]
    assert len(notices(db, "observed", run)) == 1
    assert findings(db) == []


def test_the_files_defaults_do_not_halt_a_sub_run_of_a_run_that_observes(db, tmp_path, monkeypatch):
    (config := tmp_path / "limits.toml").write_text(
        '[limits]\nmax_model_calls = 1\n[routes.strict]\nmax_steps = 9\nwhy = "paid"\n'
    )
    monkeypatch.setenv("HALTLEDGER_CONFIG", str(config))
    with Ledger(db) as book, book.run("parent", Limits(enforce=False)) as parent:
        with book.run("child", parent=parent) as child:
            spend(child), spend(child)
        with pytest.raises(Halted, match="max_model_calls"):
            with book.run("strict", parent=parent) as strict:
                spend(strict), spend(strict)
    assert "run" in {notice.scope for notice in notices(db, "observed", child)}
    assert findings(db) == []
