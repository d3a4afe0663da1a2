import os
import shutil

import pytest

from tests.cli.console.site import serving
from tests.support.processes import PATIENCE_SECONDS


@pytest.fixture(autouse=True)
def _patient_console(monkeypatch):
    """A test in which one of these has to run out sets it itself."""
    for name in (
        "background.QUICK_SECONDS",
        "pages.metrics._MAX_WAIT_SECONDS",
        "server._HEALTH_SECONDS",
        "server._REACH_SECONDS",
    ):
        monkeypatch.setattr(f"cli.console.{name}", PATIENCE_SECONDS)


@pytest.fixture
def site(book, db, clock):
    """A console on the ledger of `book`, on both stores."""
    with serving(db, clock) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so it must not outlast a module."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        stop = pytest.fail if os.environ.get("HALTLEDGER_REQUIRE_CHROMIUM") else pytest.skip
        stop("the console was NOT tested in a browser: install Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
