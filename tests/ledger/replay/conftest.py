import pytest

from tests.support.ledger_reader import rows


@pytest.fixture
def db(sqlite_db):
    """A replay only reads. The command's tests do that on both stores."""
    return sqlite_db


@pytest.fixture
def impatient(monkeypatch):
    """For code that makes one call at a time, and so has nothing to wait for."""
    monkeypatch.setattr("ledger.replay.matcher.PATIENCE_POLLS", 5)


@pytest.fixture
def replay(book, db, provider):
    """Replays the newest run, and checks that nothing was sent or written."""

    def traces():
        tables = ("events", "content", "runs", "model_calls")
        return len(provider.requests), [rows(db, f"SELECT * FROM {table}") for table in tables]

    def play(agent, run="last"):
        before = traces()
        try:
            return book.replay(run, agent)
        finally:
            assert traces() == before

    return play
