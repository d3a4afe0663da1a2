import os
import secrets
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from ledger import Ledger, Price
from ledger.gate.scope import set_scope
from tests.support import postgres
from tests.support.clock import Clock
from tests.support.framework_tools import forgetting_new_tools
from tests.support.provider import serving
from tests.support.waits import lengthen_upper_bounds

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws constants from the modules imported so far, which differ by worker.
providers._get_local_constants = providers.Constants

# One micro-dollar an input token and ten an output token, so that sums can be checked by eye.
PRICES = {"house": Price(input="1", output="10"), "free": Price(input=0, output=0)}


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if any(postgres.NOT_TESTED in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(postgres.NOT_TESTED, yellow=True, bold=True)


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name in ("HALTLEDGER_DB", "HALTLEDGER_CONFIG") or name.startswith(
            ("AWS_", "OPENAI_", "ANTHROPIC_", "OLLAMA_", "GOOGLE_", "GEMINI_", "CODE_ASSIST_")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HALTLEDGER_PRICES", str(tmp_path / "prices.json"))
    # Each HTTP client would load the system's certificates, which takes longer than most tests.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture(autouse=True)
def _patient_product(monkeypatch):
    lengthen_upper_bounds(monkeypatch)


@pytest.fixture(autouse=True)
def _no_tools_of_other_tests():
    with forgetting_new_tools():
        yield


@pytest.fixture(autouse=True)
def _outside_any_run():
    """A test that plays a killed process enters a run and never leaves it."""
    set_scope(None)


@pytest.fixture(scope="session")
def postgres_url():
    if url := os.environ.get(postgres.URL_VARIABLE):
        yield url
    elif binaries := postgres.find_binaries():
        with postgres.throwaway_server(binaries) as server:
            yield server.url
    else:
        stop = pytest.fail if os.environ.get("HALTLEDGER_REQUIRE_POSTGRES") else pytest.skip
        stop(postgres.NOT_TESTED)


@pytest.fixture
def own_server():
    """A PostgreSQL server that the test may stop and start."""
    if not (binaries := postgres.find_binaries()):
        pytest.skip("a restart needs PostgreSQL's own binaries")
    with postgres.throwaway_server(binaries) as server:
        yield server


@pytest.fixture
def postgres_db(postgres_url):
    """The URL of an empty schema."""
    schema = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        options = quote(f"-csearch_path={schema}")
        yield f"{postgres_url}{'&' if '?' in postgres_url else '?'}options={options}"
        connection.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def sqlite_db(tmp_path):
    return str(tmp_path / "runs.db")


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    """Where a ledger can be made. A test that takes this runs on both stores."""
    return request.getfixturevalue(f"{request.param}_db")


@pytest.fixture
def provider():
    with serving() as server:
        yield server


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def book(db, clock):
    with Ledger(db, prices=PRICES, clock=clock) as opened:
        yield opened


@pytest.fixture(scope="session")
def corpus():
    """Public agent runs and provider exchanges, which are not part of this repository."""
    default = Path(__file__).parents[2] / "shared" / "corpus"
    folder = Path(os.environ.get("HALTLEDGER_TEST_CORPUS", default))
    if not (folder / "expected.json").exists():
        pytest.skip("no corpus: set HALTLEDGER_TEST_CORPUS to its folder")
    return folder
