import os
import shutil

import pytest

from tests.cli.console.site import serving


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
