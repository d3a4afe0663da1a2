from tests.cli.operating import ago, instead_of_sleeping, lines, refunder
from tests.cli.scenes import abandon, ask, one_store, play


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
