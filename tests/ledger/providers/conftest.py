import pytest

from tests.ledger.providers.dialects import DIALECTS, Caller


@pytest.fixture(params=DIALECTS, ids=lambda dialect: dialect.name)
def dialect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param


@pytest.fixture
def ask(book, provider, dialect, is_async):
    with Caller(book, provider, dialect, is_async) as caller:
        yield caller


@pytest.fixture
def db(sqlite_db):
    """Nothing here depends on the store. The acceptance tests run wrapped clients on both."""
    return sqlite_db


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr("ledger.http.retries.SDK_FIRST_BACKOFF_MS", 1)
    for sdk in ("openai", "anthropic"):
        monkeypatch.setattr(f"{sdk}._base_client.INITIAL_RETRY_DELAY", 0.001)
