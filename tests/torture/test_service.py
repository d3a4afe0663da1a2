from dataclasses import replace

import pytest

from tests.torture.service.checks import CANCELLED, COMPLETED, FAILED, Run, disagreements
from tests.torture.service.soak import Soak
from tests.torture.service.traffic import HALFWAY, Call, Question

WHOLE = Question("q", "ann", "plain", None, 1, (1, 1), [Call("c", 50, sent_whole=True)], status=200)
WHOLE.lines = [{"text": WHOLE.word(0)}, {"done": True}]
CUT = replace(WHOLE, hangs_up=HALFWAY, hung_up=True, calls=[Call("c", 50)], lines=WHOLE.lines[:1])


def test_the_guides_service_agrees_with_the_providers_bill_after_every_kind_of_fault(
    own_server,
    tmp_path,
):
    soak = Soak(tmp_path, own_server, seed=1, clients=24, outage_seconds=7, calm_seconds=0)

    assert soak.run().problems == []


def booked(ending=COMPLETED, basis="reported", micros=50, user="ann"):
    return [Run("r", user, ending, micros, [("c", basis, micros)])]


@pytest.mark.parametrize(
    ("question", "runs", "kinds"),
    [
        (WHOLE, booked(), []),
        (CUT, booked(CANCELLED, "estimated", 90), []),
        (WHOLE, booked(basis="estimated", micros=90), ["wrong cost"]),
        (CUT, booked(CANCELLED, "estimated", 49), ["wrong cost", "booked too little"]),
        (CUT, booked(CANCELLED, "estimated", 1_000_001), ["budget passed"]),
        (CUT, booked(FAILED), ["wrong ending"]),
        (WHOLE, booked(user="bob"), ["wrong user", "booked too little"]),
        (WHOLE, [], ["wrong ending", "not booked", "booked too little"]),
        (replace(WHOLE, calls=[]), booked(), ["never billed"]),
        (replace(WHOLE, lines=WHOLE.lines[1:]), booked(), ["wrong reply"]),
        (replace(WHOLE, trouble="timed out"), booked(), ["hung or broke"]),
        (replace(WHOLE, status=500), booked(), ["wrong status"]),
        (replace(WHOLE, status=503), booked(), ["sent though refused"]),
        (replace(CUT, calls=WHOLE.calls), booked(CANCELLED), ["read on after a hang-up"]),
    ],
)
def test_the_soak_names_each_way_that_a_ledger_can_differ_from_the_bill(question, runs, kinds):
    problems = disagreements({"q": runs}, [question])

    assert [problem.partition(":")[0] for problem in problems] == kinds
