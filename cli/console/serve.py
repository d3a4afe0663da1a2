"""Run the console until a signal ends it."""

import asyncio
import signal
from contextlib import suppress
from datetime import tzinfo

from aiohttp import web

from cli.console.access import Access
from cli.console.roles import Person
from cli.console.server import Console
from cli.terminal import say
from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.log.connect import open_store

_SHUTDOWN_SECONDS = 5


def serve(db: str | None, host: str, port: int, zone: tzinfo) -> None:
    def open_context() -> LedgerContext:
        return LedgerContext(open_store(db, "write"))

    open_context().close()
    access = Access()
    app = Console(open_context, access, zone).application()
    asyncio.run(_listen(app, access, host, port))


async def _listen(app: web.Application, access: Access, host: str, port: int) -> None:
    stopped = asyncio.Event()
    with suppress(NotImplementedError):  # on Windows, Ctrl-C cancels this task instead
        for each in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(each, stopped.set)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise LedgerError(
                f"cannot listen on {host} port {port}: {error.strerror}; "
                "give another --host or --port"
            ) from None
        secret = access.admit(Person("you", "operator", "the link that serve printed"))
        say(f"http://{host}:{runner.addresses[0][1]}/login?link={secret}")
        await stopped.wait()
    finally:
        await runner.cleanup()
