import json
import sqlite3
from contextlib import closing, suppress

import pytest

from ledger import Halted, Ledger, Limits, Price, Usage
from projections.audit.findings import NewerFormat
from projections.audit.run import audit_run
from projections.chain import Head, Record, link_hash
from tests.support.ledger_reader import findings, rows

HALT = 15  # the version of limit.exceeded, after two whole steps and the start of a third


@pytest.fixture
def log(sqlite_db, clock):
    with Ledger(sqlite_db, prices={"house": Price(input=1, output=10)}, clock=clock) as book:
        with suppress(Halted), book.run("spender", Limits(max_cost="0.0005")) as run:
            for turn in range(3):
                with run.step():
                    with run.model_call("house", {}, max_output_tokens=10, input_tokens=100) as c:
                        c.record("reply", Usage(input=100, output=10))
                    with run.tool_call("search", turn):
                        pass
    assert findings(sqlite_db) == []
    return [Record(*row) for row in rows(sqlite_db, "SELECT * FROM events ORDER BY 2")]


def rehashed(records):
    head, chain = Head(), []
    for version, record in enumerate(records, start=1):
        row = (record.stream, version, record.type, record.data)
        chain.append(Record(*row, link_hash(head.hash, *row)))
        head = chain[-1].head
    return chain


def changed(log, at, **columns):
    return [record._replace(**columns) if record.version == at else record for record in log]


def edited(log, version, old, new):
    assert old in log[version - 1].data
    return changed(log, version, data=log[version - 1].data.replace(old, new))


def audit(records):
    found = [finding[1:] for finding in audit_run("run", records).findings]
    json.dumps(found)  # whatever the rows held, a finding can be printed
    return found


@pytest.mark.parametrize(
    ("edit", "then"),
    [
        ((1, b'"0.0005"', b'"0.0006"'), (HALT, "halt_not_due")),
        ((1, b'"0.0005"', b'"0.000399"'), (9, "halt_missed")),
        ((1, b'"max_steps":50', b'"max_steps":1'), (8, "halt_missed")),
        ((1, b'"max_tool_calls":null', b'"max_tool_calls":1'), (11, "halt_missed")),
        ((HALT, b"limit_cost", b"limit_tokens"), (HALT, "wrong_reason")),
        ((HALT + 1, b"limit_cost", b"limit_tokens"), (HALT + 1, "wrong_reason")),
        (
            (HALT, b'"settled":400', b'"settled":401'),
            (HALT, "wrong_numbers", {"settled": 401}, {"settled": 400}),
        ),
        ((3, b'"cost_micros":200', b'"cost_micros":1'), (3, "wrong_charge")),
        (
            (4, b'"cost_micros":200', b'"cost_micros":1'),
            (4, "wrong_charge", {"cost_micros": 1}, {"cost_micros": 200}),
        ),
        ((4, b'"call":1', b'"call":7'), (4, "inconsistent")),
        ((4, b"{", b"\xff"), (4, "inconsistent")),
    ],
)
def test_a_forgery_with_a_valid_chain_is_found(log, edit, then):
    found = audit(rehashed(edited(log, *edit)))
    assert found[0][: len(then)] == then
    assert "broken_chain" not in [finding[1] for finding in found]


def test_a_halted_run_needs_both_its_halt_and_its_end(log):
    assert audit(rehashed(log[:-2] + log[-1:]))[0][:2] == (HALT, "halt_not_due")
    assert audit(log[:-1])[0][:2] == (HALT + 1, "missing_event")


def test_any_one_event_edited_swapped_or_removed_is_found_where_it_was(log):
    for place, record in enumerate(log):
        version, before, after = place + 1, log[:place], log[place + 1 :]
        for change in [
            {"data": record.data + b" "},
            {"data": b"[" * 100_000},
            {"type": "run.unheard_of"},
            {"type": b"\xff"},
            {"hash": b"\xff"},
            {"stream": "another"},
        ]:
            assert audit(changed(log, version, **change))[0][:2] == (version, "broken_chain")
        if after:
            assert audit(before + after)[0][:2] == (version + 1, "missing_event")
            swapped = [after[0]._replace(version=version), record._replace(version=version + 1)]
            assert audit(before + swapped + after[1:])[0][:2] == (version, "broken_chain")


def test_an_unknown_event_is_an_error_only_in_a_whole_chain(log):
    later = rehashed(changed(log, 4, type="model.dreamt"))
    with pytest.raises(NewerFormat, match="event 4"):
        audit(later)
    assert (5, "broken_chain") in [finding[:2] for finding in audit(later[:4] + log[4:])]


@pytest.mark.parametrize(
    "change", ["state = 7", "topic = x'ff'", "hash = x'ff'", "originator_version = 'four'"]
)
def test_a_row_edited_in_the_file_gives_a_finding(log, sqlite_db, change):
    with closing(sqlite3.connect(sqlite_db, isolation_level=None)) as file:
        file.execute("DROP TRIGGER events_no_update")
        file.execute(f"UPDATE events SET {change} WHERE originator_version = 4")
    assert findings(sqlite_db)[0].kind in ("broken_chain", "missing_event")
