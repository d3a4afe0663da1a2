"""What stands in for the gate while code is replayed. Nothing here sends, runs or writes."""

import asyncio
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn, Self, TypeVar, cast

from ledger.context import LedgerContext
from ledger.errors import Halted, LedgerError
from ledger.frameworks.signals import raised_again
from ledger.gate.calls import PendingWrite
from ledger.gate.draft import Draft
from ledger.gate.partial_results import PartialResults
from ledger.gate.playback import current_playback
from ledger.gate.run import Run, Step
from ledger.gate.run_start import RunOptions
from ledger.gate.scope import Scope, in_scope
from ledger.gate.writer import RunWriter, Undo
from ledger.http.bodies import parse_body, without_credentials
from ledger.http.guard import Guard
from ledger.http.retries import is_transient, own_retries
from ledger.log.json_value import JsonValue, error_text, to_json
from ledger.providers.base import settings
from ledger.providers.registry import format_for, generates, polled_format
from ledger.replay.matcher import POLL_SECONDS, CallMatcher, End, Place
from ledger.replay.recorded_run import RecordedCall, Recording, ReplayRequest
from ledger.replay.responses import RETRY_WAIT_MS, Sent, response_to
from ledger.replay.result import Replay
from ledger.replay.tool_results import error_of, names_visible_to, result_of
from ledger.replay.turns import turns_of
from projections import events as ev
from projections.requests import ExitRequest
from projections.run_state import RunState
from projections.state import fold
from projections.values import label

T = TypeVar("T")
_WORKS_ON_IMPORT = (
    "the agent's module starts its work as it is imported; "
    'put that under `if __name__ == "__main__":`'
)
_HINT_FOR_BLOCKS = "would do its work for real; use a wrapped client and @book.tool"


def blocking(waiting: Generator[None, None, T]) -> T:
    """Run `waiting` to its result, and sleep each time that it yields."""
    with closing(waiting):
        while True:
            try:
                next(waiting)
            except StopIteration as finished:
                return cast(T, finished.value)
            time.sleep(POLL_SECONDS)


async def awaiting(waiting: Generator[None, None, T]) -> T:
    """`blocking`, for an event loop."""
    with closing(waiting):
        while True:
            try:
                next(waiting)
            except StopIteration as finished:
                return cast(T, finished.value)
            await asyncio.sleep(POLL_SECONDS)


class _ReadOnlyWriter(RunWriter):
    """A recorded run's state, to which nothing can be added."""

    def as_of(self, state: RunState) -> Self:
        """A writer whose run stands as it did at the end of one turn."""
        writer = type(self)(self.context, self.run_id, state, self._stream.head, self._content)
        writer.tools = self.tools
        return writer

    def commit(self, operation: Callable[[Draft], T], *, undo: Undo[T] | None = None) -> T:
        raise AssertionError("a replay must not write to the ledger")


