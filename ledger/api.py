"""The ledger that an application opens."""

import atexit
import inspect
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from ledger.admin import breaker as breaker_admin
from ledger.admin_api import AdminApi
from ledger.background.listener import Listener
from ledger.background.threads import in_background
from ledger.catalogue.lookup import checked_provider
from ledger.config import known_reasons, load_config
from ledger.context import Clock, LedgerContext, wall_clock
from ledger.declared_tools import DeclaredTools
from ledger.errors import Halted, StoreUnavailable
from ledger.fallback import Change, Fallback, RunWithFallback
from ledger.frameworks.langchain import is_langchain, wrap_langchain
from ledger.gate.paid_tools import Amount, prices_in_micros
from ledger.gate.playback import current_playback, is_replaying
from ledger.gate.resume import ResumedRun
from ledger.gate.run import Run
from ledger.gate.tool_evidence import ToolServers
from ledger.gate.wrap_up import WrapUp
from ledger.log.connect import Database, open_for_application
from ledger.log.content_writer import ContentPolicy, Redactor
from ledger.log.deadline import DEFAULT_TIMEOUT_SECONDS
from ledger.log.store import DEFAULT_POOL_SIZE
from ledger.prices import PriceList
from ledger.read_api import checked_run_id
from ledger.run_options import run_options
from ledger.tools.approved import Decided, arun_approved, run_approved
from ledger.tools.decorator import Duration, Function, declare
from ledger.tools.spec import NeedsApproval
from projections.durations import parse_duration
from projections.events import Effect
from projections.limits import Limits
from projections.money import Price

if TYPE_CHECKING:
    from ledger.driver.driver import Driver
    from ledger.replay.result import Replay

Client = TypeVar("Client")


