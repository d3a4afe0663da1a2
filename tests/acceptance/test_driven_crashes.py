"""Real processes die or stand still. The provider and a file tally what really happened."""

import itertools
import os
import signal
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from ledger import Driver, Ledger, Limits, Model, ToolAgent, tool
from ledger.gate.draft import Draft
from ledger.gate.ownership import Recovery, recover
from ledger.gate.run_stream import RunStream
from ledger.gate.writer import RunWriter
from tests.conftest import PRICES
from tests.ledger.driver.scene import lapse, logged, only_run, refunding
from tests.ledger.providers.dialects import HELLO, Chat, client_of
from tests.support.clock import Clock
from tests.support.ledger_reader import events_of, findings, rows
from tests.support.processes import PATIENCE_SECONDS, children, forking, run_children
from tests.support.provider import chat_reply

PLAN = ["look", "write", "refund"]
KILLED = [-signal.SIGKILL]
CALL_MICROS = 200


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def note(path, word):
    with Path(path).open("a") as file:
        file.write(f"{word}\n")


def noted(path):
    return Path(path).read_text().split() if Path(path).exists() else []


class Shop:
    """An agent that reads, writes and then refunds, which needs approval."""

    def __init__(self, db, provider):
        self.db, self.provider, self.clock = db, provider, Clock()
        self.model = Model("house", base_url=provider.url, max_output_tokens=50)
        self.inside = {}  # what happens inside a tool, once it has taken effect
        provider.script = self.reply

    def reply(self, request):
        done = sum(message["role"] == "tool" for message in request.body["messages"])
        return chat_reply(tools=[(f"c{done}", name, {}) for name in PLAN[done : done + 1]])

    def _tool(self, name, effect):
        def work() -> str:
            note("ran", name)
            self.inside.get(name, lambda: None)()
            return f"{name} done"

        return tool(work, name=name, effect=effect)

    @contextmanager
    def opened(self):
        tools = map(self._tool, PLAN, ["read_only", "local_mutation", "remote_mutation"])
        with Ledger(self.db, prices=PRICES, clock=self.clock) as book:
            yield book, Driver(book, ToolAgent(), tools, model=self.model)

    def run(self, limits=None, **inside):
        self.inside = inside
        with self.opened() as (_, driver):
            return driver.run("shop", "goal", limits)

    def resume(self):
        with self.opened() as (_, driver):
            return driver.resume(only_run(self.db))

    def approve(self, **options):
        with self.opened() as (book, _):
            book.approve(only_run(self.db), by="ops", **options)

    def recover(self):
        with self.opened() as (book, _):
            return recover(RunWriter.load(book._context, only_run(self.db)))


@pytest.fixture
def shop(db, provider):
    shop = Shop(db, provider)
    yield shop
    assert findings(db) == []


on_one_store = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def see_through(book, driver, outcome):
    """Be the operator, who looks at the tally before letting a tool in doubt run again."""
    while outcome.status == "waiting":
        approval = RunWriter.load(book._context, outcome.run_id).state.approval_state.approval
        if approval.decided is None:
            book.approve(outcome.run_id, by="ops", skip=approval.requested.name in noted("ran"))
        outcome = driver.resume(outcome.run_id)
    return outcome


def run_until_killed(shop, version):
    """Die as soon as `version` is durable, or else while it is drafted behind another event."""
    write, adopt = Draft._write, RunStream._adopt

    def drafting(draft, event):
        if draft.records and draft.head.version == version:
            for record in draft.records:
                note("uncommitted", record.type)
            die()
        return write(draft, event)

    def acknowledging(stream, written, draft, writer):
        for record in draft.records:
            note("acknowledged", record.hash)
        if draft.head.version == version:
            die()
        adopt(stream, written, draft, writer)

    Draft._write, RunStream._adopt = drafting, acknowledging
    with shop.opened() as (book, driver):
        see_through(book, driver, driver.run(f"killed at {version}", "goal"))


