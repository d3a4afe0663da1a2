import csv
from datetime import UTC, datetime, timedelta
from threading import Event

from ledger import Call, Driver, Limits, tool
from tests.cli.operating import refunder
from tests.cli.scenes import abandon, ask, crash, execute, loop, one_store, play, use
from tests.ledger.driver.scene import scripted
from tests.support.processes import PATIENCE_SECONDS


def test_stats_gives_shares_ranks_and_periods(book, db, clock, cli):
    start = datetime(2020, 11, 2, 9, tzinfo=UTC)
    for steps in range(1, 10):
        clock.now = start + timedelta(hours=steps)
        play(book, lambda run, steps=steps: [ask(run) for _ in range(steps)], Limits(max_steps=8))
    clock.now = start
    abandon(book, db)

    stats = cli("stats", "--json").json
    assert [
        (row["status"], row["reason"], row["share_of_runs"], row["share_of_spend"])
        for row in stats["outcomes"]
    ] == [
        ("completed", None, 0.8, 7200 / 9100),
        ("halted", "limit_steps", 0.1, 1600 / 9100),
        ("interrupted", None, 0.1, 300 / 9100),
    ]
    ranks = {"p50": 5, "p90": 8, "p99": 8, "max": 8}
    assert stats["percentiles"]["steps"] == {"runs": 9, "unknown_runs": 0, **ranks}
    assert [period["halted"] for period in stats["periods"]] == [0] * 9 + [1]
    result = cli("stats")
    assert "2020-11-02 18:00 1 1 $0.001600 ####" in result.words
    assert max(map(len, result.out.splitlines())) <= 80


def test_tools_tells_what_ran_from_what_was_refused_or_is_in_doubt(book, db, cli):
    @tool(effect="destructive")
    def wipe() -> None: ...

    def searching(run):
        use(run)
        with run.tool_call("search", {}) as call:
            call.failed("down")
        use(run)

    limited = play(book, searching, Limits(max_tool_calls=2))
    Driver(book, scripted(Call("wipe", {})), [wipe]).run("clean", "up")
    cli("reject", refunder(book).run("support", "refund").run_id, "--by", "ann")
    abandon(book, db)

    listed = cli("tools", "--csv").out
    assert listed.splitlines() == [
        "name,effect,calls,done,failed,refused,unknown,unmarked,cost_micros,paused,observed",
        "search,,3,1,1,1,0,0,0,0,0",
        "refund,remote_mutation,1,0,0,1,0,0,0,0,0",
        "send_email,,1,0,0,0,1,0,0,0,0",
        "wipe,destructive,1,0,0,1,0,0,0,0,0",
    ]
    calls = [(call["result"], call["cause"]) for call in cli("tools", limited, "--json").json]
    assert calls == [("done", None), ("failed", None), ("refused", "limit_tool_calls")]
    assert "unknown: unanswered - send_email" in cli("tools", "last").words
    execute(db, "DELETE FROM tool_refusals")
    cli("rebuild")
    assert cli("tools", "--csv").out == listed


@one_store
def test_a_tool_that_timed_out_is_in_doubt_until_it_returns(book, db, cli):
    release = Event()

    @tool(effect="local_mutation", timeout=0.02)
    def hang() -> None:
        release.wait(PATIENCE_SECONDS)

    Driver(book, scripted(Call("hang", {})), [hang]).run("slow", "go")
    waiting = cli("tools", "last").words
    execute(db, "UPDATE tool_calls SET late_outcome = 'tool_result'")
    returned = cli("tools", "last").words
    release.set()

    assert "unknown: timed_out local_mutation hang" in waiting
    assert "done: returned_late" in returned


def test_compare_shows_what_changed_between_deploys(book, db, cli):
    before = Limits(max_cost="0.4", warn_at="0.8", wrap_up_cost="0.02")
    after = Limits(
        max_cost="0.40",
        warn_at="0.80",
        wrap_up_cost="0.020",
        max_steps=9,
        tools={"search": {"max_calls": 5}},
    )
    play(book, lambda run: (ask(run), use(run)), before, tags={"deploy": "a"})
    play(book, loop, after, tags={"deploy": "b"})
    play(book, crash, after, tags={"deploy": "b"})
    sides = "compare", "tag:deploy=a", "tag:deploy=b"

    assert cli(*sides, "--json").json["limits"] == [
        {"limit": "max_steps", "a": [50], "b": [9]},
        {"limit": "tools.search.max_calls", "a": [None], "b": [5]},
    ]
    words = cli(*sides).words
    assert "halted (loop_detected) 0.0% 50.0% +50.0 pts" in words
    assert "cost, p90 $0.000200 $0.000600 +200%" in words
    assert "search, calls a run 1.00 1.50 +50%" in words
    rows = list(csv.reader(cli(*sides, "--csv").out.splitlines()))
    assert ["tools", "search", "done", "1", "3"] in rows
    assert "No run matches tag:deploy=a" in cli(*sides, "--status", "halted").words
    assert "On both sides: 1 run." in cli("compare", "tag:deploy=a", "model:house").words
    execute(db, "UPDATE tool_calls SET outcome = 'tool_error' WHERE call = 2")
    assert "failed 0.0% 33.3% +33.3 pts" in cli(*sides).words
    execute(db, "UPDATE tool_calls SET outcome = 'unmarked' WHERE call = 3")
    assert "failed 0.0% unknown" in cli(*sides).words
