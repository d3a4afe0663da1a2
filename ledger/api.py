"""The ledger that an application opens."""

import atexit
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from ledger.admin import budgets
from ledger.admin.approvals import decide_approval
from ledger.background.threads import in_background
from ledger.catalogue.lookup import checked_provider
from ledger.config import Layer, known_reasons, load_config, merged
from ledger.context import Clock, LedgerContext, wall_clock
from ledger.declared_tools import DeclaredTools
from ledger.frameworks import is_langchain, wrap_langchain
from ledger.gate.blocks import checked_name
from ledger.gate.playback import current_playback
from ledger.gate.run import Run
from ledger.gate.run_start import RunOptions
from ledger.gate.tool_charging import Amount, prices_in_micros
from ledger.gate.writer import RunWriter
from ledger.log.connect import Database, open_store
from ledger.log.content_writer import ContentPolicy, Redactor
from ledger.log.deadline import DEFAULT_TIMEOUT_SECONDS
from ledger.log.ids import new_owner
from ledger.log.store import DEFAULT_POOL_SIZE
from ledger.prices import PriceList
from ledger.tools import Duration, Function, declare
from projections.durations import parse_duration
from projections.events import Effect
from projections.limits import Limits
from projections.money import Price
from projections.shared.settings import Breaker, Budget
from projections.values import label

if TYPE_CHECKING:
    from ledger.driver.driver import Driver
    from ledger.replay.result import Replay

Client = TypeVar("Client")


