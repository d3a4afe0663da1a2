import pytest

from tests.support.ledger_reader import findings


@pytest.fixture
def db(sqlite_db):
    """One store will do here, and whatever a test has logged must pass the audit."""
    yield sqlite_db
    assert findings(sqlite_db) == []