class Playback:
    """One replay. The gate knows it as a `SupportsPlayback`."""

    matcher: CallMatcher

    def __init__(self, context: LedgerContext, recording: Recording) -> None:
        self._whole, self._turns_to_come = recording, turns_of(recording)
        self._skipped_before = 0
        self.context = replace(
            context, clock=lambda: recording.entries[self.matcher.position - 1].event.at
        )
        self._loaded_writer = _ReadOnlyWriter.load(self.context, recording.run_id)
        events = (event for _, event in recording.entries)
        self._loaded_writer.tools.partial_results = PartialResults.from_log(events, recording.exact)
        self.is_importing = False
        self._load_next_turn()

    def _load_next_turn(self) -> None:
        self.recording = turn = self._turns_to_come.pop(0)
        self.answers = dict(turn.answers)
        self.writer = self._loaded_writer.as_of(turn.state)
        end: End = "halt" if any(call.halts for call in turn.calls) else "own"
        self.load(turn.calls, "cut" if turn.is_cut_short or self._was_refused else end, turn.last)
        self._has_begun = self._has_ended = False

    @property
    def _was_refused(self) -> bool:
        halt = self.recording.state.halt
        return halt is not None and halt.request.kind in ("start", "turn")

    @property
    def skipped_calls(self) -> int:
        return self._skipped_before + self.matcher.skipped_calls

    def expect_no_more_turns(self) -> None:
        if not self._turns_to_come or self.matcher.has_failed:
            return
        if self.matcher.is_over and self.recording.is_cut_short:
            with suppress(LedgerError):  # the verdict raises it
                self.refuse("a turn was cut short; catch its LedgerError, and go on to the next")
            return
        what, left = "the code ended where the recording has more turns", len(self._turns_to_come)
        self.matcher.differ(self.matcher.last, what, {"turns_left": left}, {"turns_left": 0})

    def load(
        self, calls: list[RecordedCall], end: End, last: Place, *, is_last: bool = True
    ) -> CallMatcher:
        """Set the calls that the code is expected to make next, and how they end."""
        self.matcher = CallMatcher(
            self.recording, calls, end, last, self.halt if is_last else lambda: None
        )
        return self.matcher

    @property
    def breaker_was_open(self) -> bool:
        return self.recording.state.stop_reason == "breaker_open"

    def halt(self) -> Halted | None:
        refusal = self.writer.refusal() if self.recording.state.ended else None
        return refusal if isinstance(refusal, Halted) else None

    @contextmanager
    def playing(self) -> Iterator[Run]:
        """Put the code in this block under the replay, and inside the recorded run."""
        run = PlayedRun(
            self, RunOptions(self.recording.state.started.name, self.recording.state.limits)
        )
        token = current_playback.set(self)
        try:
            with in_scope(Scope(run)):
                yield run
        finally:
            current_playback.reset(token)

    def refuse(self, why: str) -> NoReturn:
        self.matcher.refuse(_WORKS_ON_IMPORT if self.is_importing else why)

    def run(self, options: RunOptions, messages: Mapping[str, str]) -> Run:
        self.context.messages = messages
        return PlayedRun(self, options)

    def begin(self, options: RunOptions) -> None:
        """Check that the run which the code opens can be the recorded one."""
        if options.goal is not None or self.is_importing:
            self.refuse("Driver.run would start a real run; replay a driven run with its Driver")
        if self._has_ended and options.key is not None and self.recording.state.started.key:
            self._go_to_next_turn()
        if self._has_begun or self.recording.is_driven or options.parent == self.recording.run_id:
            self.refuse(
                "the code opens a sub-run or a second run, which has a recording of its own; "
                "replay each by its id, with a function that does only that run's work"
            )
        self._has_begun = True
        if self._was_refused:
            self._has_ended = True
            self.matcher.stop()

    def _go_to_next_turn(self) -> None:
        matcher = self.matcher
        if not (self._turns_to_come or self._whole.state.stop_reason):
            what = "the code begins a turn where the recording has no more"
            matcher.differ(matcher.last, what, {"turns_left": 0}, {"turns_left": 1})
        if matcher.has_failed or not self._turns_to_come:
            matcher.stop()
        self._skipped_before += matcher.skipped_calls
        self._load_next_turn()

    def end(self, error: BaseException | None) -> None:
        """Compare how the code left its run with how the recording ends."""
        if self._has_ended:
            return
        self._has_ended, matcher, halt = True, self.matcher, self.recording.state.halt
        ending = {"status": "completed"}
        if error is not None:
            ending = {"status": "failed", "reason": "agent_error", "error": error_text(error)}
        matcher.expect_no_more(ending)
        if halt is not None and halt.request == ExitRequest(failed=error is not None):
            return
        recorded = self.recording.ending()
        if recorded.get("reason") == "no_guarded_call":  # the command itself had succeeded
            recorded = {"status": "completed"}
        if not (matcher.is_over or self.recording.is_cut_short or ending == recorded):
            matcher.differ(matcher.last, "the run ends in another way", recorded, ending)

    def verdict(self, skipped_calls: int) -> Replay:
        """The result of the replay. Raises `LedgerError` if the code could not be replayed."""
        recording, matcher = self._whole, self.matcher
        if matcher.refusal is not None:
            raise LedgerError(str(matcher.refusal))
        reason = recording.state.finished.reason if recording.state.finished else None
        return Replay(recording.run_id, recording.status, reason, matcher.divergence, skipped_calls)

    def ask(self, asked: ReplayRequest) -> Generator[None, None, RecordedCall]:
        if self.is_importing:
            self.refuse(_WORKS_ON_IMPORT)
        return self.matcher.play(asked)

    def polled(self, request: Any) -> ev.ModelCompleted | None:
        """The recorded answer to a poll or a cancel, if this request is one."""
        path = request.url.path.rstrip("/")
        if polled_format(request.method, path) is None:
            return None
        return self.recording.polled(path.removesuffix("/cancel").rpartition("/")[2])

    def respond(self, request: Any, http: Any) -> Any:
        if Guard.has_json_body(request):
            request.read()
        return blocking(self._respond(request, http, is_async=False))

    async def arespond(self, request: Any, http: Any) -> Any:
        if Guard.has_json_body(request):
            await request.aread()
        return await awaiting(self._respond(request, http, is_async=True))

    def call_tool(self, name: str, function: Callable[..., Any], arguments: object) -> Any:
        return blocking(self._call_tool(name, function, arguments))

    async def acall_tool(self, name: str, function: Callable[..., Any], arguments: object) -> Any:
        return await awaiting(self._call_tool(name, function, arguments))

    def _respond(self, request: Any, http: Any, *, is_async: bool) -> Generator[None, None, Any]:
        path = request.url.path
        if (polled := self.polled(request)) is not None:
            return self._answer_poll(request, http, polled, is_async=is_async)
        body = parse_body(request.content) if Guard.has_json_body(request) else None
        wire = format_for(path, settings(body)) if generates(request.method, path) else None
        if wire is None or not isinstance(body, dict):
            self.refuse(
                f"the log keeps no reply to {request.method} {path}; "
                "make that request inside a @book.tool function, whose result is kept"
            )
        compared = self.recording.compared(without_credentials(body))
        call = yield from self.ask(ReplayRequest("model", None, compared))
        in_path = None if "model" in body else wire.model_name(body)
        if in_path and call.model not in (None, label(in_path)):
            what = "the code asked another model"
            self.matcher.differ((call.step, call.began), what, call.model, label(in_path))
            self.matcher.stop()
        if call.ended > self.recording.end_version and self._met_the_end(call, wire):
            self.matcher.stop()
        if call.was_retried and (retries := own_retries(request)) and retries.on_retry:
            retries.on_retry(RETRY_WAIT_MS)
        wire = wire.for_query(request.url.params)
        return response_to(Sent(http, wire, body, is_async), call, self.recording)

    def _answer_poll(
        self, request: Any, http: Any, polled: ev.ModelCompleted, *, is_async: bool
    ) -> Any:
        wire = polled_format(request.method, request.url.path)
        assert wire is not None
        sent = Sent(http, wire, {"stream": request.url.params.get("stream") == "true"}, is_async)
        call = RecordedCall("model", None, None, None, began=0, outcome=polled)
        return response_to(sent, call, self.recording)

    def _call_tool(
        self, name: str, function: Callable[..., Any], arguments: object
    ) -> Generator[None, None, Any]:
        call = yield from self.ask(ReplayRequest("tool", name, to_json(arguments).value()))
        outcome = call.outcome
        if isinstance(outcome, ev.ToolPaused):
            self._raise_signal(outcome.signal, self.recording.exact(outcome.detail))
        assert isinstance(outcome, ev.ToolFinished)
        given = self.recording.exact(outcome.result)
        if outcome.outcome == "tool_result" and outcome.error_type is not None:
            self._raise_signal(outcome.error_type, given)
        if outcome.error_type == "Halted" and call.ended > self.recording.end_version:
            self.matcher.stop()
        if outcome.outcome != "tool_result":
            raise error_of(outcome.error_type, given.value(), names_visible_to(function))
        if not given.exact:
            self.refuse(
                f"only the repr of what {name} returned in event {call.ended} could be kept; "
                "have it return JSON values, dataclasses or pydantic models"
            )
        return result_of(function, given)

    def _raise_signal(self, type_name: str, carried: JsonValue) -> NoReturn:
        if not carried.exact:
            self.refuse(f"only the repr of what a tool's {type_name} carried could be kept")
        if (signal := raised_again(type_name, carried.value())) is None:
            self.refuse(f"a tool raised {type_name}, whose framework this code has not imported")
        raise signal

    def _met_the_end(self, call: RecordedCall, wire: Any) -> bool:
        """An outcome that comes after the run's end raises if it asks for a tool or a retry."""
        if isinstance(outcome := call.outcome, ev.ModelCompleted):
            reply = self.recording.exact(outcome.reply).value()
            is_counted = isinstance(reply, dict) and not self.recording.is_driven
            return is_counted and bool(wire.read_reply(reply).tools)
        return isinstance(outcome, ev.ModelFailed) and is_transient(outcome.status or 503)


