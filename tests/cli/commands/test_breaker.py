from datetime import datetime, timedelta

from tests.cli.operating import ago, pick
from tests.cli.scenes import ask, one_store, play
from tests.support.ledger_reader import findings


def three_steps(run):
    for _ in range(3):
        ask(run)


@one_store
def test_the_breaker_says_why_it_opened_and_until_when(book, cli, clock):
    def configure(cool_down):
        flags = "--max-average-steps", "2.5", "--min-runs", "2", "--cool-down", cool_down
        return cli("breaker", "set", *flags, "--json").json

    configure("10m")
    ago(clock, minutes=5)
    for _ in range(2):
        play(book, three_steps)

    status = cli("breaker", "status", "--json").json
    assert pick(status, "state cause runs") == ("open", "max_average_steps", 2)
    assert pick(status, "average_millisteps max_average_millisteps") == (3_000, 2_500)
    assert status["cost_per_hour_micros"] == 6 * 200 * 4
    assert datetime.fromisoformat(status["until"]) == clock.now + timedelta(minutes=10)
    assert "steps a run 3 above 2.5" in cli("breaker", "status").words
    cooled = configure("1m")
    assert pick(cooled, "state cause until") == ("closed", "cool_down", None)
    assert datetime.fromisoformat(cooled["since"]) == clock.now + timedelta(minutes=1)


@one_store
def test_an_operator_opens_closes_and_removes_the_breaker(book, db, cli):
    assert cli("breaker", "close", "--json").json == {"state": "unset", "changed": False}
    opened = cli("breaker", "open", "--by", "ann", "--note", "v12\x1b")
    assert "why ann opened it note v12\\x1b" in opened.words and book.breaker_is_open()
    assert "breaker, OPEN" in cli("limits").out
    assert "Nothing changed" in cli("breaker", "open").out

    closed = cli("breaker", "close", "--by", "bob", "--json").json
    assert pick(closed, "state by changed") == ("closed", "bob", True)
    assert not book.breaker_is_open()
    assert [cli("breaker", "remove", "--json").json["changed"] for _ in range(2)] == [True, False]
    assert findings(db) == []
