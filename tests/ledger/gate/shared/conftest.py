import pytest

from ledger import Ledger
from tests.conftest import PRICES
from tests.support.ledger_reader import findings


@pytest.fixture
def lite(sqlite_db, clock):
    """A ledger for behaviour that no store changes. Whatever a test did to it must audit clean."""
    with Ledger(sqlite_db, prices=PRICES, clock=clock) as opened:
        yield opened
    assert findings(sqlite_db) == []