class Ledger:
    """An immutable log of agent runs, and the gate in front of it. Threads and tasks can share one.

    `db` is an SQLite file's path or a postgresql:// URL; the ledger is created if it is not there.
    `prices` come before the built-in ones. `clock` returns an aware datetime. With `content=False`
    only digests are kept, and `redact` filters each string before it is kept. `messages` replace
    what `Halted` tells the end user, by reason. `timeout` bounds each wait for the database, and
    `pool_size` the connections to PostgreSQL. `tool_prices` are dollars a call, by name.
    """

    def __init__(
        self,
        db: Database = None,
        *,
        prices: Mapping[str, Price] | None = None,
        tool_prices: Mapping[str, Amount] | None = None,
        clock: Clock | None = None,
        content: bool = True,
        redact: Redactor | None = None,
        messages: Mapping[str, str] | None = None,
        on_breaker_open: Callable[[str], object] | None = None,
        timeout: Duration = DEFAULT_TIMEOUT_SECONDS,
        pool_size: int = DEFAULT_POOL_SIZE,
    ) -> None:
        self._config = config = load_config()
        self._messages = all_messages = {**config.messages, **known_reasons(messages or {})}
        for name, function in (
            ("clock", clock),
            ("redact", redact),
            ("on_breaker_open", on_breaker_open),
        ):
            if function is not None and not callable(function):
                raise TypeError(f"{name} is a {type(function).__name__}; give a function")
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

        @cache
        def open_context() -> LedgerContext:
            store = open_store(db, "create", timeout_seconds=timeout_seconds, pool_size=pool_size)
            store.allows_long_statements = False
            context = LedgerContext(
                store,
                clock or wall_clock,
                ContentPolicy(content, redact),
                price_list,
                all_messages,
                on_breaker_open=on_breaker_open,
                tool_prices_micros=tool_prices_micros,
                declared_tools=declared_tools,
            )
            # A run can outlive the `Ledger` object that made it, so this follows what they share.
            weakref.finalize(context, in_background, context.store.close).atexit = False
            _open_contexts.add(context)
            return context

        self._open_context = open_context
        if not _is_replaying():  # replayed code must not create a ledger, or need to reach one
            open_context()

    @property
    def _context(self) -> LedgerContext:
        if (playback := current_playback.get()) is not None:
            playback.refuse(
                "the code resumes, approves or otherwise changes a real ledger; "
                "give only the agent's own work, or the Driver itself"
            )
        return self._open_context()

    def run(
        self,
        name: str,
        limits: Limits | None = None,
        *,
        user: object = None,
        tags: Mapping[str, object] | None = None,
        route: str | None = None,
        parent: Run | str | None = None,
    ) -> Run:
        """A run, to enter with `with` or `async with`. Leaving its block ends it.

        What `limits` sets overrides the route's limits, and those override the defaults.
        With `parent`, a run or its id, it also spends what its ancestors have left.
        """
        if not isinstance(limits, Limits | None):
            raise TypeError(f"limits is a {type(limits).__name__}; give Limits(max_steps=..., ...)")
        if not isinstance(tags, Mapping | None):
            raise TypeError(f"tags is a {type(tags).__name__}; give a dict of names and values")
        if not isinstance(parent, Run | str | None):
            raise TypeError(f"parent is a {type(parent).__name__}; give a run or its id")
        config, name = self._config, checked_name("the run's name", name)
        route = config.route_for(name, None if route is None else str(route))
        options = RunOptions(
            name=name,
            limits=merged([*config.layers(route), Layer("code", limits or Limits())])[0],
            user=None if user is None else str(user),
            tags={label(key): label(value) for key, value in (tags or {}).items()},
            route=None if route is None else label(route),
            route_why=config.routes[route].why if route and route in config.routes else None,
            parent=parent.id if isinstance(parent, Run) else parent and label(parent),
        )
        if (playback := current_playback.get()) is not None:
            played: Run = playback.run(options, self._messages)
            return played
        return Run(self._context, options)

    def replay(self, run_id: str, agent: "Callable[..., Any] | Driver") -> "Replay":
        """Run `agent` again on a run's recording, with no request, tool or write.

        `agent` is a function with no arguments, or for a driven run its `Driver` or its agent.
        """
        from ledger.replay.runner import replay

        return replay(self._context, run_id, lambda: agent)

    def set_budget(self, budget: Budget, *, by: str | None = None, note: str | None = None) -> None:
        """Bind every later run, in every process. Setting the same again writes nothing."""
        if not isinstance(budget, Budget):
            raise TypeError(f'budget is a {type(budget).__name__}; give Budget("NAME", ...)')
        if not _is_replaying():
            budgets.set_budget(self._context, budget, by or new_owner(), note)

    def remove_budget(self, name: str, *, by: str | None = None, note: str | None = None) -> None:
        if not _is_replaying():
            budgets.remove_budget(self._context, name, by or new_owner(), note)

    def set_breaker(
        self, breaker: Breaker | None, *, by: str | None = None, note: str | None = None
    ) -> None:
        """Watch every later run, in every process. None removes the breaker."""
        if not isinstance(breaker, Breaker | None):
            raise TypeError(f"breaker is a {type(breaker).__name__}; give Breaker(...) or None")
        if not _is_replaying():
            budgets.set_breaker(self._context, breaker, by or new_owner(), note)

    def breaker_is_open(self) -> bool:
        """Whether a run that started now would be refused. Asking records nothing."""
        if (playback := current_playback.get()) is not None:
            return playback.breaker_was_open
        return budgets.breaker_refusal(self._context) is not None

    def wrap(
        self, client: Client, *, run: Run | None = None, provider: str | None = None
    ) -> Client:
        """A copy of an SDK client or a LangChain model, whose every request goes through the gate.

        It counts against the run that the caller is in, or always against `run`. `provider`
        says whose prices apply, for a client that talks to a gateway.
        """
        from ledger.http.wrap import wrap_client

        provider = checked_provider(provider)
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
        run: Run | None = None,
    ) -> Any:
        """Put a plain or async function behind the gate, so that it is checked before it runs.

        It counts against the run that the caller is in, or always against `run`.
        """
        return declare(
            function,
            declared=self._declared_tools,
            run=run,
            name=name,
            effect=effect,
            timeout=timeout,
        )

    def approve(
        self,
        run_id: str,
        *,
        by: str,
        note: str | None = None,
        digest: str | None = None,
        skip: bool = False,
    ) -> None:
        """Let a waiting run's tool run, once the run is resumed. An expired request is `Halted`.

        With `digest`, only that very request is approved. With `skip`, a tool whose outcome is
        unknown is not run again.
        """
        writer = RunWriter.load(self._context, run_id)
        decide_approval(writer, "skipped" if skip else "approved", by, note, digest)

    def reject(
        self, run_id: str, *, by: str, note: str | None = None, digest: str | None = None
    ) -> None:
        """Refuse a waiting run's tool, which cancels the run."""
        decide_approval(RunWriter.load(self._context, run_id), "rejected", by, note, digest)

    def close(self) -> None:
        """Record the outcomes that are still kept, log any that cannot be, and close the store."""
        if self._open_context.cache_info().currsize and not _is_replaying():
            self._context.close()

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


def _is_replaying() -> bool:
    return current_playback.get() is not None