def test_a_run_killed_after_each_event_in_turn_resumes_soundly(shop, db, provider):
    with shop.opened() as (book, driver):
        whole = see_through(book, driver, driver.run("whole", "goal"))
    assert noted("ran") == PLAN
    doubts = 0

    for version in range(1, len(events_of(db, whole.run_id)) + 1):
        for path in "ran", "acknowledged", "uncommitted":
            Path(path).write_text("")
        provider.requests.clear()
        assert run_children(partial(run_until_killed, shop, version)) == KILLED
        lapse(db)
        with shop.opened() as (book, driver):
            select = book._context.store.select
            [(run_id,)] = select("SELECT id FROM runs WHERE name = ?", (f"killed at {version}",))
            outcome = see_through(book, driver, driver.resume(run_id))
            log = select("SELECT hash FROM events WHERE originator_id = ?", (run_id,))
            calls = select("SELECT basis, cost_micros FROM model_calls WHERE run_id = ?", (run_id,))
            state = RunWriter.load(book._context, run_id).state

        assert (outcome.status, outcome.result) == ("completed", "Done.")
        assert set(noted("acknowledged")) <= {hash_ for (hash_,) in log}
        assert noted("ran") in (PLAN, PLAN[1:])  # an interrupted read is only observed
        bases = Counter(basis for basis, _ in calls)
        lost_replies = noted("uncommitted").count("model.completed")
        assert bases["reported"] == len(provider.requests) - lost_replies >= 4
        assert lost_replies <= bases["estimated"] <= 1
        assert bases["reported"] + bases["estimated"] == len(calls)
        assert all(cost >= CALL_MICROS for _, cost in calls)
        assert state.settled.cost_micros == sum(cost for _, cost in calls)
        doubts += state.approval_state.approvals - 1
    # For each mutating tool: after its start, and at three places within the commit of its end.
    assert doubts == 8


@on_one_store
@pytest.mark.parametrize(
    ("decision", "ran", "seen"),
    [
        ("approve", ["look", "write", "write"], "write done"),
        ("skip", ["look", "write"], "nobody knows whether it took effect"),
        ("reject", ["look", "write"], "look done"),
    ],
)
def test_a_mutating_tool_killed_inside_waits_for_a_person(shop, db, provider, decision, ran, seen):
    assert run_children(partial(shop.run, write=die)) == KILLED
    assert shop.resume().status == "running"
    lapse(db)
    assert [shop.resume().status, shop.resume().status] == ["waiting"] * 2
    assert noted("ran") == ["look", "write"]

    if decision == "reject":
        with shop.opened() as (book, _):
            book.reject(only_run(db), by="ops")
    else:
        shop.approve(skip=decision == "skip")

    assert shop.resume().status == ("cancelled" if decision == "reject" else "waiting")
    assert noted("ran") == ran
    assert seen in provider.requests[-1].body["messages"][-1]["content"]


@on_one_store
def test_a_grant_is_used_up_by_a_tool_that_is_killed_inside(shop, db):
    shop.run()
    shop.approve()
    shop.inside = {"refund": die}
    assert run_children(shop.resume) == KILLED
    lapse(db)

    assert (shop.resume().status, noted("ran")) == ("waiting", PLAN)


@pytest.mark.parametrize("during", ["model call", "tool"])
def test_a_process_stopped_past_its_lease_starts_nothing_more(shop, db, provider, during):
    arrived, release = forking.Event(), threading.Event()

    def stand_still():
        os.kill(os.getpid(), signal.SIGSTOP)

    def slow_at_first(request):
        if not arrived.is_set():
            arrived.set()
            release.wait(PATIENCE_SECONDS)
        return shop.reply(request)

    if during == "model call":
        provider.script = slow_at_first
    inside = {"write": stand_still} if during == "tool" else {}
    with children(lambda: note("status", shop.run(**inside).status)) as [child]:
        if during == "model call":
            assert arrived.wait(PATIENCE_SECONDS)
            os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        release.set()
        lapse(db)
        assert shop.resume().status == "waiting"
        run_id, sent = only_run(db), len(provider.requests)
        before = len(events_of(db, run_id))
        estimates = rows(db, "SELECT call FROM model_calls WHERE basis = 'estimated'")
        assert len(estimates) == (during == "model call")
        os.kill(child.pid, signal.SIGCONT)

    assert (noted("status"), noted("ran"), len(provider.requests)) == (["waiting"], PLAN[:2], sent)
    late = [event.type for event in events_of(db, run_id)[before:]]
    assert late == ["tool.returned" if during == "tool" else "model.completed"]
    assert rows(db, "SELECT cost_micros FROM runs") == [(CALL_MICROS * sent,)]
    shop.approve()  # what has since returned is not run again, even with a grant
    shop.resume()
    assert noted("ran").count("write") == 1


