"""Writes that wait for one budget share a commit, and still succeed or fail one by one."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from ledger import Budget, Halted, Ledger, Limits, StoreUnavailable, Usage
from ledger.admin.cancel import cancel_run
from ledger.gate.handle import writer_of
from ledger.gate.write_queue import queue_of
from ledger.log.deadline import seconds_left, within
from tests.conftest import PRICES
from tests.ledger.gate.shared.work import holding
from tests.support.ledger_reader import findings, rows
from tests.support.processes import PATIENCE_SECONDS, forking, run_children
from tests.support.relay import relay_to

BUDGET = "budget:all:1:"
HOLDS = "SELECT COUNT(*), COUNT(DISTINCT CAST(xmin AS TEXT)) FROM events WHERE topic = 'meter.held'"


@pytest.fixture
def host(postgres_db):
    with (
        relay_to(postgres_db) as relay,
        Ledger(relay.url, prices=PRICES) as book,
        Ledger(postgres_db) as other,
        ThreadPoolExecutor(6) as threads,
    ):
        book.set_budget(Budget("all", max_cost="1", window="1h"))
        yield SimpleNamespace(relay=relay, book=book, other=other, threads=threads, db=postgres_db)
    assert findings(postgres_db) == []


@pytest.fixture
def runs(host):
    blocks = [host.book.run("a") for _ in range(5)]
    yield [host.threads.submit(block.__enter__).result() for block in blocks]


@contextmanager
def in_line(host, works, hurried=None):
    """Start each work while another host has the budget, which it gives up as the block ends."""
    queue, jobs = queue_of(host.book._context.store), []
    queue._note_other_writers({BUDGET: True})
    with host.other._context.store.locked(BUDGET):
        for work in works:
            jobs.append(host.threads.submit(work))
            while not queue._taken or len(queue._waiting) < len(jobs) - 1:
                if any(job.done() for place, job in enumerate(jobs) if place == hurried):
                    break  # on a busy machine its time runs out before the line is complete
                assert not jobs[-1].done() or len(jobs) - 1 == hurried, jobs[-1].result()
                time.sleep(0.001)
        yield jobs


def asking(runs, cents):
    return [lambda run=run: holding(run, cents).__enter__() for run in runs]


def failures(jobs):
    return [type(job.exception(PATIENCE_SECONDS)).__name__.replace("NoneType", "") for job in jobs]


def test_waiting_calls_share_a_commit_and_are_judged_in_turn(host, runs):
    with in_line(host, asking(runs, 30)) as jobs:
        pass
    assert failures(jobs) == ["", "", "", "Halted", "Halted"]
    assert rows(host.db, HOLDS) == [(3, 1)]


def test_a_group_whose_answer_is_lost_counts_once(host, runs):
    with in_line(host, asking(runs, 20)) as jobs:
        host.relay.answers_to_lose = 1
    assert failures(jobs) == [""] * 5
    assert host.relay.answers_to_lose == 0
    assert rows(host.db, HOLDS) == [(5, 1)]


def test_a_run_that_another_host_cancels_fails_alone(host, runs):
    with in_line(host, asking(runs, 25)) as jobs:
        cancel_run(host.other._context, runs[2].id, "ops", None)
    assert failures(jobs) == ["", "", "Halted", "", ""]
    assert rows(host.db, HOLDS)[0][0] == 4


def test_an_operation_that_raises_fails_alone(host, runs):
    def broken(draft):
        draft.require_lock()
        raise ZeroDivisionError

    works = asking(runs, 25)
    works[1] = lambda: writer_of(runs[1]).commit(broken)
    with in_line(host, works) as jobs:
        pass
    assert failures(jobs) == ["", "ZeroDivisionError", "", "", ""]
    assert rows(host.db, HOLDS) == [(4, 1)]


@pytest.mark.parametrize("hurried", [0, 2], ids=["the first in line", "a later one"])
def test_a_caller_whose_time_runs_out_leaves_the_others_in_line(host, runs, hurried):
    def in_a_hurry():
        with within(0.5):
            holding(runs[hurried], 25).__enter__()

    works = asking(runs, 25)
    works[hurried] = in_a_hurry
    with in_line(host, works, hurried) as jobs:
        assert isinstance(jobs[hurried].exception(PATIENCE_SECONDS), StoreUnavailable)
    assert failures(jobs).count("") == 4
    assert rows(host.db, HOLDS)[0][0] == 4


def test_an_operation_on_another_thread_keeps_to_its_callers_deadline(host, runs):
    def noting(draft):
        allowed.append(seconds_left())
        draft.require_lock()

    def in_a_hurry():
        with within(25):
            writer_of(runs[1]).commit(noting)

    works, allowed = asking(runs, 25), []
    works[1] = in_a_hurry
    with in_line(host, works) as jobs:
        pass
    assert failures(jobs) == [""] * 5
    assert max(allowed) <= 25


def test_a_run_that_another_host_keeps_locked_holds_up_no_other(host, runs):
    queue, locked = queue_of(host.book._context.store), host.other._context.store.locked
    with Ledger(host.db) as frozen, frozen._context.store.locked(runs[1].id):
        with locked(BUDGET), queue.without_waiting() as take:
            take(BUDGET)  # so that all five ask for their locks together
            jobs = [host.threads.submit(work) for work in asking(runs, 20)]
            while len(queue._waiting) < len(jobs):
                time.sleep(0.001)
        assert failures([jobs[0], *jobs[2:]]) == [""] * 4
        assert not jobs[1].done()
    assert failures(jobs) == [""] * 5


def test_racing_processes_are_billed_what_is_booked_and_stay_within_the_budget(db):
    billed_cents = forking.Value("i")

    def spend_all(book):
        with suppress(Halted), book.run("racer", Limits(max_steps=999)) as run:
            while True:
                with holding(run, 1) as call:
                    with billed_cents.get_lock():
                        billed_cents.value += 1
                    call.record("ok", Usage(input=0, output=1_000))

    def race():
        with Ledger(db, prices=PRICES) as book, ThreadPoolExecutor(5) as threads:
            list(threads.map(spend_all, [book] * 5))

    with Ledger(db, prices=PRICES) as book:
        book.set_budget(Budget("all", max_cost="1.20", window="1h"))
    assert run_children(race, 3) == [0] * 3
    assert billed_cents.value == 120
    assert rows(db, "SELECT SUM(cost_micros) FROM model_calls") == [(1_200_000,)]
    assert findings(db) == []
