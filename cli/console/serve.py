"""Run the console until a signal ends it."""

import asyncio
import logging
import signal
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import tzinfo
from ipaddress import ip_address

from aiohttp import web
from aiohttp.http import HttpProcessingError

from cli.console.access import Access
from cli.console.roles import Person
from cli.console.server import Console
from cli.console.webhooks import Deliver, prepare_webhooks
from cli.terminal import complain, say
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.evidence.open_bundle import open_bundle
from ledger.evidence.scope import reading_notice
from ledger.log.actor import account_name
from ledger.log.connect import IsBundle, open_store

_SHUTDOWN_SECONDS = 5


def ledger_opener(db: str | None, read_only: bool) -> tuple[Callable[[], LedgerContext], bool]:
    """What opens the ledger, which is tried here, and whether it can only be read."""

    def open_context() -> LedgerContext:
        return LedgerContext(open_store(db, "read" if read_only else "write"))

    try:
        open_context().close()
    except IsBundle as found:
        path = found.path
        store, check = open_bundle(path)
        with closing(store):
            complain(reading_notice(check))
        return lambda: LedgerContext(open_bundle(path)[0]), True
    return open_context, read_only


def serve(
    open_context: Callable[[], LedgerContext],
    access: Access,
    host: str,
    port: int,
    zone: tzinfo,
    opens_browser: bool,
) -> None:
    deliver = prepare_webhooks(open_context, access.is_read_only)
    app = Console(open_context, access, zone).application()
    asyncio.run(_listen(app, access, host, port, opens_browser, deliver))


async def _listen(
    app: web.Application,
    access: Access,
    host: str,
    port: int,
    opens_browser: bool,
    deliver: Deliver,
) -> None:
    stopped = asyncio.Event()
    with suppress(NotImplementedError):  # on Windows, Ctrl-C cancels this task instead
        for each in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(each, stopped.set)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:
            raise LedgerError(
                f"cannot listen on {host} port {port} ({error}); give another --host or --port"
            ) from None
        link = _announce(access, *runner.addresses[0][:2])
        if opens_browser:  # on a thread, since a browser may not return until it is closed
            threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()
        async with deliver(link.partition("/login")[0]):
            await stopped.wait()
    finally:
        await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request gets a 400. Its traceback would quote it, with any token in it."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _announce(access: Access, host: str, port: int) -> str:
    """Print the link that signs the first person in, and return it."""
    address = ip_address(host)
    if not address.is_loopback:
        complain("warning: other hosts can reach this, and it is plain HTTP; put HTTPS in front")
    if address.is_unspecified:
        host = "127.0.0.1" if address.version == 4 else "::1"
    secret = access.new_link(Person(account_name(), "operator", "the link that serve printed"))
    if access.is_read_only:
        say("This ledger is only read, so everybody is a viewer and content is hidden.")
    say("The console is running; Ctrl-C ends it. This link signs you in, once:")
    say(link := f"http://{f'[{host}]' if ':' in host else host}:{port}/login?link={secret}")
    sys.stdout.flush()
    return link
