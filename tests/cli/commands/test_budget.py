from pathlib import Path

import pytest

from ledger import Ledger
from tests.cli.operating import ago, pick
from tests.cli.scenes import abandon, play
from tests.conftest import PRICES
from tests.support.ledger_reader import findings


def test_a_budget_lists_what_each_value_has_in_the_window(book, db, cli, clock, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ann")
    words = "budget set each --window 1h --max-cost 0.0007 --max-runs 5 --per user --json"
    assert [cli(*words.split()).json["changed"] for _ in range(2)] == [True, False]
    cli("budget", "set", "all", "--window", "1d", "--max-cost", "12", "--by", "bob")
    cli("budget", "set", "deploys", "--window", "1h", "--max-runs", "9", "--per", "tag:v")
    ago(clock, hours=2)
    play(book, user="gone", tags={"v": "old"})
    ago(clock, minutes=5)
    play(book, user="u-1", tags={"v": "\x1b[2J"})
    for _ in range(4):  # the fourth call finds no room
        play(book, user="u-2")
    abandon(book, db)
    with Ledger(db, prices=PRICES, content=False) as private:
        play(private, lambda run: None, user="secret")

    shared, deploys, each = cli("budget", "list", "--json").json
    figures = "value settled_micros held_micros left_micros runs left_runs"
    assert [pick(row, figures) for row in shared["usage"] + deploys["usage"] + each["usage"]] == [
        (None, 1_000, 300, 11_998_700, None, None),
        ("\x1b[2J", None, None, None, 1, 8),
        ("u-2", 600, 0, 100, 4, 1),
        ("u-1", 200, 0, 500, 1, 4),
        (None, 0, 0, 700, 1, 4),
    ]
    assert (shared["set_by"], each["set_by"]) == ("bob", "ann")
    shown = cli("budget", "list")
    assert "cost $0.000700 $0.000600 $0.000000 $0.000100 u-2 runs 5 4 - 1 u-2" in shown.words
    assert "id not kept" in shown.out and "\x1b" not in shown.out
    assert max(map(len, shown.out.splitlines())) <= 80

    assert "did you mean 'each'?" in cli("budget", "remove", "eech").err
    assert cli("budget", "remove", "each").code == 0
    assert len(cli("budget", "list", "--json").json) == 2 and findings(db) == []


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("budget set a --window 1w --max-runs 1", "--window: '1w' is not a duration; give sec"),
        ("budget set a --window 1h --max-cost 1,5", "--max-cost: '1,5' is not an amount"),
        ("budget set a --window 1h --max-cost 0", "needs --max-cost or --max-runs above zero"),
        ("budget set a --window 1h --max-runs 1 --per tag", "--per: 'tag' is not allowed"),
        ("budget set a:b --window 1h --max-runs 1", "NAME: 'a:b' is not allowed"),
        ("breaker set --max-average-steps 5 --min-runs -1", "--min-runs: '-1' is not allowed"),
        ("breaker set --cool-down 5m", "give --max-average-steps, --max-cost-per-hour or both"),
        ("breaker open", "there is no ledger"),
        ("budget list", "there is no ledger"),
        ("recover", "there is no ledger"),
        ("approvals", "there is no ledger"),
    ],
)
def test_a_mistake_is_one_line_and_makes_no_ledger(haltledger, words, expected):
    result = haltledger(*words.split())

    assert result.code == 2 and expected in result.err and result.err.count("\n") == 1
    assert list(Path().iterdir()) == []


def test_a_group_without_a_verb_lists_its_verbs(haltledger):
    result = haltledger("breaker")

    assert result.code == 0 and "\n  status " in result.out
