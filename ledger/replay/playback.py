"""What stands in for the gate while code is replayed. Nothing here sends, runs or writes."""

import asyncio
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from ledger.errors import Halted, LedgerError
from ledger.gate.calls import Receipt
from ledger.gate.draft import Draft
from ledger.gate.house import House
from ledger.gate.journal import Journal, Undo
from ledger.gate.partial_results import PartialResults
from ledger.gate.run import Run, Step
from ledger.gate.scope import Scope, current_playback, in_scope
from ledger.gate.starting import Launch
from ledger.log.snapshots import error_text, snapshot
from ledger.providers.exchange import parse_body, without_credentials
from ledger.providers.guard import Guard
from ledger.providers.retries import is_transient
from ledger.providers.wire.routes import format_for, generates
from ledger.replay.outcomes import error_of, names_around, result_of
from ledger.replay.recording import Asked, Call, Recording
from ledger.replay.replies import Sent, response_to
from ledger.replay.result import Replay
from ledger.replay.tape import POLL_SECONDS, End, Place, Tape
from ledger.tooling import ToolSpec
from projections import events as ev
from projections.requests import ExitRequest

T = TypeVar("T")
_WORKS_ON_IMPORT = (
    "the agent's module starts its work as it is imported; "
    'put that under `if __name__ == "__main__":`'
)
_HINT_FOR_BLOCKS = "would do its work for real; use a wrapped client and @book.tool"


def _polls(waiting: Generator[None, None, T], results: list[T]) -> "closing[Generator[None]]":
    def to_the_end() -> Generator[None]:
        results.append((yield from waiting))

    return closing(to_the_end())


def blocking(waiting: Generator[None, None, T]) -> T:
    results: list[T] = []
    with _polls(waiting, results) as polls:
        for _ in polls:
            time.sleep(POLL_SECONDS)
    return results[0]


async def awaiting(waiting: Generator[None, None, T]) -> T:
    results: list[T] = []
    with _polls(waiting, results) as polls:
        for _ in polls:
            await asyncio.sleep(POLL_SECONDS)
    return results[0]


class _ClosedJournal(Journal):
    def commit(self, plan: Callable[[Draft], T], *, undo: Undo[T] | None = None) -> T:
        raise AssertionError("a replay must not write to the ledger")


