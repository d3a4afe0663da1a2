import json

from tests.cli.operating import ago, refunder
from tests.cli.scenes import abandon, ask, one_store, play
from tests.support.ledger_reader import events_of


def instead_of_sleeping(monkeypatch, command, *actions):
    """Each wait does the next action, and the one after the last is Ctrl-C."""
    left = list(actions)

    def sleep(seconds):
        if not left:
            raise KeyboardInterrupt
        left.pop(0)()

    monkeypatch.setattr(f"cli.commands.{command}.sleep", sleep)
    return left


def lines(result):
    assert result.code == 0, result
    return [json.loads(line) for line in result.out.splitlines()]


def test_top_has_the_live_runs_and_the_last_minute_of_all(book, db, clock, cli):
    ago(clock, minutes=5)
    abandon(book, db)
    refunder(book).run("support", "refund")
    with book.run("busy") as run:
        ask(run)
        ago(clock, seconds=10)
        ask(run), ask(run)
        play(book)
        live, text = cli("top", "--json").json, cli("top")

    assert [
        (run["name"], run["status"], run["last_minute_micros"], run["held_micros"])
        for run in live["runs"]
    ] == [
        ("busy", "running", 400, 0),
        ("support", "waiting", 0, 0),
        ("killed", "interrupted", 0, 300),
    ]
    assert live["last_minute_micros"] == 600
    assert 10_000 <= live["runs"][0]["idle_ms"] < 60_000
    assert "running $0.000400 $0.000600 -" in text.words and "UTC" in text.words
    assert max(map(len, text.out.splitlines())) <= 80


@one_store
def test_watching_prints_a_fresh_snapshot_each_time(book, db, cli, monkeypatch):
    instead_of_sleeping(monkeypatch, "top", lambda: abandon(book, db))

    assert [len(live["runs"]) for live in lines(cli("top", "--watch", "--json"))] == [0, 1]


@one_store
def test_following_a_run_prints_each_event_once_and_ends_with_it(book, cli, monkeypatch):
    run = book.run("agent").__enter__()
    actions = lambda: ask(run), lambda: None, lambda: run.__exit__(None, None, None), list
    left = instead_of_sleeping(monkeypatch, "events", *actions)

    assert lines(cli("events", "last", "--follow")) == lines(cli("events", "last"))
    assert left == [list]


def test_following_all_runs_misses_no_old_run_and_no_late_outcome(book, db, cli, monkeypatch):
    play(book)
    old = book.run("old").__enter__()
    call = old.model_call("house", "hello", max_output_tokens=20).__enter__()
    before, new = len(events_of(db, old.id)), []
    instead_of_sleeping(
        monkeypatch,
        "events",
        lambda: new.append(play(book)),
        lambda: None,
        lambda: old.__exit__(None, None, None),
        lambda: (call.record("late"), call.__exit__(None, None, None)),
    )

    seen = lines(cli("events", "--follow"))
    assert [(event["run"], event["type"]) for event in seen] == [
        *((new[0], event.type) for event in events_of(db, new[0])),
        *((old.id, event.type) for event in events_of(db, old.id)[before:]),
    ]
    assert seen[-1]["type"] == "model.completed"
