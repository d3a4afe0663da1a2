"""An audit that is shared among processes says what one process would."""

import subprocess

import pytest

from ledger import Budget
from ledger.queries import audit, workers
from tests.cli.scenes import execute, one_store, play, rewrite


@pytest.fixture
def share(monkeypatch):
    """What makes the smallest ledger a large one. It returns the workers, as they are started."""
    started, popen = [], subprocess.Popen

    def start(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    def share():
        monkeypatch.setattr(audit, "_RANGE_EVENTS", 1)
        monkeypatch.setattr(workers.subprocess, "Popen", start)
        for module in audit, workers:
            monkeypatch.setattr(module, "usable_cores", lambda: 2)
        return started

    return share


def test_workers_give_the_same_findings_in_the_same_order(book, db, cli, share):
    book.set_budget(Budget("all", max_cost=100, window="1h"), by="dana")
    runs = [play(book, user="ann") for _ in range(6)]
    rewrite(db, runs[0], b'"name":"agent"', b'"name":"other"', rehash=False)
    execute(db, f"DELETE FROM content WHERE run_id = '{runs[3]}'")
    execute(db, f"UPDATE run_rows SET steps = 9 WHERE id = '{runs[4]}'")
    alone, started = cli("audit", "--json"), share()

    shared = cli("audit", "--json")

    assert (shared.code, shared.json) == (1, alone.json)
    assert {each["run_id"] for each in shared.json["findings"]} == {runs[0], runs[3], runs[4]}
    assert [worker.returncode is not None for worker in started] == [True, True]


@one_store
def test_a_worker_that_dies_is_an_error_and_no_clean_audit(book, cli, share, monkeypatch):
    for _ in range(6):
        play(book)
    monkeypatch.setattr(workers, "_PROGRAM", "")
    share()

    result = cli("audit")

    assert result.code == 2 and "a worker process ended" in result.err