class PlayedRun(Run):
    """What `Ledger.run` gives in a replay: a run that only compares."""

    _playback: Playback

    def __init__(self, playback: Playback, options: RunOptions) -> None:
        super().__init__(playback.context, options)
        self.id, self._writer = playback.recording.run_id, playback.writer
        self._playback = playback

    def _latest(self) -> tuple[RunState, datetime]:
        so_far = self._playback.recording.entries[: self._playback.matcher.reached]
        return fold(event for _, event in so_far), so_far[-1].event.at

    def step(self) -> Step:
        return _PlayedStep(self, self._playback)

    def model_call(self, *arguments: Any, **options: Any) -> NoReturn:
        self._playback.refuse(f"the body of run.model_call {_HINT_FOR_BLOCKS}")

    def tool_call(self, *arguments: Any, **options: Any) -> NoReturn:
        self._playback.refuse(f"the body of run.tool_call {_HINT_FOR_BLOCKS}")

    def invalid_decision(self, detail: object) -> PendingWrite:
        blocking(self._playback.ask(ReplayRequest("invalid", None, to_json(detail).value())))
        return PendingWrite()

    def _open(self) -> None:
        self._playback.begin(self._options)
        self._writer = self._playback.writer

    def _close(self, error: BaseException | None) -> None:
        playback, matcher = self._playback, self._playback.matcher
        playback.end(error)
        is_stopped = matcher.has_failed or playback.halt()
        if is_stopped and isinstance(error, Exception | None):
            matcher.stop()


class _PlayedStep(Step):
    """A step that is matched with a recorded one, and not written."""

    def __init__(self, run: Run, playback: Playback) -> None:
        super().__init__(run)
        self._playback = playback

    def _open(self) -> None:
        self._scope = Scope(self._run, blocking(self._playback.ask(ReplayRequest("step"))).step)

    def _close(self, error: BaseException | None) -> None:
        return
