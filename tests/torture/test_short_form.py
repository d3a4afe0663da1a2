import pytest

from ledger import Ledger
from tests.torture.checks import broken_promises
from tests.torture.tally import Tally
from tests.torture.trial import Trial


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_the_ledger_agrees_with_an_outside_tally_after_every_kind_of_fault(
    store, request, tmp_path
):
    server = request.getfixturevalue("own_server") if store == "postgres" else None
    assert Trial(tmp_path, server, seed=1, size=25, writers=3).run().problems == []


@pytest.mark.parametrize(
    ("notes", "problem"),
    [
        ([("closed", "at first"), ("refused", "breaker")], "the breaker opened too early"),
        (
            [("turn", "k", "r", 1), ("turn", "k", "r", 2), ("in turn", "k", "r", 1)],
            "two turns of r were under way at once",
        ),
    ],
)
def test_it_names_what_no_planted_defect_brings_about(sqlite_db, notes, problem):
    Ledger(sqlite_db).close()
    tally = Tally("tally")
    for note in notes:
        tally.note(*note)
    budgets = dict.fromkeys(["everyone", "each", "breaker"], 10**6)

    assert problem in list(broken_promises(sqlite_db, tally, budgets))