class Playback:
    tape: Tape

    def __init__(self, house: House, recording: Recording) -> None:
        self.recording = recording
        self.house = replace(
            house, clock=lambda: recording.entries[self.tape.position - 1].event.at
        )
        self.journal = _ClosedJournal.load(self.house, recording.run_id)
        self.journal.partial_results = PartialResults(recording.successes())
        self.is_importing = False
        self._has_begun = self._has_ended = False

    def load(self, calls: list[Call], end: End, last: Place, *, is_last: bool = True) -> Tape:
        self.tape = Tape(self.recording, calls, end, last, self.halt if is_last else lambda: None)
        return self.tape

    def halt(self) -> Halted | None:
        refusal = self.journal.refusal() if self.recording.state.ended else None
        return refusal if isinstance(refusal, Halted) else None

    @contextmanager
    def playing(self) -> Iterator[Run]:
        run = PlayedRun(
            self, Launch(self.recording.state.started.name, self.recording.state.limits)
        )
        playback = current_playback.set(self)
        try:
            with in_scope(Scope(run)):
                yield run
        finally:
            current_playback.reset(playback)

    def refuse(self, why: str) -> NoReturn:
        self.tape.refuse(_WORKS_ON_IMPORT if self.is_importing else why)

    def run(self, launch: Launch, messages: Mapping[str, str]) -> Run:
        self.house.messages = messages
        return PlayedRun(self, launch)

    def begin(self, launch: Launch) -> None:
        if launch.goal is not None or self.is_importing:
            self.refuse("Driver.run would start a real run; replay a driven run with its Driver")
        if self._has_begun or self.recording.is_driven or launch.parent == self.recording.run_id:
            self.refuse(
                "the code opens a sub-run or a second run, which has a recording of its own; "
                "replay each by its id, with a function that does only that run's work"
            )
        self._has_begun = True
        halt = self.recording.state.halt
        if halt is not None and halt.request.kind == "start":
            self._has_ended = True
            self.tape.stop()

    def end(self, error: BaseException | None) -> None:
        """Compare how the code left its run with how the recording ends."""
        if self._has_ended:
            return
        self._has_ended, tape, halt = True, self.tape, self.recording.state.halt
        ending = {"status": "completed"}
        if error is not None:
            ending = {"status": "failed", "reason": "agent_error", "error": error_text(error)}
        tape.expect_no_more(ending)
        if halt is not None and halt.request == ExitRequest(failed=error is not None):
            return
        recorded = self.recording.ending()
        if not (tape.is_over or self.recording.is_cut_short or ending == recorded):
            tape.differ(tape.last, "the run ends in another way", recorded, ending)

    def verdict(self, skipped_calls: int) -> Replay:
        recording, tape = self.recording, self.tape
        if tape.refusal is not None:
            raise LedgerError(str(tape.refusal))
        reason = recording.state.finished.reason if recording.state.finished else None
        return Replay(recording.run_id, recording.status, reason, tape.divergence, skipped_calls)

    def ask(self, asked: Asked) -> Generator[None, None, Call]:
        if self.is_importing:
            self.refuse(_WORKS_ON_IMPORT)
        return self.tape.play(asked)

    def respond(self, request: Any, guard: Guard) -> Any:
        if guard.has_json_body(request):
            request.read()
        return blocking(self._respond(request, guard, is_async=False))

    async def arespond(self, request: Any, guard: Guard) -> Any:
        if guard.has_json_body(request):
            await request.aread()
        return await awaiting(self._respond(request, guard, is_async=True))

    def call_tool(self, spec: ToolSpec, arguments: object) -> Any:
        return blocking(self._call_tool(spec, arguments))

    async def acall_tool(self, spec: ToolSpec, arguments: object) -> Any:
        return await awaiting(self._call_tool(spec, arguments))

    def _respond(self, request: Any, guard: Guard, *, is_async: bool) -> Generator[None, None, Any]:
        path = request.url.path
        body = parse_body(request.content) if guard.has_json_body(request) else None
        wire = format_for(path) if generates(request.method, path) else None
        if wire is None or not isinstance(body, dict):
            self.refuse(
                f"the log keeps no reply to {request.method} {path}; "
                "make that request inside a @book.tool function, whose result is kept"
            )
        call = yield from self.ask(Asked("model", None, without_credentials(body)))
        if call.ended > self.recording.end_version and self._met_the_end(call, wire):
            self.tape.stop()
        return response_to(Sent(guard.http, wire, body, is_async), call, self.recording)

    def _call_tool(self, spec: ToolSpec, arguments: object) -> Generator[None, None, Any]:
        call = yield from self.ask(Asked("tool", spec.name, snapshot(arguments).value()))
        outcome = call.outcome
        assert isinstance(outcome, ev.ToolFinished)
        given = self.recording.exact(outcome.result)
        if outcome.error_type == "Halted" and call.ended > self.recording.end_version:
            self.tape.stop()
        if outcome.outcome != "tool_result":
            raise error_of(outcome.error_type, given.value(), names_around(spec.function))
        if not given.exact:
            self.refuse(
                f"only the repr of what {spec.name} returned in event {call.ended} could be kept; "
                "have it return JSON values, dataclasses or pydantic models"
            )
        return result_of(spec.function, given)

    def _met_the_end(self, call: Call, wire: Any) -> bool:
        """An outcome that comes after the run's end raises if it asks for a tool or a retry."""
        if isinstance(outcome := call.outcome, ev.ModelCompleted):
            reply = self.recording.exact(outcome.reply).value()
            is_counted = isinstance(reply, dict) and not self.recording.is_driven
            return is_counted and bool(wire.read_reply(reply).tools)
        return isinstance(outcome, ev.ModelFailed) and is_transient(outcome.status or 503)


class PlayedRun(Run):
    _playback: Playback

    def __init__(self, playback: Playback, launch: Launch) -> None:
        super().__init__(playback.house, launch)
        self.id, self._opened = playback.recording.run_id, playback.journal
        self._playback = playback

    def step(self) -> Step:
        return _PlayedStep(self)

    def model_call(self, *arguments: Any, **options: Any) -> NoReturn:
        self._playback.refuse(f"the body of run.model_call {_HINT_FOR_BLOCKS}")

    def tool_call(self, *arguments: Any, **options: Any) -> NoReturn:
        self._playback.refuse(f"the body of run.tool_call {_HINT_FOR_BLOCKS}")

    def invalid_decision(self, detail: object) -> Receipt:
        blocking(self._playback.ask(Asked("invalid", None, snapshot(detail).value())))
        return Receipt()

    def _open(self) -> None:
        self._playback.begin(self._launch)

    def _close(self, error: BaseException | None) -> None:
        playback, tape = self._playback, self._playback.tape
        playback.end(error)
        is_stopped = tape.divergence or tape.refusal or playback.halt()
        if is_stopped and isinstance(error, Exception | None):
            tape.stop()


class _PlayedStep(Step):
    _run: PlayedRun

    def _open(self) -> None:
        self._scope = Scope(self._run, blocking(self._run._playback.ask(Asked("step"))).step)

    def _close(self, error: BaseException | None) -> None:
        return
