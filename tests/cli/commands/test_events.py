from tests.cli.operating import instead_of_sleeping, lines
from tests.cli.scenes import ask, one_store, play
from tests.support.ledger_reader import events_of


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
