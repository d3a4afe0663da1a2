from contextlib import closing

import pytest

from ledger import LedgerError
from ledger.log.connect import open_store
from ledger.queries.run_ids import resolve_run
from projections.chain import Record


@pytest.fixture
def store(db):
    with closing(open_store(db, "create")) as opened:
        streams = "1aa", "1aab", "1ab", "2c", "budget:x", "budget:y", "admin:main"
        opened.append([Record(stream, 1, "any", b"{}", "") for stream in streams], [])
        yield opened


def test_a_run_is_named_by_id_prefix_or_last(store):
    names = {"1aa": "1aa", "1ab": "1ab", "2": "2c", "2C": "2c", "last": "2c"}

    assert {name: resolve_run(store, name) for name in names} == names


def test_a_name_that_fits_no_run_or_several_is_refused(store):
    with pytest.raises(LedgerError, match=r"more than one run .* 1aa and 1aab"):
        resolve_run(store, "1a")
    for name in "", "%", "1_b", "3", "budget:x", "\0":
        with pytest.raises(LedgerError, match="there is no run"):
            resolve_run(store, name)
