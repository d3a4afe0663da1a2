"""A console on a loopback port, and clients that are signed in to it."""

import asyncio
import html
import re
import threading
from contextlib import contextmanager

import httpx2
from aiohttp import web

from cli.console.access import Access
from cli.console.roles import Person
from cli.console.server import Console
from ledger.context import LedgerContext
from ledger.log.connect import open_store

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


class Site:
    def __init__(self, url, access):
        self.url, self.access = url, access
        self.cookie_name = f"haltledger-{url.rpartition(':')[2]}"

    def token(self, role="operator", name="dana"):
        """A session's secret, which serves as a token and adds no event to the ledger."""
        return self.access.admit(Person(name, role, "token"))

    def client(self, role="operator", name="dana"):
        """It sends a bearer token, so its forms need no form token."""
        headers = {"Authorization": f"Bearer {self.token(role, name)}"}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=60)

    @contextmanager
    def page(self, browser, role="operator", name="dana", viewport=DESKTOP, **options):
        """A browser's tab. A script's error, or anything that the policy blocks, fails the test."""
        with browser.new_context(base_url=self.url, viewport=viewport, **options) as context:
            cookie = {"name": self.cookie_name, "value": self.token(role, name), "url": self.url}
            context.add_cookies([cookie])
            page, faults = context.new_page(), []
            page.on("pageerror", faults.append)
            page.on("console", lambda said: "Content Security" in said.text and faults.append(said))
            yield page
            assert faults == []


@contextmanager
def serving(db, clock, access=None):
    def open_context():
        store = open_store(db, "write")
        store.clock = clock
        return LedgerContext(store, clock)

    access, loop = access or Access(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    runner = web.AppRunner(Console(open_context, access).application(), shutdown_timeout=0.1)

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield Site(f"http://127.0.0.1:{runner.addresses[0][1]}", access)
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())
