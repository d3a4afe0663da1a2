"""The calls of one decision count as one in a driven run's streaks."""

import pytest

from ledger import Call, Driver
from tests.ledger.driver.scene import only_run, scripted
from tests.support.ledger_reader import findings, rows


def read(path: str) -> str:
    if path.startswith("missing"):
        raise FileNotFoundError(path)
    return "text"


A, B, UNKNOWN = Call("read", {"path": "a"}), Call("read", {"path": "b"}), Call("write")
MISSING = [Call("read", {"path": f"missing{n}"}) for n in range(3)]


@pytest.mark.parametrize(
    ("decisions", "reason", "steps"),
    [
        ([[A, A, A]], None, 2),
        ([MISSING], None, 2),
        ([[UNKNOWN] * 3], None, 2),
        ([[A, each] for each in MISSING], None, 4),
        ([[A, B], [B, A], [A, B], A], "loop_detected", 3),
        ([MISSING, UNKNOWN, MISSING[:2], A], "repeated_tool_failures", 3),
    ],
)
def test_a_decision_is_one_batch(book, db, decisions, reason, steps):
    Driver(book, scripted(*decisions), [read]).run("files", "goal")

    assert rows(db, "SELECT reason, steps FROM runs WHERE id = ?", only_run(db)) == [
        (reason, steps)
    ]
    assert findings(db) == []
