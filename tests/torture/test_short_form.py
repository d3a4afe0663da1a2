import pytest

from tests.torture.trial import Trial


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_the_ledger_agrees_with_an_outside_tally_after_every_kind_of_fault(
    store, request, tmp_path
):
    server = request.getfixturevalue("own_server") if store == "postgres" else None
    assert Trial(tmp_path, server, seed=1, size=25, writers=3).run().problems == []