class Ledger(AdminApi):
    """An immutable log of agent runs, and the gate in front of it. Threads and tasks can share one.

    `db` is an SQLite file's path or a postgresql:// URL; the ledger is created if it is not there.
    ":memory:" gives a ledger for tests, which only this object sees. `fallback` is a
    file in which new runs without a key start while the server is away.
    `prices` come before the built-in ones. `clock` returns an aware datetime. With `content=False`
    only digests are kept, and `redact` filters each string before it is kept. `messages` replace
    what `Halted` tells the end user, by reason. `timeout` bounds each wait for the database, and
    `pool_size` the connections to PostgreSQL. `tool_prices` are dollars a call, by name.
    """

    def __init__(
        self,
        db: Database = None,
        *,
        fallback: Database = None,
        prices: Mapping[str, Price] | None = None,
        tool_prices: Mapping[str, Amount] | None = None,
        clock: Clock | None = None,
        content: bool = True,
        redact: Redactor | None = None,
        messages: Mapping[str, str] | None = None,
        on_breaker_open: Callable[[str], object] | None = None,
        on_event: Callable[[Any], object] | None = None,
        timeout: Duration = DEFAULT_TIMEOUT_SECONDS,
        pool_size: int = DEFAULT_POOL_SIZE,
    ) -> None:
        self._config = config = load_config()
        self._messages = all_messages = {**config.messages, **known_reasons(messages or {})}
        for name, function in (
            ("clock", clock),
            ("redact", redact),
            ("on_breaker_open", on_breaker_open),
            ("on_event", on_event),
        ):
            if function is not None and not callable(function):
                raise TypeError(f"{name} is a {type(function).__name__}; give a function")
        if inspect.iscoroutinefunction(on_event):
            raise TypeError(
                "on_event is called on a thread; give a plain function, not an async one"
            )
        if not (timeout_seconds := parse_duration(timeout).total_seconds()):
            raise ValueError('the ledger needs a timeout above zero, such as "10s"')
        if type(pool_size) is not int or pool_size < 1:
            raise ValueError(f"pool_size is {pool_size!r}; give a whole number of 1 or more")
        price_list = PriceList({**config.prices, **(prices or {})})
        if not isinstance(tool_prices, Mapping | None):
            raise TypeError(
                f'tool_prices is a {type(tool_prices).__name__}; give {{"search": "0.01"}}'
            )
        tool_prices_micros = prices_in_micros({**config.tool_prices, **(tool_prices or {})})

        self._declared_tools = declared_tools = DeclaredTools()

        def open_context(where: Database) -> LedgerContext:
            store = open_for_application(where, timeout_seconds, pool_size)
            store.clock = clock or wall_clock
            context = LedgerContext(
                store,
                clock or wall_clock,
                ContentPolicy(content, redact),
                price_list,
                all_messages,
                on_breaker_open=on_breaker_open,
                listener=None if on_event is None else Listener(on_event),
                tool_prices_micros=tool_prices_micros,
                declared_tools=declared_tools,
            )
            # A run can outlive the `Ledger` object that made it, so this follows what they share.
            weakref.finalize(context, in_background, context.store.close).atexit = False
            _open_contexts.add(context)
            return context

        if fallback is not None and re.search(r"^(:memory:)?$|://", os.fspath(fallback)):
            raise ValueError('fallback must be the path of a file, such as "local.db"')
        self._open_context = cache(partial(open_context, db))
        self._fallback: Fallback | None = None
        if is_replaying():  # replayed code must not create a ledger, or need to reach one
            return
        if fallback is None or db == ":memory:":
            self._open_context()
        else:
            self._fallback = Fallback(self._open_context, open_context(fallback))

    @property
    def _context(self) -> LedgerContext:
        if (playback := current_playback.get()) is not None:
            playback.refuse(
                "the code resumes, approves or otherwise changes a real ledger; "
                "give only the agent's own work, or the Driver itself"
            )
        return self._fallback.server() if self._fallback else self._open_context()

    def _context_for(self, run_id: str) -> LedgerContext:
        if self._fallback and not is_replaying():
            return self._fallback.ledger_of(checked_run_id(run_id))
        return super()._context_for(run_id)

    def _define(self, what: str, change: Change) -> None:
        """Start-up code calls this, so with a fallback it must get through an outage."""
        if is_replaying():
            return
        if self._fallback:
            self._fallback.change(change, what)
        else:
            change(self._context)

    def run(
        self,
        name: str,
        limits: Limits | None = None,
        *,
        key: object = None,
        user: object = None,
        tags: Mapping[str, object] | None = None,
        route: str | None = None,
        parent: Run | str | None = None,
    ) -> Run:
        """A run, to enter with `with` or `async with`. Leaving its block ends it.

        What `limits` sets overrides the route's limits, and those override the defaults.
        With `parent`, a run or its id, it also spends what its ancestors have left.
        With `key`, the block is one turn of the run that has this name, user and key.
        """
        options = run_options(self._config, name, limits, key, user, tags, route, parent)
        if (playback := current_playback.get()) is not None:
            played: Run = playback.run(options, self._messages)
            return played
        if self._fallback:
            return RunWithFallback(self._fallback, options)
        return Run(self._context, options)

    def wrap_up(self, halt: Halted) -> WrapUp:
        """A block for one last model call of a halted run, with tools off. The run stays halted."""
        if not isinstance(halt, Halted):
            raise TypeError(f"halt is a {type(halt).__name__}; give the Halted that you caught")
        return WrapUp(None if is_replaying() else self._context_for(halt.run_id), halt.run_id)

    def replay(self, run_id: str, agent: "Callable[..., Any] | Driver") -> "Replay":
        """Run `agent` again on a run's recording, with no request, tool or write.

        `agent` is a function with no arguments, or for a driven run its `Driver` or its agent.
        """
        from ledger.replay.runner import replay

        return replay(self._context_for(run_id), run_id, lambda: agent)

    def breaker_is_open(self) -> bool:
        """Whether a run that started now would be refused. Asking records nothing."""
        if (playback := current_playback.get()) is not None:
            return playback.breaker_was_open
        if self._fallback is None:
            return breaker_admin.breaker_refusal(self._context) is not None
        with suppress(StoreUnavailable), self._fallback.noting_outage():
            return breaker_admin.breaker_refusal(self._context) is not None
        return False

    def wrap(
        self, client: Client, *, run: Run | None = None, provider: str | None = None
    ) -> Client:
        """A copy of an SDK client or a LangChain model, whose every request goes through the gate.

        It counts against the run that the caller is in, or always against `run`. `provider`
        says whose prices apply, for a client that talks to a gateway. The module `litellm` cannot
        be copied, so it is guarded in place, for the whole process.
        """
        from ledger.http.wrap import wrap_client

        provider = checked_provider(provider)
        if isinstance(client, ModuleType) and client.__name__ == "litellm":
            from ledger.http.litellm_sdk import wrap_litellm

            wrap_litellm(client, self._open_context, run, provider)
            return client
        if is_langchain(client):
            return wrap_langchain(
                client, lambda inner: wrap_client(inner, self._open_context, run, provider)
            )
        return wrap_client(client, self._open_context, run, provider)

    @overload
    def tool(self, function: Function, /, *, run: Run | None = None) -> Function: ...
    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        effect: Effect = "local_mutation",
        timeout: Duration = "60s",
        needs_approval: NeedsApproval = False,
        run: Run | None = None,
    ) -> Callable[[Function], Function]: ...
    def tool(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        effect: Effect | None = None,
        timeout: Duration | None = None,
        needs_approval: NeedsApproval | None = None,
        run: Run | None = None,
    ) -> Any:
        """Put a plain or async function behind the gate, so that it is checked before it runs.

        It counts against the run that the caller is in, or always against `run`.
        `needs_approval` is True, or a function that is given a dict of the arguments and says so.
        """
        return declare(
            function,
            declared=self._declared_tools,
            run=run,
            name=name,
            effect=effect,
            timeout=timeout,
            needs_approval=needs_approval,
        )

    def run_approved(self, run: Run, tools: Iterable[Callable[..., Any]]) -> Decided | None:
        """In a turn, run the call that a person approved, or tell of one that they rejected.

        None if there is neither. `tools` must hold the approved one.
        """
        return run_approved(run, tools)

    async def arun_approved(self, run: Run, tools: Iterable[Callable[..., Any]]) -> Decided | None:
        """`run_approved`, for async code. Its tools can be plain or async."""
        return await arun_approved(run, tools)

    def resume(self, run_id: str) -> Run:
        """A reopened run that has no key and no driver, to enter with `with` or `async with`."""
        return ResumedRun(self._context_for(run_id), run_id)

    def tool_results(self, run_id: str, calls: Iterable[tuple[str, object]]) -> list[str]:
        """What to tell the model of each (name, arguments) that a halt left without a result."""
        from ledger.queries.run.tool_results import tool_results

        store, servers = self._context_for(run_id).store, ToolServers(self._declared_tools)
        return tool_results(store, run_id, calls, servers.runs_only_in_a_run)

    def close(self) -> None:
        """Record the outcomes that are still kept, log any that cannot be, and close the store."""
        if is_replaying():
            return
        if self._fallback:
            self._fallback.close()
        if self._open_context.cache_info().currsize:
            self._open_context().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_open_contexts: weakref.WeakSet[LedgerContext] = weakref.WeakSet()


@atexit.register
def _close_at_exit() -> None:
    """A program that never closes its ledger still records what it kept, or logs the loss."""
    for context in list(_open_contexts):
        context.close()
