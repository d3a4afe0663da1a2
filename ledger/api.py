"""The ledger that an application opens."""

import atexit
import inspect
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload
from uuid import UUID

from ledger.admin import breaker as breaker_admin
from ledger.admin import budgets
from ledger.admin.amend import amend_run
from ledger.admin.approvals import Answer, decide_approval
from ledger.admin.finish import finish_run
from ledger.admin.reopen import reopen_run
from ledger.background.listener import Listener
from ledger.background.threads import in_background
from ledger.catalogue.lookup import checked_provider
from ledger.config import Layer, known_reasons, load_config, merged
from ledger.context import Clock, LedgerContext, wall_clock
from ledger.declared_tools import DeclaredTools
from ledger.errors import Halted, StoreUnavailable
from ledger.fallback import Change, Fallback, RunWithFallback
from ledger.frameworks.langchain import is_langchain, wrap_langchain
from ledger.gate.blocks import checked_name
from ledger.gate.paid_tools import Amount, prices_in_micros
from ledger.gate.playback import current_playback
from ledger.gate.resume import ResumedRun
from ledger.gate.run import Run
from ledger.gate.run_start import RunOptions
from ledger.gate.tool_evidence import ToolServers
from ledger.gate.wrap_up import WrapUp
from ledger.gate.writer import RunWriter
from ledger.log.connect import Database, open_for_application
from ledger.log.content_writer import ContentPolicy, Redactor
from ledger.log.deadline import DEFAULT_TIMEOUT_SECONDS
from ledger.log.ids import new_owner
from ledger.log.store import DEFAULT_POOL_SIZE
from ledger.prices import PriceList
from ledger.read_api import ReadApi, checked_run_id
from ledger.tools.approved import Decided, arun_approved, run_approved
from ledger.tools.decorator import Duration, Function, declare
from ledger.tools.spec import NeedsApproval
from projections.durations import parse_duration
from projections.events import Effect
from projections.limits import Limits
from projections.money import Price
from projections.shared.settings import Breaker, Budget, Override
from projections.values import label

if TYPE_CHECKING:
    from ledger.driver.driver import Driver
    from ledger.replay.result import Replay

Client = TypeVar("Client")


