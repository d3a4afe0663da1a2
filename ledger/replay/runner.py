"""Replay one run with one agent."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from ledger.background.threads import in_background, on_event_loop
from ledger.context import LedgerContext
from ledger.driver.driver import Driver, config_of
from ledger.errors import LedgerError
from ledger.queries.run_ids import resolve_run
from ledger.replay.driven import config_for_agent, replay_driven
from ledger.replay.matcher import Runaway
from ledger.replay.playback import Playback
from ledger.replay.recorded_run import Recording
from ledger.replay.result import Replay


def replay(context: LedgerContext, run: str, load_agent: Callable[[], Any]) -> Replay:
    """`load_agent` is called under playback too, because an import can do anything."""
    if on_event_loop():  # the agent may start a loop of its own
        return in_background(partial(copy_context().run, replay, context, run, load_agent)).result()
    recording = Recording(context.store, resolve_run(context.store, run))
    playback = Playback(context, recording)
    with playback.playing() as played:
        agent = _loaded(playback, load_agent)
        if not recording.is_driven:
            _expect_function(agent, 0, "was not driven, so give a function with no arguments")
            playback.end(_error_of(agent))
            playback.expect_no_more_turns()
            skipped = playback.skipped_calls
        elif isinstance(agent, Driver):
            skipped = replay_driven(playback, played, config_of(agent), checks_policy=True)
        else:
            _expect_function(agent, 1, "was driven, so give its Driver, or an agent of one turn")
            config = config_for_agent(agent, recording)
            skipped = replay_driven(playback, played, config, checks_policy=False)
    return playback.verdict(skipped)


def _loaded(playback: Playback, load_agent: Callable[[], Any]) -> Any:
    playback.is_importing = True
    try:
        return load_agent()
    finally:
        playback.is_importing = False
        if playback.matcher.refusal is not None:  # the module may have swallowed it
            raise LedgerError(str(playback.matcher.refusal))


def _expect_function(agent: Any, arguments: int, fix: str) -> None:
    try:
        inspect.signature(agent).bind(*[None] * arguments)
    except (TypeError, ValueError):
        raise LedgerError(
            f"cannot replay with this {type(agent).__name__}: the run {fix}"
        ) from None


def _error_of(agent: Callable[[], Any]) -> BaseException | None:
    async def awaited(work: Awaitable[Any]) -> None:
        await work

    try:
        if inspect.isawaitable(result := agent()):
            asyncio.run(awaited(result))
    except (Exception, SystemExit, asyncio.CancelledError, Runaway) as error:
        return error
    return None
