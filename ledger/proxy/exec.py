"""Record a command as one run, with its requests going through the gate."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import NamedTuple

import httpx2

from ledger.api import Ledger
from ledger.context import context_of
from ledger.errors import EventsLost, Halted, LedgerError
from ledger.gate import operations
from ledger.gate.blocks import off_loop
from ledger.gate.handle import has_begun, writer_of
from ledger.gate.run import Run
from ledger.gate.writer import RunWriter
from ledger.http.guard import Guard
from ledger.http.wrap import guard_http_client
from ledger.log.streams import read_events
from ledger.providers.registry import PROVIDERS
from ledger.proxy.child import Child, Command, CommandFailed, failure_of
from ledger.proxy.listener import Listener
from ledger.proxy.prepare import Prepared, prepared
from ledger.proxy.server import Proxy, Warn
from ledger.proxy.upstreams import Outer, Upstream, gateway_origins, read_outer
from projections.requests import ProceedRequest
from projections.run_state import RunState

POLL_SECONDS = 0.2
# A reply may take as long as the program will wait for it, or as the run's time limits allow.
_TIMEOUT = httpx2.Timeout(None, connect=10)
_POOL = httpx2.Limits(max_connections=None, max_keepalive_connections=32)


class CommandExit(NamedTuple):
    """How a command and its run ended."""

    run_id: str
    state: RunState
    halted: Halted | None
    returncode: int | None  # None if the command was not started
    took_ctrl_c: bool


def guard_command(
    book: Ledger,
    new_run: Callable[..., Run],
    command: Command,
    warn: Warn,
    provider: str | None = None,
    *,
    is_strict: bool = False,
) -> CommandExit:
    """`new_run` takes `parent`. `warn` hears of each distinct problem once.

    The prices of `provider` apply at each address that the user has set.
    """
    context_of(book).audience = "exec"
    outer = _outer_run(book)
    with prepared(command, outer, warn, is_strict=is_strict) as ready:
        if provider is not None and not gateway_origins(ready.routes):
            variables = " or ".join(each.url_variable for each in PROVIDERS.values())
            raise LedgerError(f"--provider is for a gateway; set {variables} to its address")
        return _record(book, new_run(parent=outer.run_id), ready, cache(warn), provider)


def _record(
    book: Ledger, run: Run, ready: Prepared, warn: Warn, provider: str | None
) -> CommandExit:
    returncode, halted, watch = None, None, _Watch(run, warn)
    child = Child(ready.command, watch.is_over)
    try:
        with suppress(CommandFailed, operations.NoGuardedCall), run:
            # Active time is the command's whole life. Its first request joins this step.
            writer_of(run).commit(partial(operations.start_step, implicit=True))
            returncode = asyncio.run(_serve(run, child, ready, watch, provider))
            if (failure := failure_of(returncode)) is not None:
                raise _halt_below(writer_of(run)) or failure
            _fail_if_unguarded(writer_of(run))
    except Halted as error:
        halted = error
    writer = writer_of(run) if has_begun(run) else RunWriter.load(context_of(book), run.id)
    return CommandExit(run.id, writer.state, halted, returncode, child.took_ctrl_c)


@asynccontextmanager
async def gated_proxy(
    run: Run,
    upstreams: Mapping[str, Upstream],
    warn: Warn,
    listener: Listener | None = None,
    provider: str | None = None,
) -> AsyncIterator[str]:
    """Serve a proxy whose requests count against `run`, and yield its address."""
    try:
        plain = httpx2.AsyncClient(timeout=_TIMEOUT, limits=_POOL)
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        raise LedgerError(
            f"cannot set up an HTTP client ({type(error).__name__}); "
            "check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY, NO_PROXY and SSL_CERT_FILE"
        ) from None

    def provider_at(origin: str) -> str | None:
        return provider if provider and origin in gateway_origins(upstreams) else None

    # Nobody knows how often the program will retry, so no retry is recorded in advance.
    guard = Guard(httpx2, run, provider_at=provider_at, keep_alive_seconds=1)
    async with guard_http_client(plain, guard) as client:
        send = partial(client.send, stream=True)
        async with Proxy(upstreams, send, warn, listener or Listener()).listening() as url:
            yield url


class _Watch:
    """Meets a time limit, a cancel or a stopped parent while the command makes no request."""

    def __init__(self, run: Run, warn: Warn) -> None:
        self._run, self.warn = run, warn
        self._must_stop = False  # though the store could not record why

    def is_over(self) -> bool:
        return writer_of(self._run).state.ended or self._must_stop

    async def poll(self) -> None:
        while not self.is_over():
            await asyncio.sleep(POLL_SECONDS)
            try:
                with suppress(Halted):
                    await off_loop(self._proceed)
            except EventsLost:
                self._must_stop = True  # no request of its could be admitted any more
            except LedgerError as error:
                self.warn(str(error))
                self._must_stop = writer_of(self._run).time_left() == timedelta(0)

    def _proceed(self) -> None:
        writer_of(self._run).catch_up()
        writer_of(self._run).commit(lambda draft: draft.check_or_halt(ProceedRequest()))


async def _serve(
    run: Run, child: Child, ready: Prepared, watch: _Watch, provider: str | None
) -> int:
    async with gated_proxy(run, ready.routes, watch.warn, ready.listener, provider):
        polling = asyncio.create_task(watch.poll())
        try:
            return await child.run(ready.environment(run.id))
        finally:
            polling.cancel()
            await asyncio.wait([polling])


def saw_a_call(state: RunState) -> bool:
    """Whether a model call came through the proxy, even if only to be refused."""
    was_refused = state.halt is not None and state.halt.body is not None
    return bool(state.model_calls or state.descendants.model_calls or was_refused)


def _fail_if_unguarded(writer: RunWriter) -> None:
    """Its calls may have gone around us, so "completed" at no cost could be untrue."""
    if not saw_a_call(writer.state):
        writer.catch_up()  # with its sub-runs
        if not (writer.state.descendants.refusals or saw_a_call(writer.state)):
            raise operations.NoGuardedCall("no model call came through the proxy")


def _halt_below(writer: RunWriter) -> Exception | None:
    """A command that fails once one of our limits has refused its sub-run was halted by it."""
    writer.catch_up()
    refused = next(iter(writer.state.descendants.refusals), None)
    return None if refused is None else RunWriter.load(writer.context, refused).refusal()


def _outer_run(book: Ledger) -> Outer:
    """Inside an `exec` on this ledger we are its sub-run, and bypass its proxy.

    Through it, the ledger would hold each call twice.
    """
    outer = read_outer()
    if outer is None:
        return Outer()
    if outer.run_id is None:
        raise LedgerError(
            "exec inside a replay would charge for recorded replies; replay the inner command"
        )
    return outer if next(read_events(context_of(book).store, outer.run_id), None) else Outer()