class Ledger(ReadApi):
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
        if _is_replaying():  # replayed code must not create a ledger, or need to reach one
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
        if self._fallback and not _is_replaying():
            return self._fallback.ledger_of(checked_run_id(run_id))
        return super()._context_for(run_id)

    def _define(self, what: str, change: Change) -> None:
        """Start-up code calls this, so with a fallback it must get through an outage."""
        if _is_replaying():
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
        if not isinstance(limits, Limits | None):
            raise TypeError(f"limits is a {type(limits).__name__}; give Limits(max_steps=..., ...)")
        if not isinstance(tags, Mapping | None):
            raise TypeError(f"tags is a {type(tags).__name__}; give a dict of names and values")
        if not isinstance(parent, Run | str | None):
            raise TypeError(f"parent is a {type(parent).__name__}; give a run or its id")
        if key is not None and (type(key) not in (str, int, UUID) or key == ""):
            raise TypeError(f"key is {key!r:.40}; give the conversation's id, such as 'chat-17'")
        if key is not None and parent is not None:
            raise ValueError("a sub-run cannot have a key; give the key to its parent")
        config, name = self._config, checked_name("the run's name", name)
        route = config.route_for(name, None if route is None else str(route))
        defaults, *own = *config.layers(route), Layer("code", limits or Limits())
        applied, sources = merged([defaults, *own])
        options = RunOptions(
            name=name,
            limits=applied,
            has_own_limits=any(source != defaults.source for source in sources.values()),
            key=None if key is None else str(key),
            user=None if user is None else str(user),
            tags={label(key): label(value) for key, value in (tags or {}).items()},
            route=None if route is None else label(route),
            route_why=config.routes[route].why if route and route in config.routes else None,
            parent=parent.id if isinstance(parent, Run) else parent and label(parent),
        )
        if (playback := current_playback.get()) is not None:
            played: Run = playback.run(options, self._messages)
            return played
        if self._fallback:
            return RunWithFallback(self._fallback, options)
        return Run(self._context, options)

    def finish(self, run_id: str, *, by: str | None = None, note: str | None = None) -> None:
        """End an idle run, so that its key starts a new one. During a turn it raises `RunBusy`."""
        if not _is_replaying():
            finish_run(self._context_for(run_id), run_id, by or new_owner(), note)

    def wrap_up(self, halt: Halted) -> WrapUp:
        """A block for one last model call of a halted run, with tools off. The run stays halted."""
        if not isinstance(halt, Halted):
            raise TypeError(f"halt is a {type(halt).__name__}; give the Halted that you caught")
        return WrapUp(None if _is_replaying() else self._context_for(halt.run_id), halt.run_id)

    def replay(self, run_id: str, agent: "Callable[..., Any] | Driver") -> "Replay":
        """Run `agent` again on a run's recording, with no request, tool or write.

        `agent` is a function with no arguments, or for a driven run its `Driver` or its agent.
        """
        from ledger.replay.runner import replay

        return replay(self._context_for(run_id), run_id, lambda: agent)

    def set_budget(
        self,
        budget: Budget,
        *,
        if_missing: bool = False,
        count_earlier: bool = False,
        by: str | None = None,
        note: str | None = None,
    ) -> None:
        """Bind every run from its next call, in every process. The same again writes nothing.

        With `if_missing`, a budget of this name stays as it is. With `count_earlier`, a new one,
        or one with a new period, opens with what that period already holds.
        """
        if not isinstance(budget, Budget):
            raise TypeError(f'budget is a {type(budget).__name__}; give Budget("NAME", ...)')
        self._define(
            f"budget {budget.name}",
            lambda context: budgets.set_budget(
                context,
                budget,
                by or new_owner(),
                note,
                if_missing=if_missing,
                count_earlier=count_earlier,
            ),
        )

    def override_budget(
        self,
        name: str,
        key: str,
        *,
        max_cost: Amount | None = None,
        max_runs: int | None = None,
        blocked: bool = False,
        until: datetime | None = None,
        by: str | None = None,
        note: str | None = None,
    ) -> None:
        """Give one user, route or tag value its own limits, or with `blocked` allow it nothing."""
        override = Override.model_validate(
            {"max_cost": max_cost, "max_runs": max_runs, "blocked": blocked, "until": until}
        )
        if not _is_replaying():
            budgets.override_budget(self._context, name, key, override, by or new_owner(), note)

    def remove_override(
        self, name: str, key: str, *, by: str | None = None, note: str | None = None
    ) -> None:
        """Put a user, route or tag value back under its budget's own limits."""
        if not _is_replaying():
            budgets.override_budget(self._context, name, key, None, by or new_owner(), note)

    def remove_budget(self, name: str, *, by: str | None = None, note: str | None = None) -> None:
        if not _is_replaying():
            budgets.remove_budget(self._context, name, by or new_owner(), note)

    def set_breaker(
        self, breaker: Breaker | None, *, by: str | None = None, note: str | None = None
    ) -> None:
        """Watch every later run, in every process. None removes the breaker."""
        if not isinstance(breaker, Breaker | None):
            raise TypeError(f"breaker is a {type(breaker).__name__}; give Breaker(...) or None")
        self._define(
            "the breaker",
            lambda context: breaker_admin.set_breaker(context, breaker, by or new_owner(), note),
        )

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

    def approve(
        self,
        run_id: str,
        *,
        by: str,
        note: str | None = None,
        digest: str | None = None,
        skip: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        """Let a waiting run's tool run, once the run is resumed. An expired request is `Halted`.

        With `digest`, only that very request is approved. With `skip`, a tool whose outcome is
        unknown is not run again. `arguments` take the place of those that were asked for.
        """
        writer = RunWriter.load(self._context_for(run_id), run_id)
        decide_approval(
            writer, Answer("skipped" if skip else "approved", by, note, digest, arguments)
        )

    def reject(
        self,
        run_id: str,
        *,
        by: str,
        note: str | None = None,
        digest: str | None = None,
        go_on: bool = False,
    ) -> None:
        """Refuse a waiting run's tool. That cancels the run, unless it is to `go_on`."""
        writer = RunWriter.load(self._context_for(run_id), run_id)
        decide_approval(writer, Answer("rejected", by, note, digest, go_on=go_on))

    def amend(self, run_id: str, limits: Limits, *, by: str, note: str | None = None) -> None:
        """Change the fields that `limits` sets. They bind the run at its next request."""
        amend_run(self._context_for(run_id), run_id, limits, by, note)

    def reopen(
        self, run_id: str, limits: Limits | None = None, *, by: str, note: str | None = None
    ) -> None:
        """Lift a halt, and change the fields that `limits` sets. Spend stays; streaks restart."""
        reopen_run(self._context_for(run_id), run_id, limits, by, note)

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
        if _is_replaying():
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


def _is_replaying() -> bool:
    return current_playback.get() is not None
