"""Forge what runs share, hash every chain again, and expect the audit to say where."""

import json
from collections import defaultdict

import pytest

from ledger import Breaker, Budget, Ledger, Limits
from projections.chain import Head, Record, link_hash
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import job
from tests.support import raw_sql
from tests.support.ledger_reader import findings, rows

BUDGET, BREAKER, DEFINITIONS = "budget:all:1:", "breaker:2", "admin:limits"


class Log:
    """Every stream as a list of JSON events. Runs are named in the order that they began."""

    def __init__(self, db, *names):
        self.db, self.streams = db, defaultdict(list)
        assert findings(db) == []
        for stream, _, kind, data, _ in rows(db, "SELECT * FROM events ORDER BY 1, 2"):
            self.streams[stream].append({"type": kind, **json.loads(data)})
        self.ids = dict(zip(names, (s for s in self.streams if ":" not in s), strict=True))

    def __getitem__(self, name):
        return self.streams[self.ids.get(name, name)]

    def audit(self):
        raw_sql.execute(self.db, "DROP TRIGGER events_no_delete", "DELETE FROM events")
        with raw_sql.connect(self.db) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            for stream, events in self.streams.items():
                head = Head()
                for event in events:
                    data = json.dumps({k: v for k, v in event.items() if k != "type"}).encode()
                    row = (stream, head.version + 1, event["type"], data)
                    record = Record(*row, link_hash(head.hash, *row))
                    connection.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?)", record)
                    head = record.head
        names = {run_id: name for name, run_id in self.ids.items()}
        return {(names.get(f.run_id, f.run_id), f.version, f.kind) for f in findings(self.db)}


@pytest.fixture
def log(sqlite_db, clock):
    """Two runs spend $0.80 of $1, a third is refused $0.40, and a fourth trips the breaker."""
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as book:
        book.set_budget(Budget("all", max_cost="1", window="1h"))
        book.set_breaker(Breaker(max_average_steps=1, min_runs=1))
        halts = [job(book, 40), job(book, 40), job(book, 40), job(book, steps=2), job(book)]
    assert [bool(halt) for halt in halts] == [False, False, True, False, True]
    return Log(sqlite_db, "first", "second", "refused", "tripper", "shut out")


def test_hashing_again_is_no_finding_by_itself(log):
    assert log.audit() == set()


@pytest.mark.parametrize(
    ("limit", "finding"),
    [("1.20", ("refused", 3, "halt_not_due")), ("0.79", ("second", 3, "halt_missed"))],
)
def test_each_refusal_and_admission_is_derived_again(log, limit, finding):
    log[DEFINITIONS][0]["budget"]["max_cost"] = limit
    for name in log.ids:
        log[name][0]["budgets"][BUDGET]["max_cost"] = limit

    assert finding in log.audit()


def test_a_wrong_tally_is_found(log):
    log[BUDGET][1]["total"]["micros"] = 1
    assert {(BUDGET, 2, "wrong_echo"), ("first", 4, "wrong_echo")} <= log.audit()


def test_a_checkpoint_that_loses_a_hold_is_found(log):
    log[BUDGET][0]["checkpoint"]["holds"] = {}
    assert (BUDGET, 1, "wrong_echo") in log.audit()


def test_a_missing_echo_is_found(log):
    del log[BUDGET][-1]
    assert ("second", 4, "inconsistent") in log.audit()


@pytest.mark.parametrize(("run", "version"), [("second", 4), ("refused", 3), ("refused", 2)])
def test_a_planted_echo_is_found_whichever_event_it_names(log, run, version):
    source = {"run_id": log.ids[run], "run_version": version}
    log[BUDGET].append(log[BUDGET][-1] | source | {"micros": 0})
    assert log.audit() == {(BUDGET, 5, "wrong_echo")}


def test_a_dropped_binding_is_found(log):
    del log["tripper"][0]["budgets"]
    assert log.audit() == {("tripper", 1, "wrong_binding")}


def test_a_missed_trip_is_found(log):
    assert log[BREAKER].pop()["type"] == "breaker.opened"
    assert ("tripper", 4, "inconsistent") in log.audit()


def test_a_false_trip_is_found(log):
    log[DEFINITIONS][1]["breaker"]["max_average_steps"] = "2"
    for name in log.ids:
        log[name][0]["breaker"]["max_average_steps"] = "2"

    assert log.audit() == {(BREAKER, len(log[BREAKER]), "wrong_echo")}


def test_a_run_that_began_behind_an_open_breaker_is_found(log):
    log["shut out"][1:] = [log["first"][-1]]
    assert log.audit() == {("shut out", 2, "halt_missed")}


@pytest.mark.parametrize("version", [-1, 99, 10**30])
def test_a_version_that_no_stream_has_is_a_finding(log, version):
    log["refused"][2]["saw"][BUDGET] = version
    assert ("refused", 3, "inconsistent") in log.audit()


@pytest.fixture
def family(sqlite_db, clock):
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as book:
        with book.run("parent", Limits(max_cost="1")) as parent:
            job(book, 40, parent=parent)
    return Log(sqlite_db, "parent", "child")


def test_a_childs_call_that_its_parent_could_not_afford_is_found(family):
    family["parent"][0]["limits"]["max_cost"] = "0.39"
    assert family.audit() == {("child", 3, "halt_missed")}


def test_a_charge_that_shrank_on_its_way_to_the_parent_is_found(family):
    family["parent"][3]["charge"]["cost_micros"] = 1
    assert family.audit() == {("child", 4, "wrong_echo")}


def test_an_echo_planted_in_a_parent_is_found(family):
    del family["child"][2:]
    family["parent"][2:] = [family["parent"][4] | {"run_version": 2}]
    assert family.audit() == {("parent", 3, "wrong_echo")}
