"""Replay one run with a command, behind a proxy that has no way to send anything."""

import asyncio
from functools import cache

import httpx2

from ledger.context import LedgerContext
from ledger.errors import LedgerError
from ledger.http.retries import is_transient
from ledger.providers.registry import format_for, generates
from ledger.proxy.agents.session_marks import without_session_marks
from ledger.proxy.child import Child, Command, failure_of
from ledger.proxy.errors import Refusal
from ledger.proxy.prepare import Prepared, prepared
from ledger.proxy.server import Proxy, Warn
from ledger.proxy.upstreams import Outer
from ledger.queries.run_ids import resolve_run
from ledger.replay.matcher import Runaway
from ledger.replay.playback import Playback
from ledger.replay.recorded_run import RecordedCall, Recording
from ledger.replay.result import Replay
from projections import events as ev


def replay_command(context: LedgerContext, run: str, command: Command, warn: Warn) -> Replay:
    """Run a command on a run's recorded replies, and say whether it asks the same."""
    recording = Recording(context.store, resolve_run(context.store, run), without_session_marks)
    if recording.is_driven:
        raise LedgerError(f"run {recording.run_id} was driven; give its Driver with --agent")
    playback, calls = Playback(context, recording), _model_calls(recording)
    halt = recording.state.halt
    # A halt that no request met, such as a time limit's, came from outside the command.
    is_met = any(call.halts for call in calls)
    is_cut = recording.is_cut_short or (halt is not None and not is_met)
    matcher = playback.load(calls, "cut" if is_cut else "halt" if is_met else "own", recording.last)
    warn("model replies come from the recording, but the program's own tools really run")
    with prepared(command, Outer(), warn) as ready:
        returncode = asyncio.run(_serve(playback, ready, cache(warn), is_cut=is_cut))
    matcher.is_over |= is_cut
    playback.end(failure_of(returncode))
    return playback.verdict(skipped_calls=0)


def _model_calls(recording: Recording) -> list[RecordedCall]:
    """The proxy sees no tool and no explicit step. Tools run, so their requests come again."""
    calls = [call for call in recording.calls if call.kind == "model"]
    last_of = {call.key: call for call in calls}
    for call in calls:
        call.inside = None
        if isinstance(failed := call.outcome, ev.ModelFailed) and failed.status is not None:
            call.was_retried |= is_transient(failed.status) and last_of[call.key] is not call
    return calls


async def _serve(playback: Playback, ready: Prepared, warn: Warn, *, is_cut: bool) -> int:
    matcher = playback.matcher

    async def send(request: httpx2.Request) -> httpx2.Response:
        path = request.url.path
        is_model_call = generates(request.method, path) and format_for(path)
        if not (is_model_call or playback.polled(request)):
            message = f"the log keeps no reply to {request.method} {path}, so it gets an error"
            raise Refusal(404, "not_recorded", message)
        try:
            response: httpx2.Response = await playback.arespond(request, httpx2)
        except (LedgerError, Runaway):
            raise Refusal(400, "replay_over", "the replay has no reply to this request") from None
        return response

    def is_over() -> bool:
        return bool(
            matcher.is_over
            or matcher.divergence
            or matcher.refusal
            or (is_cut and matcher.is_spent)
        )

    async with Proxy(ready.routes, send, warn, ready.listener, is_recorded=True).listening():
        return await Child(ready.command, is_over).run(ready.environment(None))
