from datetime import UTC, datetime, timedelta

import pytest

from ledger import Limits
from tests.cli.scenes import abandon, ask, crash, execute, loop, one_store, play


def test_halted_failed_and_interrupted_runs_are_told_apart(book, db, cli):
    ids = [play(book, loop), play(book, crash), abandon(book, db)]

    assert [(run["id"], run["status"], run["reason"]) for run in cli("runs", "--json").json] == [
        (ids[2], "interrupted", None),
        (ids[1], "failed", "agent_error"),
        (ids[0], "halted", "loop_detected"),
    ]
    assert [cli("why", one, "--json").json["status"] for one in ids] == [
        "halted",
        "failed",
        "interrupted",
    ]
    assert "ZeroDivisionError: division by zero" in cli("why", ids[1]).words
    left_open = cli("why", ids[2]).words
    assert "Open holds" in left_open and 'send_email {"to": "a@example.com"}' in left_open


def test_show_derives_from_the_log_what_runs_reads_from_its_table(book, db, cli):
    play(book, loop)
    play(book, lambda run: (ask(run), ask(run, usage=None), ask(run, "my-deploy")))
    abandon(book, db)

    for listed in cli("runs", "--json").json:
        assert {listed.pop(key) for key in ("source_id", "user_id", "user_key", "cause")} == {None}
        assert listed.items() <= cli("show", listed["id"], "--json").json.items()


@one_store
def test_a_cost_that_is_unknown_estimated_or_held_is_marked(book, db, cli):
    play(book, lambda run: ask(run, "my-deploy"))
    play(book, lambda run: ask(run, usage=None))
    abandon(book, db)

    rows = cli("runs").out.splitlines()[1:4]
    assert [row.split()[-2] for row in rows] == ["*$0.000300", "~$0.000300", "unpriced"]
    assert [run["cost_micros"] for run in cli("runs", "--json").json] == [300, 300, None]
    assert "$0" not in cli("show", rows[2].split()[0]).out


def test_each_filter_selects_its_runs_for_runs_and_audit(book, clock, cli):
    clock.now = datetime(2020, 11, 2, 9, tzinfo=UTC)
    old = play(book, name="old", user="ann", tags={"deploy": "v1", "eu": "yes"})
    clock.now = datetime.now(UTC) - timedelta(hours=1)
    new = play(book, lambda run: [ask(run, "free") for _ in "ab"], Limits(max_steps=1), user=7)

    for options, expected in {
        "--since 2h": [new],
        "--until 2020-11-02": [old],
        "--until 2020-11-02T10:00+01:00": [],
        "--since 2020-11-02T09:00 --until 2020-11-02T09:00:01Z": [old],
        "--status halted": [new],
        "--status halted --status completed": [new, old],
        "--reason limit_steps": [new],
        "--name old": [old],
        "--name old --status halted": [],
        "--user ann": [old],
        "--user 7": [new],
        "--user nobody": [],
        "--route checkout": [],
        "--model free": [new],
        "--tag deploy=v1 --tag eu": [old],
        "--tag deploy=v2": [],
    }.items():
        listed = cli("runs", *options.split(), "--json").json
        assert [run["id"] for run in listed] == expected, options
        assert cli("audit", *options.split(), "--json").json["runs"] == len(expected), options


@one_store
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--status haltd", "did you mean 'halted'?"),
        ("--reason loop", "did you mean 'loop_detected'?"),
        ("--reason user_stop", "add --status imported"),
        ("--since soon", "such as 2h"),
        ("--since 90", "such as 2h"),
        ("--until 9999-12-31", None),
        ("--since 1h --until 2h", "swap them"),
    ],
)
def test_a_wrong_filter_says_what_would_be_right(book, cli, options, advice):
    result = cli("runs", *options.split())

    assert result.code == (2 if advice else 0)
    assert (advice or "") in result.err


@one_store
def test_a_time_can_be_given_as_it_is_printed(book, cli):
    assert "before 2001-01-02 03:04:05 UTC" in cli("cost", "--until=2001-01-02 03:04:05 UTC").words


@one_store
def test_an_empty_or_shortened_list_says_why(book, db, cli):
    assert "has no runs yet" in cli("runs").words
    assert "has no runs yet" in cli("audit").words
    play(book), play(book)

    assert "--limit 0" in cli("runs", "--limit", "1").out
    assert len(cli("runs", "--limit", "0", "--json").json) == 2
    assert "before 2001-01-02 00:00:00 UTC. No run" in cli("runs", "--until", "2001-01-01").words
    execute(db, "DELETE FROM run_rows")
    assert "rebuild" in cli("runs").out
