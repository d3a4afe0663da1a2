"""Small runs to look at, and ways to damage a ledger."""

from contextlib import closing, suppress

import pytest

from ledger import Halted, Usage
from ledger.log.connect import open_store
from ledger.log.statements import Statement
from ledger.log.streams import read_stream
from projections.chain import Head, link_hash

# For tests of wording, where the store makes no difference.
one_store = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def ask(run, model="house", usage=Usage(input=100, output=10)):  # noqa: B008
    """Holds 300 micro-dollars at the house price, and by default costs 200."""
    with run.model_call(model, "hello", input_tokens=100, max_output_tokens=20) as call:
        call.record("hi", usage)


def use(run, name="search", arguments=None, result="nothing"):
    with run.tool_call(name, arguments) as call:
        call.record(result)


def play(book, body=ask, limits=None, name="agent", **options):
    run = book.run(name, limits, **options)
    with suppress(Halted, ZeroDivisionError), run:
        body(run)
    return run.id


def loop(run):
    while True:
        with run.step():
            ask(run)
            use(run, arguments={"q": "refund"})


def crash(run):
    return 1 / 0


def abandon(book, db):
    """Leave what a killed process would: open work, and a lease that has lapsed."""
    run = book.run("killed")
    run._open()
    run.model_call("house", "hello", input_tokens=100, max_output_tokens=20).__enter__()
    run.tool_call("send_email", {"to": "a@example.com"}).__enter__()
    book._context.heartbeat.remove(run._owner)
    execute(db, "UPDATE leases SET expires_ms = 0 WHERE run_id = ?", run.id)
    return run.id


def execute(db, sql, *parameters):
    with closing(open_store(db, "write")) as store:
        store.execute([Statement(sql, parameters)])


def unlock(db):
    if db.startswith("postgres"):
        execute(db, "DROP TRIGGER IF EXISTS events_append_only ON events")
    else:
        for trigger in "events_no_update", "events_no_delete":
            execute(db, f"DROP TRIGGER IF EXISTS {trigger}")


def rewrite(db, run_id, old, new, *, rehash):
    unlock(db)
    sql = "UPDATE events SET state = ?, hash = ? WHERE originator_id = ? AND originator_version = ?"
    with closing(open_store(db, "write")) as store:
        link = Head().hash
        for record in list(read_stream(store, run_id)):
            data = record.data.replace(old, new)
            link = link_hash(link, *record[:3], data) if rehash else record.hash
            store.execute([Statement(sql, (data, link, *record[:2]))])


def look(cli, command, run="last"):
    """The words of a command that must succeed in both forms, and fit 80 columns."""
    result = cli(command, run)
    assert (result.code, cli(command, run, "--json").code) == (0, 0), result
    prose = [line for line in result.out.splitlines() if "haltledger --db" not in line]
    assert [line for line in prose if len(line) > 80] == []
    return result.words