def test_of_two_resumes_at_once_one_runs_the_tool(shop, db):
    shop.run(Limits(max_active_time="1m"))
    shop.clock.advance(days=7)
    shop.approve()
    together = forking.Barrier(2)

    def resume():
        commit, first = RunWriter.commit, itertools.count()

        def in_step(writer, plan, **options):
            if next(first) == 0:  # both have read the grant, and neither has claimed it
                together.wait(PATIENCE_SECONDS)
            return commit(writer, plan, **options)

        RunWriter.commit = in_step
        shop.resume()

    assert run_children(resume, 2) == [0, 0]
    assert (noted("ran"), shop.resume().status) == (PLAN, "completed")
    assert len(logged(db, only_run(db), "run.resumed")) == 1


@on_one_store
def test_spend_is_carried_into_a_new_process(shop, db):
    a_dollar = {"usage": {"prompt_tokens": 999_990, "completion_tokens": 1}}
    shop.provider.script = lambda request: shop.reply(request) | a_dollar
    assert run_children(lambda: shop.run(Limits(max_cost="5"))) == [0]
    shop.approve()
    shop.model = Model("house", base_url=shop.provider.url, max_output_tokens=200_001)

    assert shop.resume().reason == "limit_cost"
    [halt] = logged(db, only_run(db), "limit.exceeded")
    assert (halt.value - halt.settled, halt.held) == (2_000_000, 0)


@pytest.mark.parametrize("way", ["gate", "wrapped", "driven"])
def test_recover_closes_and_charges_the_hold_of_a_dead_process_once(shop, db, provider, way):
    def work():
        with shop.opened() as (book, driver):
            note("pid", os.getpid())
            if way == "driven":
                driver.run("dies", "goal")
            with book.run("dies") as run:
                if way == "wrapped":
                    client = book.wrap(client_of(Chat.sdk, provider.url))
                    Chat().create(client, HELLO, 50, model="house")
                with run.tool_call("search"), run.model_call("house", {}, max_output_tokens=50):
                    die()

    provider.script = lambda request: os.kill(int(noted("pid")[0]), signal.SIGKILL)
    assert run_children(work) == KILLED
    [(basis, held)] = rows(db, "SELECT basis, cost_micros FROM model_calls")
    assert (basis, shop.recover()) == ("held", None) and held > 500
    lapse(db)

    assert shop.recover() == Recovery((1,), (1,) * (way == "gate"), ended=way != "driven")
    assert shop.recover() is None
    charged = rows(db, "SELECT outcome, basis, cost_micros FROM model_calls")
    assert charged == [("ambiguous", "estimated", held)]
    if way == "driven":
        assert rows(db, "SELECT status FROM runs") == [("interrupted",)]
        provider.script = shop.reply
        assert shop.resume().status == "waiting"
    else:
        [end] = logged(db, only_run(db), "run.finished")
        assert (end.status, end.reason, end.abandoned) == ("failed", "process_lost", True)


@on_one_store
def test_recover_closes_open_work_even_where_a_grant_has_expired(shop, db):
    def work():
        check = tool(name="check")(lambda: die())
        with shop.opened() as (book, _):
            run_id = refunding(book, []).run("support", "goal", Limits(grant_ttl="1h")).run_id
            book.approve(run_id, by="ops")
            refunding(book, [], policy=lambda proposal: check()).resume(run_id)

    assert run_children(work) == KILLED
    lapse(db)
    shop.clock.advance(hours=2)

    assert [shop.recover(), shop.recover()] == [Recovery((), (1,), ended=True), None]
    assert rows(db, "SELECT reason FROM runs") == [("approval_expired",)]
    assert rows(db, "SELECT outcome FROM tool_calls") == [("interrupted",)]
